"""`Graph`: a circuit by name, as a file or a user gives it, with its scores if it has any."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import takewhile
from types import MappingProxyType
from typing import Any, Self, TypeVar

from circuitkit.circuits.background import Background, background_names, covered, numbered
from circuitkit.circuits.circuit import Circuit, of_edges
from circuitkit.circuits.claims import ActiveFeatures, AnyClaim, claim_of
from circuitkit.circuits.directions import Directions
from circuitkit.circuits.names import (
    edge_names,
    ends_of,
    is_edge,
    is_unit,
    node_name,
    placed_name,
    pruned_names,
    with_single_readers,
)
from circuitkit.circuits.positions import NOWHERE
from circuitkit.circuits.score_table import Ranked, ScoreTable
from circuitkit.circuits.shape import Shape
from circuitkit.circuits.traced import Traced
from circuitkit.circuits.units import EVERY_MLP, MlpWidths, UnitSpace, dictionaries_of, grouped
from circuitkit.errors import InputError, shown


@dataclass(frozen=True, repr=False)
class Graph:
    """A circuit: its `nodes`, its `edges`, or the nodes `removed` from the whole model.

    `scores` ranks nodes or edges. A graph with scores alone marks no circuit until `top_n`, `threshold`
    or `greedy` selects one. A graph never changes: each selection returns a new one.

    `background` lists nodes, edges or globs that are kept too, but are no part of the claim.
    `dictionaries` maps a site, such as `r5`, to a sparse autoencoder's folder, or to its `release` and `id`.
    `directions` is an array [k, width], or its file. A node such as `r8.d0` names its row 0.
    `labels` says in words what some of its units are.
    """

    nodes: Collection[str] | None = None
    edges: Collection[str] | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    removed: Collection[str] | None = None
    shape: Shape | None = None  # of the model it was made for, where that is known
    d_model: int | None = None
    unpruned: tuple[int, int] | None = field(default=None, compare=False)  # a selection's nodes and edges
    always: Collection[str] = ()  # nodes that were not scored, which every selection keeps
    groups: Mapping[str, Collection[str]] = field(default_factory=dict, compare=False)  # named sets of nodes
    name: str | None = field(default=None, compare=False)  # the stem of its file
    found_on: frozenset[str] = field(
        default=frozenset(), compare=False
    )  # marks of the pairs that it has seen
    background: Collection[str] = ()
    dictionaries: Mapping[str, Any] = field(default_factory=dict)
    d_mlp: MlpWidths | None = field(default=None, compare=False)
    # Whether the background is every MLP only because its file is a plain list of heads.
    mlps_assumed: bool = field(default=False, compare=False)
    directions: Any = None
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    traced: Traced | None = field(default=None, compare=False)  # if it is from an attribution graph

    def __post_init__(self) -> None:
        lists = [names for names in (self.nodes, self.edges, self.removed) if names is not None]
        if len(lists) > 1 or not (lists or self.scores):
            raise InputError("a circuit is either a list of `nodes` or a list of `edges`. Give one of them.")
        if any(isinstance(names, str) for names in (*lists, self.background)):
            raise InputError("`nodes`, `edges` and `background` are lists of names. Put the name in a list.")
        if self.nodes is not None:
            object.__setattr__(self, "nodes", frozenset(map(placed_name, self.nodes)))
        if self.edges is not None:
            object.__setattr__(self, "edges", frozenset(n for e in self.edges for n in edge_names(e)))
        if self.removed is not None:
            object.__setattr__(self, "removed", frozenset(map(placed_name, self.removed)))
            if {"input", "logits"} & set(self.removed):
                raise InputError("a node circuit always keeps `input` and `logits`. Do not list them.")
            if self.dictionaries or any(map(is_unit, self.removed)):
                raise InputError("`removed` takes whole heads and MLPs. List the kept units as `nodes`.")
        object.__setattr__(self, "dictionaries", dictionaries_of(self.dictionaries))
        if self.directions is not None:
            object.__setattr__(self, "directions", Directions.of(self.directions))
        object.__setattr__(self, "found_on", frozenset(self.found_on))
        object.__setattr__(self, "always", frozenset(map(node_name, self.always)))
        background = frozenset(name for text in self.background for name in background_names(text))
        object.__setattr__(self, "background", background)
        object.__setattr__(self, "mlps_assumed", self.mlps_assumed and background == {EVERY_MLP})
        groups = {name: frozenset(map(node_name, nodes)) for name, nodes in self.groups.items()}
        object.__setattr__(self, "groups", groups)
        object.__setattr__(self, "labels", {node_name(name): str(x) for name, x in self.labels.items()})
        if not isinstance(self.scores, MappingProxyType | ScoreTable):
            object.__setattr__(self, "scores", MappingProxyType(_checked(self.scores)))
        if self.shape and self.shape.irregular:
            self._spell_edges(self.shape)

    def _spell_edges(self, shape: Shape) -> None:
        """Which heads have a q, a k and a v is known only with the model."""
        for name in ("edges", "background"):
            if names := getattr(self, name):
                object.__setattr__(self, name, frozenset(with_single_readers(names, shape).values()))
        if not isinstance(self.scores, ScoreTable):
            scores = {own: self.scores[name] for name, own in with_single_readers(self.scores, shape).items()}
            object.__setattr__(self, "scores", MappingProxyType(scores))

    def __repr__(self) -> str:
        parts = {
            "nodes": self.nodes,
            "edges": self.edges,
            "removed": self.removed,
            "scores": self.scores or None,
            "background": self.background or None,
        }
        return f"Graph({', '.join(f'{len(v)} {k}' for k, v in parts.items() if v is not None)})"

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        parts = (getattr(self, part.name) for part in fields(self))
        return type(self), tuple(dict(x) if isinstance(x, MappingProxyType) else x for x in parts)

    @classmethod
    def of(cls, graph: "Graph") -> Self:
        """Return the same graph as this class, without checking its names again."""
        same = object.__new__(cls)
        vars(same).update(vars(graph))
        return same

    @classmethod
    def listing(cls, names: Collection[str]) -> Self:
        """Make a graph of edges if the names are edges, and else of nodes."""
        return cls(edges=names) if any(map(is_edge, names)) else cls(nodes=names)

    @property
    def marks_circuit(self) -> bool:
        return not (self.nodes is None and self.edges is None and self.removed is None)

    @property
    def scores_edges(self) -> bool:
        return is_edge(next(iter(self.scores), ""))

    def ranked(self, absolute: bool = True) -> Sequence[str]:
        """Return the scored names outside the background, best first. Ties go by name."""
        if not self.scores:
            raise InputError("this circuit has no scores to select by. Use a scored graph.")
        if isinstance(scores := self.scores, ScoreTable):
            return scores.ranked(self._background(scores.catalog.shape), absolute)
        names = scores.keys() - covered(self.background, scores) if self.background else scores
        return sorted(names, key=lambda name: (-abs(scores[name]) if absolute else -scores[name], name))

    def top_n(self, n: int, absolute: bool = True) -> Self:
        """Keep the `n` best edges, then pruned; or the `n` best nodes."""
        ranked = self.ranked(absolute)
        _check_size(n, len(ranked))
        return self.keeping(ranked[:n])

    def sparsify(self, sparsity: float, absolute: bool = True) -> Self:
        """Drop this share of the scored names (rounded down), the weakest first."""
        if not 0 <= sparsity <= 1:
            raise InputError(f"sparsity {sparsity} is not a share. Use a number from 0 to 1.")
        n_scored = len(self.ranked())
        return self.top_n(n_scored - math.floor(round(sparsity * n_scored, 9)), absolute)

    def threshold(self, value: float, absolute: bool = True) -> Self:
        """Keep all that scores at least `value`, then pruned."""
        size = abs if absolute else float
        return self.keeping(takewhile(lambda name: size(self.scores[name]) >= value, self.ranked(absolute)))

    def greedy(self, n: int, absolute: bool = True) -> Self:
        """Grow from the logits, `n` times adding the best edge into a node already reached; then prune."""
        ranked = self.ranked(absolute)
        if not self.scores_edges:
            raise InputError(
                "greedy selection follows edges, and these scores are for nodes. Take the top n."
            )
        _check_size(n, len(ranked))
        if isinstance(ranked, Ranked):
            return self.keeping(ranked.greedy(n))
        free = sorted(covered(self.background, self.scores))  # they lead on, and do not count
        ranked, into = [*free, *ranked], defaultdict(list)
        for rank, name in enumerate(ranked):
            into[ends_of(name)[1]].append(rank)
        frontier = into.pop("logits", [])
        chosen: list[str] = []
        while frontier and len(chosen) < n:
            best = heapq.heappop(frontier)
            if best >= len(free):
                chosen.append(ranked[best])
            for rank in into.pop(ranked[best].partition("->")[0], []):
                heapq.heappush(frontier, rank)
        return self.keeping(chosen)

    def keeping(self, names: Iterable[str]) -> Self:
        """These of the scored names as the circuit, pruned."""
        if not self.scores_edges:
            return replace(self, nodes=[*names, *self.always], edges=None, removed=None, name=None)
        chosen = list(names)
        if self.background:  # it may complete their paths, so they are pruned with it, by `fit`
            kept = chosen
        elif self.shape:
            edges = {name: self.shape.edge(name.partition("@")[0]) for name in chosen}
            circuit = of_edges(self.shape, edges.values())
            kept = [name for name, edge in edges.items() if circuit.has(edge)]
        else:
            kept = pruned_names(chosen)
        return replace(self, nodes=None, edges=kept, removed=None, unpruned=edge_list_size(chosen), name=None)

    def fit(self, shape: Shape, d_model: int, as_listed: bool = False) -> Circuit:
        """Return the pruned circuit on a model of this shape; or `as_listed`: unpruned, with no
        background.
        """
        if self.shape not in (None, shape) or self.d_model not in (None, d_model):
            raise InputError(
                f"this graph was made for another model ({self.shape}, width {self.d_model or 'unknown'}); "
                "this one has "
                f"{shape}, width {d_model}. Use the model that it was made for."
            )
        own = spelled_for(self, shape)
        background = own._background(shape, as_listed)
        if own.edges is not None:
            return background.beside_named_edges(own.edges)
        listed = self.nodes if self.nodes is not None else self.removed
        if listed is None:
            raise InputError(
                "this graph has scores but marks no circuit. Select one: `{path: FILE, edges: 200}` (or "
                "`nodes`) in a study, or `graph.top_n(200)` in Python."
            )
        places, units = numbered(space_of(self, shape), sorted(listed))
        if self.removed is not None:
            places = {node: ~places.get(node, NOWHERE) for node in range(1, shape.logits)}
        if as_listed:
            units = {unit: where - background.units.get(unit, NOWHERE) for unit, where in units.items()}
        return background.beside_nodes(places, grouped(units))

    def _background(self, shape: Shape, left_out: bool = False) -> Background:
        return Background.of(self.background, shape, left_out, space_of(self, shape))


def _check_size(n: int, n_scored: int) -> None:
    if not 0 <= n <= n_scored:
        raise InputError(f"cannot keep {n} of {n_scored} scored names. Choose a size in that range.")


def edge_list_size(edges: Collection[str]) -> tuple[int, int]:
    """Count the heads and MLPs that the edges touch, and the edges themselves."""
    ends = {end for edge in edges for end in ends_of(edge)}
    return len(ends - {"input", "logits"}), len({edge.partition("@")[0] for edge in edges})


def _checked(scores: Mapping[str, float]) -> dict[str, float]:
    checked: dict[str, float] = {}
    for text, score in scores.items():
        try:
            value = float(score)
        except (TypeError, ValueError):
            value = math.nan
        if math.isnan(value):  # an infinite score, as ACDC gives a kept edge, ranks first
            raise InputError(f"the score of {shown(text)} is {shown(score)}. Give a number.")
        for name in edge_names(text) if is_edge(text) else [placed_name(text)]:
            if name in checked:
                raise InputError(f"`{name}` is scored twice. Keep one score.")
            checked[name] = value
    if len(set(map(is_edge, checked))) > 1:
        raise InputError("the scores mix nodes and edges. Score one kind.")
    return {name: value for name, value in checked.items() if name not in ("input", "logits")}


def claim_in(graph: Graph, circuit: Circuit, active: ActiveFeatures | None = None) -> AnyClaim:
    """Return the claim of a circuit that this graph has been fitted to."""
    return claim_of(circuit, graph.background, space_of(graph, circuit.shape), active)


def space_of(graph: Graph, shape: Shape) -> UnitSpace:
    return UnitSpace.of(shape, graph.d_mlp, graph.dictionaries, graph.directions)


G = TypeVar("G", bound=Graph)


def spelled_for(graph: G, shape: Shape) -> G:
    """Return the graph with its edges named as a model of this shape names them."""
    return replace(graph, shape=shape) if shape.irregular and graph.shape is None else graph
