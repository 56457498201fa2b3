"""The methods paragraph: every choice that a paper must state."""

from collections.abc import Sequence

from circuitkit.audit import ASKING_KEYS
from circuitkit.interventions import INTERVENTIONS, SPLICES, in_order
from circuitkit.metrics.spec import BUILT_IN
from circuitkit.report.summary import ScoredCircuit, ViewRow
from circuitkit.report.words import names
from circuitkit.report.words.notes import caveats
from circuitkit.report.words.numbers import counted, listed

_KINDS = {
    "nodes": "sets of heads and MLPs, with every edge among them kept",
    "edges": "sets of edges, with separate query, key and value inputs, pruned of dead ends",
}


def paragraph(run: ViewRow, choices: ViewRow, shown: Sequence[ScoredCircuit]) -> str:
    """It is for one task of a study, and for those of the `shown` circuits that were scored on it."""
    entries = [x for x in shown if (x.names.study, x.names.task) == (choices["study"], choices["task"])]
    study, fewest, most = run["resolved"], choices["fewest"], choices["most"]
    n = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    used = in_order(choices["interventions"])
    spec = BUILT_IN.get(choices["metric"])
    where = "over the answers' tokens" if spec and spec.whole else "at the last token"
    chats = [model["name"] for model in study["model"] if model.get("chat")]
    sentences = [
        f"We evaluated {listed(map(_model, run['models']))} on {n} prompt pairs of the task "
        f"{choices['task']} (seed {study['seed']}), measuring {names.metric(choices['metric'])} {where}.",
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
        *_replacements("Each output outside the circuit", [name for name in used if name not in SPLICES]),
        *_replacements(
            "With no pruning or background, each output of the circuit",
            [name for name in used if name in SPLICES],
        ),
        *[f"Each example is resampled from up to {study['mean'].get('draws')} other prompts."]
        * any(INTERVENTIONS[name].donors for name in used),
        *(f"Replacements are taken from {mean_set}." for mean_set in choices["mean_sets"] or ()),
        *(f"A discovered circuit was {found}." for found in choices["found"] or ()),
        "Faithfulness is F = (y_circuit - y_corrupt) / (y_clean - y_corrupt), a ratio of means over "
        "examples, not clamped. Intervals are Fieller's, at 95%, for paired examples.",
    ]
    if study["controls"] and study["controls"]["random"]:
        sentences.append(
            f"Each circuit is compared with {counted(study['controls']['random'], 'random circuit')} "
            "of its kind and size; p is (1 + those with at least its F) / (1 + their number)."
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
