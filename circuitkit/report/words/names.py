"""Models, tasks, metrics, interventions and circuits, in words."""

from collections import Counter
from collections.abc import Mapping

from circuitkit.circuits.names import unit_kind
from circuitkit.discovery import METHODS
from circuitkit.interventions import INTERVENTIONS
from circuitkit.metrics.spec import BUILT_IN
from circuitkit.report.summary import ExampleSet, ScoredCircuit, ViewRow
from circuitkit.report.words.numbers import counted, listed

_GPT2 = {
    "gpt2": "small",
    "gpt2-small": "small",
    "gpt2-medium": "medium",
    "gpt2-large": "large",
    "gpt2-xl": "XL",
}
_KINDS = ("direction", "neuron", "expert", "feature", "error node", "head", "MLP")


def model(label: str) -> str:
    size = _GPT2.get(label.removeprefix("openai-community/"))
    return f"GPT-2 {size}" if size else label


def metric(name: str) -> str:
    """Return a phrase such as "the logit difference"."""
    return BUILT_IN[name].phrase if name in BUILT_IN else f"the metric {name}"


def under(*interventions: str, word: str = "and") -> str:
    """Return a phrase such as "under patching and zero ablation"."""
    ordered = sorted(interventions, key=lambda name: INTERVENTIONS[name].is_ablation)
    return f"under {listed(ordered, word)}{' ablation' * INTERVENTIONS[ordered[-1]].is_ablation}"


def opening(text: str) -> str:
    """Give a phrase the capital that starts a sentence."""
    return text[0].upper() + text[1:]


def examples(rows: ExampleSet) -> str:
    """Count some examples, and say which they are."""
    if rows.n == 1:
        return f"1 example (number {rows.first})"
    among = "among " * (rows.last - rows.first >= rows.n)
    return f"{rows.n:,} examples ({among}numbers {rows.first} to {rows.last})"


def kind_of(node: str) -> str:
    if kind := unit_kind(node):
        return "error node" if ".error" in node else kind
    return "head" if node.startswith("a") else "MLP"


def parts(nodes: list[str], in_model: Mapping[str, int] | None = None) -> str:
    """Count nodes by kind, as in "20 heads and all 12 MLPs"."""
    counts = Counter(map(kind_of, nodes))
    return listed(
        "all " * (1 < counts[kind] == (in_model or {}).get(kind)) + counted(counts[kind], kind)
        for kind in _KINDS
        if counts[kind]
    )


def short_size(entry: ScoredCircuit) -> str:
    """Count what the circuit claims, which leaves its background out."""
    score = entry.main
    if score["kind"] == "nodes" and entry.claimed:
        return parts(entry.claimed)
    return counted(score[f"n_{score['kind']}"] - score["n_background"], score["level"])


def size(entry: ScoredCircuit) -> str:
    score, text = entry.main, short_size(entry)
    if score["kind"] == "edges":
        text += f" among {parts(entry.claimed)}" if entry.claimed else ""
    if score["n_tokens"] is not None:
        text += " at chosen positions"
    if (n_listed := score[f"n_{score['kind']}_listed"]) != score[f"n_{score['kind']}"]:
        text += f", pruned from {n_listed - score['n_background']:,}"
    if score["kind"] == "nodes" and entry.background:
        return f"{text}, with {parts(entry.background, entry.in_model)} kept"
    if score["n_background"]:
        return f"{text}, with {counted(score['n_background'], 'more ' + score['kind'][:-1])} kept"
    return text


def score_meaning(method: str | None, metric_name: str) -> str:
    """Say what a score from this method of discovery measures. It ends "An edge's score is"."""
    if method not in METHODS:
        return "the one that its circuit file gives, in that file's own units"
    return METHODS[method].measures.format(metric=metric(metric_name))


def place(row: ViewRow) -> str:
    named = (row[name] for name in ("model", "task", "circuit", "intervention"))
    return ", ".join(filter(None, named)) or row["study"]
