"""An attribution graph in a study: its positions on the task's prompts, and the circuits derived from it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from circuitkit.analyses.analysis import Variant
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.claims import AnyClaim, Placed
from circuitkit.circuits.graph import G, Graph
from circuitkit.circuits.names import places_of
from circuitkit.errors import InputError
from circuitkit.facts import Facts
from circuitkit.interventions import INTERVENTIONS, KNOCKOUT_ZERO, ZERO
from circuitkit.prompts.example import Example
from circuitkit.study.setting import Setting

MOST_KNOCKED_OUT = 64  # nodes, whose knockouts are set beside their influence


@dataclass(frozen=True)
class SupernodeFacts(Facts):
    members: list[str]


@dataclass(frozen=True)
class InfluenceFacts(Facts):
    score: float
    n_scored: int  # the graph's nodes, of which these are a sample


def check_length(graph: Graph, example: Example) -> None:
    """A graph's positions mean nothing in a prompt with another number of tokens."""
    if graph.traced and len(example.clean) != graph.traced.n_tokens and _has_positions(graph):
        raise InputError(
            f"this prompt has {len(example.clean)} tokens and the graph's has {graph.traced.n_tokens}, "
            "counting any BOS, so the graph's positions do not hold. Set `positions: false` in the circuit's "
            "entry to keep each feature everywhere, or use prompts of the graph's length."
        )


def _has_positions(graph: Graph) -> bool:
    return any("@" in name for names in (graph.nodes or (), graph.scores) for name in names)


def counted_as_in(graph: G, example: Example) -> G:
    """Return the graph with its positions counted as this prompt's are, which may lack a BOS to leave out."""
    if not graph.traced or not (shift := graph.traced.start - example.start):
        return graph

    def moved(name: str) -> str:
        unit, _, position = name.partition("@")
        return f"{unit}@{int(position) + shift}" if position.isdecimal() else name

    supernodes = {label: list(map(moved, names)) for label, names in graph.traced.supernodes.items()}
    return replace(
        graph,
        nodes=list(map(moved, graph.nodes or ())),
        scores={moved(name): score for name, score in graph.scores.items()},
        traced=replace(graph.traced, supernodes=supernodes, start=example.start),
    )


def own_examples(graph: Graph, setting: Setting) -> list[int]:
    """Return the numbers of the examples whose clean prompt is the graph's own."""
    assert graph.traced
    own = setting.model.card.tokens.prompt(graph.traced.prompt, prepend_bos=True)
    return [example.row for example in setting.examples if example.clean in (own, own[1:])]


def of_supernodes(graph: Graph, claim: AnyClaim) -> Iterator[Variant]:
    assert graph.traced
    for label, names in graph.traced.supernodes.items():
        yield Variant("supernode", label, _changing(claim, names), SupernodeFacts(names))


def of_influences(graph: Graph, claim: AnyClaim) -> Iterator[Variant]:
    """Take out one node at a time: all of them, or as many as may be, evenly spaced down the ranking."""
    ranked = graph.ranked() if graph.scores else []
    n_tried = min(len(ranked), MOST_KNOCKED_OUT)
    for name in (ranked[number * len(ranked) // n_tried] for number in range(n_tried)):
        facts = InfluenceFacts(graph.scores[name], len(ranked))
        yield Variant("influence", name, _changing(claim, [name]), facts)


def for_influences(interventions: Sequence[str]) -> str | None:
    """Choose one intervention. A graph's influence is about setting a node to 0, so that comes first."""
    usable = [
        name for name in interventions if not (INTERVENTIONS[name].steers or INTERVENTIONS[name].trained)
    ]
    return min(usable, key=lambda name: name not in (ZERO.name, KNOCKOUT_ZERO.name), default=None)


def _changing(claim: AnyClaim, names: Iterable[str]) -> Circuit:
    """Return the circuit under which only these nodes are changed, and the rest of the model is live."""
    parts = [Placed(claim.node(name), where) for name, where in places_of(names).items()]
    return claim.keeping(parts) if claim.circuit.as_listed else claim.model_without(parts)
