"""Bands and verdicts in words, and the key that explains what a table of scores shows."""

from collections.abc import Iterable, Iterator, Sequence

from circuitkit.interventions import DENOISING, INTERVENTIONS, NOISING, in_order, is_splice
from circuitkit.interventions.steering import STEER
from circuitkit.report.summary import ScoredCircuit, ViewRow, is_read_by_change
from circuitkit.report.words import names
from circuitkit.report.words.numbers import HIGH, MIDDLING, change_amount, counted, has_f, listed
from circuitkit.statistics import EMPTY_MATTERS, MODERATE, STRONG

NOTABLE_BACKGROUND = 0.05  # in F
FAITHFULNESS = (
    "F, the faithfulness, is the share of the gap between the clean and the corrupt prompts that a circuit "
    "keeps. At 1 it does as well as the whole model, and at 0 no better than the model on the corrupt "
    "prompts. Brackets hold a 95% interval."
)
BANDS = f"F is called strong from {HIGH}, moderate from {MIDDLING}, and low below that."
PAIRS = (
    "A verdict is about a pair of scores, one under patching and one under an ablation. It asks which "
    f"reach {HIGH}."
)
VERDICTS = {
    "faithful": "both do",
    "overshoots": "both do, but one is surely above 1.2, which is no longer what the model does",
    "fragile under ablation": "only the score under patching does",
    "fragile under patching": "only the score under the ablation does",
    "poor": "neither does",
}
STEERING = (
    "Each part of the circuit gains that multiple of a vector: a direction as it is stored, a neuron's or a "
    "feature's output weights, or any other part's mean output."
)
_AREAS = (
    "CPR and CMD are areas under the curve of F against the circuit's size. A higher CPR is better, and so "
    "is a lower CMD."
)


def why_unjudged(score: ViewRow) -> str:
    """A splice that is `ok` needs no reason, since it never has a band."""
    is_plain_splice = score["status"] == "ok" and is_splice(score["intervention"])
    return "" if is_plain_splice else score["why_no_band"] or ""


def band(score: ViewRow) -> str:
    """Return the band and any other that its interval reaches, or what stands in its place."""
    if why_unjudged(score):
        return "not judged"
    if score["intervention"] == NOISING.name or is_read_by_change(score):
        return f"destroys {1 - score['faithfulness']:z.0%}"
    if not score["band"]:
        return f"restores {score['faithfulness']:z.0%}"
    low, high = score["ci_low"], score["ci_high"]
    reached = {"low": low < MODERATE, "moderate": low < STRONG and high >= MODERATE, "strong": high >= STRONG}
    others = [name for name, is_reached in reached.items() if is_reached and name != score["band"]]
    return f"{score['band']}, may be {listed(others, 'or')}" if score["uncertain"] else score["band"]


def is_kept_or_restored(intervention: str) -> bool:
    """Say whether a circuit that matters has a high F under it. Under the others, it takes F down."""
    return intervention == DENOISING.name or not is_splice(intervention)


def verdict(entry: ScoredCircuit, ablation: str) -> str:
    row = entry.verdicts.get(ablation)
    return row["verdict"] + " (uncertain)" * row["uncertain"] if row and row["verdict"] else ""


def empty_matters(score: ViewRow) -> bool:
    """Say whether a circuit that keeps nothing scores so well that F must be read beside it."""
    is_kept = has_f(score) and not is_splice(score["intervention"])
    return is_kept and (score["empty_score"] or 0) >= EMPTY_MATTERS


def background_matters(score: ViewRow) -> bool:
    return has_f(score) and (score["background_score"] or 0) >= NOTABLE_BACKGROUND


def change_in_metric(score: ViewRow) -> str:
    """Return what stands in the place of an F that means nothing."""
    flips = f", and flips {score['n_flipped'] or 0:,} of {counted(score['n_examples'], 'answer')}"
    return (
        f"changes {names.metric(score['metric'])} by {change_amount(score)}{flips * bool(score['n_flipped'])}"
    )


def intervention_key(scores: Iterable[ViewRow]) -> dict[str, str]:
    """Say what each intervention of these scores does."""
    mean_sets: dict[str, dict[str, None]] = {}
    for score in scores:
        mean_sets.setdefault(score["intervention"], {})[score["mean_set"]] = None
    key = {}
    for name in in_order(mean_sets):
        if (how := INTERVENTIONS[name]).steers:
            key[STEER] = STEERING
            continue
        key[name] = (
            f"Each output {'of' if how.is_splice else 'outside'} the circuit is replaced by {how.phrase}."
        )
        if sets := [text for text in mean_sets[name] if text]:
            key[name] += f" That is taken from {'; or '.join(sets)}."
        if name == NOISING.name:
            key[name] += " Here a low F shows that the circuit matters."
    return key


def table_key(entries: Sequence[ScoredCircuit]) -> Iterator[str]:
    """Explain the terms that the table of these circuits uses, and no others."""
    scores = [score for entry in entries for score in entry.scores.values()]
    if any(score["band"] for score in scores):
        unsure = ' "May be" names another band that the interval reaches: more examples would settle it.'
        yield BANDS + unsure * any(score["uncertain"] for score in scores)
    if any(background_matters(score) for score in scores):
        yield (
            'The background is kept but is no part of the claim. "Background alone" is F with nothing '
            "else kept."
        )
    controls = (row for entry in entries for row in entry.controls.values())
    if any(row["p_value"] is not None and not row["by_change"] for row in controls):
        yield (
            '"Random" is the mean F of random circuits of the same size. Counting this circuit among them, p '
            "is the share that do at least as well as it does."
            + " Random features are drawn from those that fire on these prompts."
            * any(entry.main["level"] == "feature" for entry in entries)
        )
    if any(entry.areas for entry in entries):
        yield _AREAS


def verdict_key(rows: Iterable[ViewRow]) -> str:
    """Explain the verdicts among these rows of `pillars`."""
    rows = list(rows)
    given = {row["verdict"] for row in rows}
    meanings = (
        f'"{name.capitalize()}" means that {text}.' for name, text in VERDICTS.items() if name in given
    )
    unsure = ['"Uncertain" means that an interval reaches into another band.']
    return " ".join([PAIRS, *meanings, *unsure * any(row["uncertain"] for row in rows)])
