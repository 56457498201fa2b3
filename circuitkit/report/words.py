"""Numbers and findings in words."""

import math
from collections.abc import Iterable

from circuitkit.interventions import DENOISING, NOISING, SPLICES
from circuitkit.report.summary import ScoredCircuit, Summary, ViewRow
from circuitkit.statistics import EMPTY_MATTERS, MODERATE, STRONG

HIGH, MIDDLING = f"{STRONG:.2f}", f"{MODERATE:.2f}"
UNCERTAIN = f"? marks an interval that reaches into another band. Bands begin at {MIDDLING} and {HIGH}."
NEAR_ZERO, OVERSHOOTS = 0.2, 1.05
NOTABLE = 0.02  # a change in F worth a sentence


def number(value: float | None, digits: int = 2) -> str:
    return "none" if value is None else f"{value:z.{digits}f}"


def amount(value: float | None, digits: int = 2, signed: bool = False) -> str:
    """Format a value of the metric. A small one keeps its leading digits, since a KL of 0.004 is not 0."""
    if value is None:
        return "none"
    sign = "+" * signed
    return f"{value:{sign}z.2g}" if 0 < abs(value) < 10 ** (1 - digits) else f"{value:{sign}z.{digits}f}"


def interval(row: ViewRow, digits: int = 2) -> str:
    if row["ci_low"] is None:
        return ""
    low, high = (number(row[end], digits) for end in ("ci_low", "ci_high"))
    return f"[{low}, {high}]" if math.isfinite(row["ci_low"]) else "[unbounded]"


def change(row: ViewRow, column: str = "change") -> str:
    return "none" if row[column] is None else f"{row[column]:+z.3f} {interval(row, 3)}".strip()


def faithfulness(score: ViewRow) -> str:
    """Format F, with a third digit or more where two would seem to contradict the band."""
    value, digits = score["faithfulness"], 2
    while (
        value is not None
        and digits < 6
        and any(value < x <= round(value, digits) for x in (MODERATE, STRONG))
    ):
        digits += 1
    return number(value, digits)


def has_f(score: ViewRow) -> bool:
    return score["status"] in ("ok", "inverted")


def is_shown_f(score: ViewRow) -> bool:
    """The F of one pair is that pair's own, though it has no interval."""
    return has_f(score) or (score["status"] == "noisy" and score["n_distinct"] == 1)


def shown_f(score: ViewRow) -> str:
    return faithfulness(score) if is_shown_f(score) else "no F"


def shown_interval(score: ViewRow) -> str:
    return interval(score) if has_f(score) else ""


def change_amount(score: ViewRow) -> str:
    """Format the change, with its interval if it has one."""
    text = amount(score["change"], signed=True)
    if score["change_low"] is None or math.isinf(score["change_low"]):
        return text
    return f"{text} [{amount(score['change_low'])}, {amount(score['change_high'])}]"


def change_in_metric(score: ViewRow, briefly: bool = False) -> str:
    """Return what stands in the place of an F that means nothing. It is empty where F has a meaning."""
    if has_f(score):
        return ""
    if score["change"] is None:
        return score["status"]
    if briefly:
        return f"change {amount(score['change'], signed=True)}"
    flips = (
        f", and flips {score['n_flipped']:,} of {counted(score['n_examples'], 'answer')}"
        if score["n_flipped"]
        else ""
    )
    return f"changes {score['metric']} by {change_amount(score)}{flips}"


def _spliced(score: ViewRow) -> str:
    if score["intervention"] == NOISING.name:
        return f"destroys {1 - score['faithfulness']:z.0%}"
    return f"restores {score['faithfulness']:z.0%}"


def why_unjudged(score: ViewRow) -> str:
    """A splice that is `ok` needs no reason, since it never has a band."""
    is_plain_splice = score["status"] == "ok" and score["intervention"] in SPLICES
    return "" if is_plain_splice else score["why_no_band"] or ""


def band(score: ViewRow) -> str:
    """Return the band, or what stands in its place."""
    if score["band"]:
        return score["band"] + "?" * score["uncertain"]
    return why_unjudged(score) or _spliced(score)


def verdict(entry: ScoredCircuit, intervention: str) -> str:
    """The tables and the headline both take it from here."""
    row = entry.verdicts.get(intervention)
    return row["verdict"] + "?" * row["uncertain"] if row and row["verdict"] else ""


def verdict_basis(entry: ScoredCircuit, intervention: str) -> str:
    """Say so if the verdict rests on fewer examples than the ablation's score does."""
    row, score = entry.verdicts.get(intervention), entry.scores[intervention]
    if not (row and row["verdict"]) or row["n_ablation"] == score["n_examples"]:
        return ""
    return f"by {number(row['ablation_score'])} on the {row['n_ablation']:,} patched"


def beside_empty(score: ViewRow) -> str:
    if (
        not score["meaningful"]
        or score["intervention"] in SPLICES
        or (score["empty_score"] or 0) < EMPTY_MATTERS
    ):
        return ""
    return f"empty circuit {number(score['empty_score'])}, above it {number(score['above_empty'])}"


def size(score: ViewRow) -> str:
    kind = score["kind"]
    n_background = score["n_background"]
    kept, listed = score[f"n_{kind}"] - n_background, score[f"n_{kind}_listed"] - n_background
    asides = [f"{listed:,} before pruning"] * (listed != kept)
    asides += [f"and {n_background:,} of background"] * bool(n_background)
    asides += [] if score["n_tokens"] is None else [f"at {score['n_tokens']:,.0f} tokens in all"]
    return counted(kept, score["level"]) + (f" ({', '.join(asides)})" if asides else "")


def background(score: ViewRow) -> str:
    if not score["meaningful"] or score["background_score"] is None:
        return ""
    return f"background alone {number(score['background_score'])}"


def at_empty(control: ViewRow) -> str:
    floor = "the empty circuit" if control["background_score"] is None else "the background alone"
    return f"no better than {floor}" if control["at_empty"] else ""


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def shortened(summary: Summary) -> str:
    """Say so if the table leaves circuits out."""
    if len(summary.entries) == summary.n_circuits:
        return ""
    return (
        f"{len(summary.entries):,} of {summary.n_circuits:,} circuits are shown; the view `scores` has them "
        "all."
    )


def performance(row: ViewRow) -> str:
    means = f"{amount(row['y_clean'], 3)} clean, {amount(row['y_corrupt'], 3)} corrupt"
    text = f"{row['metric']}: {means}, over {counted(row['n_examples'], 'example')}"
    if row.get("median_rank") is not None:
        text += f". The answer is the top token on {row['top_1']:.0%} of them"
        text += f", with a median rank of {row['median_rank']:g}"
    return f"{text}."


def edit(entry: ScoredCircuit) -> str:
    differences = [f"{change(row, 'difference')} under {name}" for name, row in entry.edits.items()]
    return (
        f"Against {next(iter(entry.edits.values()))['base']}, F differs by {listed(differences)}."
        if differences
        else ""
    )


def place(row: ViewRow) -> str:
    return (
        ", ".join(filter(None, (row[name] for name in ("model", "task", "circuit", "intervention"))))
        or row["study"]
    )


def alert(row: ViewRow) -> str:
    value = "no score" if row["value"] is None else f"{row['value']:.4g}"
    return f"{row['expectation']}: {place(row)}: {value}"


def responsible(knockouts: list[ViewRow], additions: list[ViewRow]) -> str:
    """Return the nodes whose return or removal surely raises F, and by most."""
    sentences = []
    for verb, found in (("Putting back", additions), ("Removing", knockouts)):
        clear = (r for r in found if r["ci_low"] > 0 and r["change"] >= NOTABLE and r["node"] != "complement")
        if best := sorted(clear, key=lambda row: -row["change"])[:3]:
            gains = listed(f"{row['node']} by {change(row)}" for row in best)
            sentences.append(f"{verb} one node raises F: {gains}.")
    if not sentences and any(math.isfinite(row["ci_low"]) for row in additions):
        return f"No one node surely raises F by {NOTABLE} when it is put back."
    return " ".join(sentences)


def remarks(entry: ScoredCircuit) -> list[str]:
    """Say what its scores alone do not say."""
    return list(
        filter(
            None, (say(entry) for say in (_restores_but_fails, _overshoots, _beside_avoided, _dictionaries))
        )
    )


def _overshoots(entry: ScoredCircuit) -> str:
    over = [name for name, score in entry.scores.items() if score["band"] and score["ci_low"] > OVERSHOOTS]
    if not over:
        return ""
    return (
        f"Under {listed(over)} it overshoots the model: an F above 1 is no more faithful. It leaves out "
        "parts that work against the behaviour, or exploits the replacements."
    )


def _dictionaries(entry: ScoredCircuit) -> str:
    if not (entry.dictionaries and entry.error_nodes):
        return ""
    shares = (
        ("none" if row["explained"] is None else f"{row['explained']:z.0%}") + f" at {row['site']}"
        for row in entry.dictionaries
    )
    scores = (
        f"{number(row['with_errors'])} and {number(row['without_errors'])} under {name}"
        for name, row in entry.error_nodes.items()
    )
    return (
        f"Of the variance on these prompts, its dictionaries explain {listed(shares)}. With every error node "
        f"and with none, F is {listed(scores)}."
    )


def _beside_avoided(entry: ScoredCircuit) -> str:
    if not entry.alternatives:
        return ""
    first, kind = next(iter(entry.alternatives.values())), entry.main["kind"]
    scores = (
        f"{number(row['faithfulness'])} against {number(row['avoided_score'])} under {name} "
        f"(a difference of {change(row, 'difference')})"
        for name, row in entry.alternatives.items()
    )
    return (
        f"It was to avoid {first['avoided']}, and {first['n_shared']:,} of its {first['size']:,} {kind} are "
        f"among that one's {first['avoided_size']:,} (IoU {number(first['iou'])}). On the same examples, F "
        f"is {listed(scores)}."
    )


def _restores_but_fails(entry: ScoredCircuit) -> str:
    """Say what it means that a circuit does next to nothing by itself, and restores much of the behaviour."""
    scores = {name: score["faithfulness"] for name, score in entry.scores.items() if score["meaningful"]}
    failing = [name for name, value in scores.items() if name not in SPLICES and value < NEAR_ZERO]
    if not failing or scores.get(DENOISING.name, 0) < MODERATE:
        return ""
    return (
        f"It scores under {NEAR_ZERO} with {listed(failing)}, yet denoising it restores "
        f"{scores[DENOISING.name]:.0%} of the behaviour. So its outputs carry what tells the prompts "
        "apart, but it is not a whole circuit: it needs nodes that it leaves out, to compute its inputs or "
        "to pass its outputs on. `additions: true` and `paths` show which."
    )


def finding(summary: Summary) -> list[str]:
    """Return the headline, and then a sentence or two for each leading circuit."""
    if not summary.entries:
        return ["Where the model carries the behaviour." if summary.strongest else "No circuit has a score."]
    if not (judged := [name for name in summary.interventions if name not in SPLICES]):
        leading = sorted(summary.entries, key=lambda entry: entry.rank)[:3]
        said = (f"{entry.label}: {listed(map(band, entry.scores.values()))}." for entry in leading)
        return [" ".join(said), *map(_account, leading)]
    if summary.n_circuits <= 3:
        alike: dict[str, list[str]] = {}
        for entry in summary.entries:
            alike.setdefault(_judgement(entry), []).append(entry.label)
        headline = (
            f"{listed(labels)} {'are' if labels[1:] else 'is'} {text}." for text, labels in alike.items()
        )
        return [" ".join(headline), *map(_account, summary.entries)]
    if summary.n_meaningless == summary.n_circuits:
        return [
            f"None of {summary.n_circuits:,} circuits is "
            f"{_judgement(summary.entries[0]).removeprefix('not ')}."
        ]
    best = min(summary.entries, key=lambda entry: entry.rank)
    counts = listed(f"{summary.strong[name]:,} under {name}" for name in judged)
    return [
        f"Of {summary.n_circuits:,} circuits, {summary.n_always_strong:,} "
        f"{'is' if summary.n_always_strong == 1 else 'are'} strong under every intervention tried.",
        f"Circuits with F of at least {HIGH}: {counts}.",
        ("Nearest to the model: " if best.rank == 1 else "") + _account(best),
    ]


def _judgement(entry: ScoredCircuit) -> str:
    """Return its verdicts; or, with one pillar only, its bands."""
    if not any(score["meaningful"] for score in entry.scores.values()):
        return f"not judged: {entry.main['why_no_band']}"
    if not any(score["band"] for score in entry.scores.values()):
        return f"not judged: {band(next(score for score in entry.scores.values() if score['meaningful']))}"
    verdicts = {name: text for name in entry.scores if (text := verdict(entry, name))}
    bands = {name: band(score) for name, score in entry.scores.items() if score["band"]}
    alike: dict[str, list[str]] = {}
    for name, text in (verdicts or bands).items():
        alike.setdefault(text, []).append(name)
    return listed(f"{text} ({', '.join(names)})" for text, names in alike.items())


def _account_without_f(entry: ScoredCircuit) -> str:
    main = entry.main
    means = f"{amount(main['y_clean'], 3)} clean and {amount(main['y_corrupt'], 3)} corrupt"
    sentences = [f"The model's own values are {means}, and {main['why_no_band']}."]
    for name, score in entry.scores.items():
        if score["change"] is not None:
            own_f = f" has F = {faithfulness(score)} and" if is_shown_f(score) else ""
            sentences.append(f"Under {name}, {entry.label}{own_f} {change_in_metric(score)}.")
    return " ".join(sentences)


def _account(entry: ScoredCircuit) -> str:
    scores = {name: score for name, score in entry.scores.items() if score["meaningful"]}
    if not scores:
        return _account_without_f(entry)
    mixed = len({score["n_examples"] for score in scores.values()}) > 1
    parts = (
        f"{faithfulness(score)} {interval(score)} under {name}" + f" (n = {score['n_examples']})" * mixed
        for name, score in scores.items()
    )
    sentences = [f"{entry.label}, with {size(entry.main)}, has F = {listed(parts)}.", edit(entry)]
    sentences += remarks(entry)
    if close := [name for name, score in scores.items() if score["uncertain"]]:
        sentences.append(f"Under {listed(close)} the interval reaches into another band.")
    for reason in dict.fromkeys(why_unjudged(score) for score in scores.values() if score["status"] == "ok"):
        if reason:
            alike = [name for name, score in scores.items() if why_unjudged(score) == reason]
            sentences.append(f"Under {listed(alike)} {reason}.")
    for name, score in scores.items():
        if basis := verdict_basis(entry, name):
            sentences.append(f"Under {name} its verdict goes {basis} examples.")
        if beside_empty(score):
            empty, above = number(score["empty_score"]), number(score["above_empty"])
            sentences.append(
                f"Under {name} the empty circuit has F = {empty}; with that as 0, this one has {above}."
            )
    if background(entry.main):
        alone = number(entry.main["background_score"])
        sentences.append(f"Under {entry.main['intervention']} its background alone has F = {alone}.")
    if entry.main["status"] == "inverted":
        sentences.append("The corrupt prompts score better than the clean ones, so read F with care.")
    control = entry.controls.get(entry.main["intervention"])
    if control and control["p_value"] is not None:
        sentences.append(
            f"Under {control['intervention']}, {counted(control['n_random'], 'random circuit')} of its size "
            f"average {number(control['random_mean'])} (p = {control['p_value']:.2g})."
        )
        if floor := at_empty(control):
            sentences.append(f"They do {floor}, so beating them shows little.")
    return " ".join(filter(None, sentences))
