"""The methods paragraph: every choice that a paper must state."""

from collections.abc import Sequence

from circuitkit.audit import ASKING_KEYS
from circuitkit.interventions import INTERVENTIONS, in_order, is_splice
from circuitkit.metrics.spec import BUILT_IN, Reads
from circuitkit.report.summary import ScoredCircuit, ViewRow, is_read_by_change
from circuitkit.report.words import names
from circuitkit.report.words.judgements import STEERING
from circuitkit.report.words.notes import caveats
from circuitkit.report.words.numbers import counted, listed

_KINDS = {
    "nodes": "sets of heads and MLPs, with every edge among them kept",
    "edges": "sets of edges, with separate query, key and value inputs, pruned of dead ends",
}
_WHERE = {Reads.TOKENS: "over every token after the first", Reads.TEXTS: "on the generated texts"}
_FAITHFULNESS = (
    "Faithfulness is F = (y_circuit - y_corrupt) / (y_clean - y_corrupt), a ratio of means over examples, "
    "not clamped. Intervals are Fieller's, at 95%, for paired examples."
)
_CHANGES = "A change is the mean of y_circuit - y_clean, with a paired 95% t interval."
_DIRECTIONS = "The directions at a site are changed as their span, and the rest of the site is left live."
_SIDE_EFFECTS = (
    "A side effect is the change in the mean loss of other texts, with the intervention at every token."
)


def paragraph(run: ViewRow, choices: ViewRow, shown: Sequence[ScoredCircuit]) -> str:
    """It is for one task of a study, and for those of the `shown` circuits that were scored on it."""
    entries = [x for x in shown if (x.names.study, x.names.task) == (choices["study"], choices["task"])]
    study, fewest, most = run["resolved"], choices["fewest"], choices["most"]
    n = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    used = in_order(choices["interventions"])
    spec = BUILT_IN.get(choices["metric"])
    where = "over the answers' tokens" if spec and spec.whole else "at the last token"
    where = _WHERE.get(spec.reads if spec else Reads.ANSWER, where)
    is_paired = not all(x.main["status"] == "unpaired" for x in entries) or not entries
    decodings = {tuple(task["generate"].values()) for task in study["task"] if task.get("generate")}
    if choices["generates"]:
        where = _WHERE[Reads.TEXTS]
    chats = [model["name"] for model in study["model"] if model.get("chat")]
    sentences = [
        f"We evaluated {listed(map(_model, run['models']))} on {n} "
        f"{'prompt pairs' if is_paired else 'prompts'} of the task "
        f"{choices['task']} (seed {study['seed']}), measuring {names.metric(choices['metric'])} {where}.",
        *(_decoding(*settings) for settings in sorted(decodings) if choices["generates"]),
        *(example_counts(entries) if fewest != most else []),
        *caveats(entries),
        *(f"For {name}, each prompt is the user's turn of its chat template." for name in chats),
        f"Circuits are {', or '.join(_KINDS[kind] for kind in choices['kinds'])}.",
        "A node or edge listed with a position is kept only there, and any other at every position."
        if choices["placed"]
        else "They are kept at every position.",
        *[
            "Neurons and features that a circuit does not list are replaced by their own values, as outputs "
            "are. A dictionary's error counts as one more feature."
        ]
        * choices["units"],
        *[
            "A circuit's background is kept but is no part of the claim: no control or test removes or "
            "redraws it."
        ]
        * choices["background"],
        *_replacements("Each output outside the circuit", [name for name in used if not is_splice(name)]),
        *_replacements(
            "With no pruning or background, each output of the circuit",
            [name for name in used if is_splice(name)],
        ),
        *[f"Each example is resampled from up to {study['mean'].get('draws')} other prompts."]
        * any(INTERVENTIONS[name].donors for name in used),
        *(f"Replacements are taken from {mean_set}." for mean_set in choices["mean_sets"] or ()),
        *(f"A discovered circuit was {found}." for found in choices["found"] or ()),
        *[STEERING] * any(INTERVENTIONS[name].steers for name in used),
        *[_DIRECTIONS] * any(x.main["level"] == "direction" for x in entries),
        *[_FAITHFULNESS] * is_paired,
        *[_CHANGES] * any(is_read_by_change(score) for x in entries for score in x.scores.values()),
        *[_SIDE_EFFECTS] * bool(study.get("side_effects")),
    ]
    if study["controls"] and study["controls"]["random"]:
        sentences.append(
            f"Each circuit is compared with {counted(study['controls']['random'], 'random circuit')} "
            f"of its kind and size; p is (1 + those that do at least as well) / (1 + their number)."
        )
    if any(map(study.get, ASKING_KEYS)):
        sentences.append(
            "The audit's tests follow Wang et al. 2022, Shi et al. 2024 and Hanna et al. 2024, with the "
            "rules and departures that circuitkit's manual lists."
        )
    versions = run["versions"]
    sentences.append(
        f"Results are from circuitkit {versions['circuitkit']} with torch {versions['torch']} (run "
        f"{run['run_id']})."
    )
    return " ".join(sentences)


def _decoding(max_new_tokens: int, temperature: float) -> str:
    how = f"sampled at a temperature of {temperature:g}" if temperature else "decoded greedily"
    return f"Up to {counted(max_new_tokens, 'new token')} are {how}, with the intervention on."


def example_counts(entries: Sequence[ScoredCircuit]) -> list[str]:
    """State the numbers of examples, for a table that has no column of them."""
    counts: dict[int, list[str]] = {}
    for entry in entries:
        for name, score in entry.scores.items():
            counts.setdefault(score["n_examples"], []).append(f"{entry.label} under {name}")
    if not counts:
        return []
    usual = max(counts, key=lambda n: len(counts[n]))
    others = "; ".join(f"n = {n:,} for {listed(scores)}" for n, scores in counts.items() if n != usual)
    return [f"Each score is over {counted(usual, 'example')}{f', except: {others}' * bool(others)}."]


def _replacements(subject: str, interventions: list[str]) -> list[str]:
    phrases = [f"{INTERVENTIONS[name].phrase} ({name})" for name in interventions]
    return [f"{subject} is replaced by {'; or by '.join(phrases)}."] if phrases else []


def _model(model: ViewRow) -> str:
    constant = "counted as output bias" if model["process_weights"] else "ablated with them"
    bos = "a BOS token first if it has one" if model["prepend_bos"] else "no BOS token added"
    weights = f"revision {model['revision'][:12]}, {model['dtype']}"
    return f"{model['model']} ({weights}, {bos}, heads' constant parts {constant})"
