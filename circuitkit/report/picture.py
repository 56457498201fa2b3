"""What is drawn of a circuit, on paper or on the page: its nodes by layer and position, and its edges."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from circuitkit.circuits.algebra import node_names
from circuitkit.circuits.background import covered
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import ends_of, is_unit, stage_of
from circuitkit.circuits.units import parts_of_name

EVERY_POSITION = "every position"
MOST_BACKGROUND = 500  # nodes that are drawn. The caption names a larger background.


class Edge(NamedTuple):
    name: str
    source: str
    target: str
    score: float | None


@dataclass(frozen=True)
class Picture:
    positions: dict[str, list[str]]  # for each head and MLP, in the order of the model: where it is kept
    background: set[str]  # the nodes drawn that are part of it
    background_names: list[str]  # as written, with any globs
    edges: list[Edge]  # the strongest first. Of a node circuit's, only those that have a score.
    is_of_nodes: bool

    @classmethod
    def of(cls, graph: Graph) -> "Picture":
        bare, kept_at = replace(graph, background=()), defaultdict(list)
        for node, _, position in sorted(
            name.partition("@") for name in _boxes(graph.nodes or node_names(bare))
        ):
            kept_at[node].append(position)
        nodes = sorted(
            kept_at.keys() - {"input", "logits"}, key=lambda node: (stage_of(node), len(node), node)
        )
        background = covered(graph.background, nodes)
        if len(background) > MOST_BACKGROUND and graph.edges is None:
            nodes, background = [node for node in nodes if node not in background], set()
        positions = {node: [EVERY_POSITION] if "" in kept_at[node] else kept_at[node] for node in nodes}
        scores, present = graph.scores if graph.scores_edges else {}, {*nodes, "input", "logits"}
        names = graph.edges
        if names is None:
            names = [name for name in scores if present.issuperset(ends_of(name))]
        largest = max(
            (abs(scores[name]) for name in names if math.isfinite(scores.get(name, math.nan))), default=1
        )

        def edge(name: str) -> Edge:
            """An infinite score, as ACDC gives, is drawn as the largest finite one."""
            score = max(-largest, min(scores[name], largest)) if name in scores else None
            return Edge(name, *ends_of(name), score)

        edges = sorted(map(edge, names), key=lambda edge: (-abs(edge.score or 0), edge.name))
        return cls(positions, background, sorted(graph.background), edges, graph.edges is None)

    @property
    def columns(self) -> list[str]:
        """Return the positions.

        Their order in a prompt is not known here, so the first to be used comes first.
        """
        used = dict.fromkeys(position for positions in self.positions.values() for position in positions)

        def order(position: str) -> tuple[bool, bool, int]:
            return (
                position != EVERY_POSITION,
                position == "end",
                int(position) if position.isdecimal() else -1,
            )

        return sorted(used, key=order) or [EVERY_POSITION]


def _boxes(names: Collection[str]) -> set[str]:
    """A site's neurons or features share a box, which counts them."""
    boxes, by_site = set(), defaultdict(set)
    for name in names:
        if is_unit(name) and ".error" not in name:
            site, is_neuron, number = parts_of_name(name.partition("@")[0])
            by_site[f"{site}.{'n' if is_neuron else 'f'}"].add(number)
        else:
            boxes.add(name)
    return boxes | {f"{site} \u00d7{len(numbers)}" for site, numbers in by_site.items()}
