"""A circuit's nodes and edges, as they are drawn on paper and on the page."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from circuitkit.circuits.algebra import node_names
from circuitkit.circuits.background import covered
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import ends_of, is_unit, stage_of

MOST_BACKGROUND = 32  # nodes that are drawn. The caption names a larger background.
MOST_UNITS = 60  # that have a box of their own


class Node(NamedTuple):
    name: str
    stage: float  # it reads the nodes of lower stages
    positions: tuple[str, ...] = ()  # where it is kept, unless that is everywhere
    score: float | None = None
    is_background: bool = False


class Edge(NamedTuple):
    name: str
    source: str
    target: str
    score: float | None

    @property
    def input(self) -> str:
        """Return q, k or v, or nothing if the target is no head."""
        return self.name.partition("<")[2][:1]


@dataclass(frozen=True)
class Picture:
    nodes: list[Node]  # in the order of the model, from `input` to `logits`
    edges: list[Edge]  # the strongest first. Of a node circuit's, only those that have a score.
    background: list[str]  # as it is written, with any globs
    groups: Mapping[str, list[str]]
    is_of_nodes: bool

    @classmethod
    def of(cls, graph: Graph, node_scores: Mapping[str, float]) -> "Picture":
        kept_at = defaultdict(list)
        for name in sorted(graph.nodes or node_names(replace(graph, background=()))):
            node, _, position = name.partition("@")
            kept_at[node].append(position)
        background = covered(graph.background, kept_at)
        hidden = background if len(background) > MOST_BACKGROUND and graph.edges is None else set()
        nodes = [
            Node(
                name, stage_of(name), () if "" in at else tuple(at), node_scores.get(name), name in background
            )
            for name, at in kept_at.items()
            if name not in hidden and name not in ("input", "logits")
        ]
        nodes = [*_with_fewer_units(nodes), Node("input", -1), Node("logits", math.inf)]
        nodes.sort(key=lambda node: (node.stage, len(node.name), node.name))
        groups = {name: sorted(members) for name, members in graph.groups.items()}
        return cls(nodes, _edges(graph, nodes), sorted(graph.background), groups, graph.edges is None)


def _with_fewer_units(nodes: list[Node]) -> list[Node]:
    """The best-scored neurons and features keep their boxes. The others of each site share one."""
    units = [node for node in nodes if is_unit(node.name) and ".error" not in node.name]
    weaker = set(sorted(units, key=lambda node: -abs(node.score or 0))[MOST_UNITS:])
    by_site = Counter(node.name.partition(".")[0] for node in weaker)
    counts = (Node(f"{site}: {n:,} more", stage_of(site)) for site, n in by_site.items())
    return [*(node for node in nodes if node not in weaker), *counts]


def _edges(graph: Graph, nodes: list[Node]) -> list[Edge]:
    scores, present = graph.scores if graph.scores_edges else {}, {node.name for node in nodes}
    names = graph.edges
    if names is None:
        names = [name for name in scores if present.issuperset(ends_of(name))]
    edges = (Edge(name, *ends_of(name), scores.get(name)) for name in names)
    return sorted(edges, key=lambda edge: (-abs(edge.score or 0), edge.name))
