"""The union, intersection and difference of two graphs, by name, so that they need no model.

Two node circuits combine as sets of nodes at positions, and two edge circuits as sets of edges. Between the
two kinds, a node circuit stands for every edge among its nodes, `input` and `logits`.
"""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import wraps
from typing import TypeVar

from circuitkit.circuits.background import (
    covered,
    is_glob,
    needs_model,
    remaining_globs,
    shared_globs,
    without_globs,
)
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import (
    edges_among,
    ends_of,
    is_edge,
    is_unit,
    names_at,
    place_of,
    places_of,
    pruned_names,
    unit_kind,
)
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Where, positions_in
from circuitkit.circuits.shape import Shape
from circuitkit.errors import InputError

G = TypeVar("G", bound=Graph)
_ENDS = frozenset({"input", "logits"})


@dataclass(frozen=True)
class NodeSet:
    """This says where a node circuit keeps each head and MLP."""

    places: dict[str, Where]
    others: Where = NOWHERE  # for the nodes that it does not list: all of them, in a list of those `removed`

    @classmethod
    def of(cls, graph: Graph) -> "NodeSet":
        listed = graph.nodes if graph.nodes is not None else graph.removed
        if listed is None:
            raise InputError("this graph has scores but marks no circuit. Select one, as with `top_n`.")
        places = {node: where for node, where in places_of(listed).items() if node not in _ENDS}
        if graph.nodes is not None:
            return cls(places)
        return cls({node: ~where for node, where in places.items()}, EVERYWHERE)

    def at(self, node: str) -> Where:
        return EVERYWHERE if node in _ENDS else self.places.get(node, self.others)

    def combined(self, other: "NodeSet", how: Callable[[Where, Where], Where]) -> "NodeSet":
        nodes = self.places.keys() | other.places.keys()
        return NodeSet({n: how(self.at(n), other.at(n)) for n in nodes}, how(self.others, other.others))

    def kept(self, shape: Shape | None) -> dict[str, Where]:
        nodes = set(self.places)
        if self.others != NOWHERE:
            if shape is None:
                raise InputError(
                    "this takes the model's whole list of nodes, and a graph of those `removed` does not "
                    "have it. Give the graph a `model` in its file, or list the nodes that it keeps."
                )
            nodes.update(shape.node_names[1:-1])
        return {node: self.at(node) for node in nodes if self.at(node) != NOWHERE}

    def refuse_positions(self) -> None:
        for node, where in sorted(self.places.items()):
            if is_unit(node):
                raise InputError(
                    f"`{node}` has no edges, so it cannot go with a circuit of edges. Use nodes."
                )
            if where.positions:
                name = names_at(node, where)[0]
                raise InputError(
                    f"`{name}` has a position, which the nodes of an edge circuit have not. Use whole nodes."
                )


def node_names(graph: Graph) -> set[str]:
    """Return the heads, MLPs and units that a circuit keeps. A glob's are named only with a model."""
    if not graph.shape:
        graph = replace(graph, background=_spelled_among(graph, ()))
    graph = _listing_background(graph, graph.shape)
    if graph.edges is not None:
        return _touched(graph.edges)
    return set(NodeSet.of(graph).kept(graph.shape))


def edges_of(graph: Graph, shape: Shape | None) -> set[str]:
    if graph.edges is not None:
        return set(graph.edges)
    (nodes := NodeSet.of(graph)).refuse_positions()
    return edges_among(nodes.kept(shape), shape)


def _listing_background(graph: G, shape: Shape | None) -> G:
    """Return the same circuit with no background: all of that is among its own nodes or edges."""
    if not graph.background or not graph.marks_circuit:
        return graph
    names, bare = without_globs(graph.background, shape, graph.dictionaries), replace(graph, background=())
    edges = {name for name in names if is_edge(name)}
    nodes = Graph(nodes=names - edges, shape=shape)
    if graph.edges is None:
        return _of_nodes(bare, nodes, operator.or_)
    edges.update(graph.edges)
    return replace(bare, edges=edges | _wiring(set(NodeSet.of(nodes).places), _touched(edges), shape))


def _with_backgrounds(operation: Callable[[G, Graph], G]) -> Callable[[G, Graph], G]:
    """It then works on all that the two keep. What is left of either's background is the result's."""

    @wraps(operation)
    def combined(first: G, second: Graph) -> G:
        if not (first.background or second.background):
            return operation(first, second)
        shape = _common_shape(first, second)
        result = operation(_listing_background(first, shape), _listing_background(second, shape))
        background = without_globs({*first.background, *second.background}, shape, result.dictionaries)
        if result.edges is not None:
            return replace(result, background=covered(background, result.edges))
        kept, places = NodeSet.of(result), NodeSet.of(Graph(nodes=background)).places
        left = [name for node, where in places.items() for name in names_at(node, where & kept.at(node))]
        return replace(result, background=left)

    return combined


def union(first: G, second: Graph) -> G:
    return _with_globs(_union, first, second, operator.or_)


def intersection(first: G, second: Graph) -> G:
    return _with_globs(_intersection, first, second, shared_globs)


def difference(first: G, second: Graph) -> G:
    """Taking away a plain list of heads takes away no MLP."""
    second = replace(second, background=()) if second.mlps_assumed else second
    return _with_globs(_difference, first, second, remaining_globs)


def _spelled_among(graph: Graph, names: Collection[str]) -> set[str]:
    """Return its background, with each glob replaced by its matches among these nodes and the errors."""
    globs = set(filter(is_glob, graph.background))
    return set(graph.background) - globs | covered(
        globs, [*names, *(f"{x}.error" for x in graph.dictionaries)]
    )


def _with_globs(
    operation: Callable[[G, Graph], G],
    first: G,
    second: Graph,
    of_globs: Callable[[set[str], set[str]], set[str]],
) -> G:
    """With no model, a glob is spelled out for the nodes that either graph names, and stays for the rest."""
    ours, theirs = (set(filter(is_glob, graph.background)) for graph in (first, second))
    if _common_shape(first, second) or not (ours or theirs):
        return operation(first, second)
    if any(map(is_edge, ours | theirs)) or first.removed is not None or second.removed is not None:
        raise needs_model(min(ours | theirs))
    named = {name.partition(".n")[0] for graph in (first, second) for name in node_names(graph)}
    result = operation(
        replace(first, background=_spelled_among(first, named)),
        replace(second, background=_spelled_among(second, named)),
    )
    globs = of_globs(ours, theirs)
    matched = covered(globs, named)
    if result.edges is None:
        is_whole = all(NodeSet.of(result).at(name) == EVERYWHERE for name in matched)
    else:
        # Nodes that join an edge circuit are wired to all of its nodes, as a background is, bar dead ends.
        listed, joining = (first.edges, theirs) if second.edges is None else (second.edges, ours)
        is_mixed = (first.edges is None) != (second.edges is None)
        is_wired_alike = (
            is_mixed and globs == joining and len(pruned_names(listed or ())) == len(listed or ())
        )
        is_whole = not globs or (operation is _union and is_wired_alike)
    if not is_whole:  # a glob cannot leave out one of its nodes
        raise needs_model(min(globs))
    return replace(
        result,
        nodes=result.nodes and set(result.nodes) - (matched - {*(first.nodes or ()), *(second.nodes or ())}),
        background=set(result.background) - covered(globs, result.background) | globs,
        mlps_assumed=first.mlps_assumed or second.mlps_assumed,
    )


@_with_backgrounds
def _union(first: G, second: Graph) -> G:
    """Nodes that join an edge circuit also come with every edge between them and its nodes."""
    if first.edges is None and second.edges is None:
        return _of_nodes(first, second, operator.or_)
    if first.edges is not None and second.edges is not None:
        return _marking(first, second, edges={*first.edges, *second.edges})
    of_edges, of_nodes = (first, second) if second.edges is None else (second, first)
    nodes, shape = NodeSet.of(of_nodes), _common_shape(first, second)
    if (
        shape is None
        and nodes.others == EVERYWHERE
        and all(nodes.at(n) == EVERYWHERE for n in node_names(of_edges))
    ):
        return _marking(first, second, removed=of_nodes.removed)  # it has them all, and cannot list its own
    return _marking(first, second, edges={"input->logits", *_joined(of_edges, nodes, shape)})


@_with_backgrounds
def with_nodes(graph: G, added: Graph) -> G:
    """Add nodes as `union` does, except that an edge circuit gains only edges that touch the added nodes."""
    if graph.edges is None:
        return union(graph, added)
    return _marking(graph, added, edges=_joined(graph, NodeSet.of(added), _common_shape(graph, added)))


def _joined(of_edges: Graph, nodes: NodeSet, shape: Shape | None) -> set[str]:
    nodes.refuse_positions()
    edges = set(of_edges.edges or ())
    return edges | _wiring(set(nodes.kept(shape)), _touched(pruned_names(edges)), shape)


def _wiring(new: set[str], others: set[str], shape: Shape | None) -> set[str]:
    """Return every edge among these nodes, `input` and `logits` that touches a `new` one."""
    among = edges_among(new | others, shape)
    return {edge for edge in among if not new.isdisjoint(ends_of(edge))}


@_with_backgrounds
def _intersection(first: G, second: Graph) -> G:
    if first.edges is None and second.edges is None:
        return _of_nodes(first, second, operator.and_)
    if first.edges is not None and second.edges is not None:
        return _marking(first, second, edges=_combined(first.edges, second.edges, operator.and_))
    of_edges, of_nodes = (first, second) if second.edges is None else (second, first)
    (nodes := NodeSet.of(of_nodes)).refuse_positions()
    within = [
        edge for edge in of_edges.edges or () if all(nodes.at(end) == EVERYWHERE for end in ends_of(edge))
    ]
    return _marking(first, second, edges=within)


@_with_backgrounds
def _difference(first: G, second: Graph) -> G:
    """Nodes that leave an edge circuit take all of their edges with them."""
    if second.edges is not None:
        edges = edges_of(first, _common_shape(first, second))
        return _marking(first, second, edges=_combined(edges, second.edges, operator.sub))
    if first.edges is None:
        return _of_nodes(first, second, operator.sub)
    (nodes := NodeSet.of(second)).refuse_positions()
    gone = {node for node in _touched(first.edges) if nodes.at(node) == EVERYWHERE}
    return _marking(first, second, edges=[edge for edge in first.edges if gone.isdisjoint(ends_of(edge))])


def _of_nodes(first: G, second: Graph, how: Callable[[Where, Where], Where]) -> G:
    ours, theirs, shape = NodeSet.of(first), NodeSet.of(second), _common_shape(first, second)
    if how is not operator.or_:
        _refuse_parts_of_mlps(theirs, ours)
        _refuse_parts_of_mlps(ours, theirs)
    result = ours.combined(theirs, how)
    listed = [name for graph in (first, second) for name in (*(graph.nodes or ()), *(graph.removed or ()))]
    if result.others == EVERYWHERE and shape is None:
        gone = {node: ~where for node, where in result.places.items()}
        return _marking(first, second, removed=_as_typed(gone, listed))
    return _marking(first, second, nodes=_as_typed(result.kept(shape), listed))


def _refuse_parts_of_mlps(of_neurons: NodeSet, other: NodeSet) -> None:
    for name in sorted(name for name in of_neurons.places if ".n" in name and name not in other.places):
        if other.at(mlp := name.partition(".")[0]) != NOWHERE:
            raise InputError(f"one circuit has `{name}`, and the other all of `{mlp}`. List neurons in both.")


def _combined(
    first: Collection[str], second: Collection[str], how: Callable[[Where, Where], Where]
) -> list[str]:
    """Combine the edges, at the positions that they have."""
    ours, theirs = places_of(first), places_of(second)
    places = {edge: how(where, theirs.get(edge, NOWHERE)) for edge, where in ours.items()}
    return _as_typed(places, [*first, *second])


def _as_typed(places: dict[str, Where], listed: Collection[str]) -> list[str]:
    """Spell each position in the letter case that it was listed in."""
    typed = {place for name in listed if "@" in name for place in positions_in(name.partition("@")[2])}
    spellings = {str(place).casefold(): place for place in sorted(typed, reverse=True)}
    names = []
    for name, where in places.items():
        positions = frozenset(spellings.get(str(place), place) for place in where.positions)
        names += names_at(name, Where(positions, where.inverted))
    return names


def _touched(edges: Collection[str]) -> set[str]:
    return {end for edge in edges for end in ends_of(edge)} - _ENDS


def _common_shape(first: Graph, second: Graph) -> Shape | None:
    if first.shape and second.shape and first.shape != second.shape:
        raise InputError(f"these circuits are for different models: {first.shape}, and {second.shape}.")
    return first.shape or second.shape


def _marking(
    first: G,
    second: Graph,
    nodes: Collection[str] | None = None,
    edges: Collection[str] | None = None,
    removed: Collection[str] | None = None,
) -> G:
    """Return `first`, with its scores, marking this circuit. It has seen all that either has."""
    if shape := _common_shape(first, second):
        whole = (place_of(name)[0] for name in nodes or () if not is_unit(name))
        for node in _touched(edges) if edges is not None else whole:
            shape.node(node)
    for site in first.dictionaries.keys() & second.dictionaries.keys():
        if first.dictionaries[site].as_data() != second.dictionaries[site].as_data():
            raise InputError(f"these circuits have different dictionaries at `{site}`. Use the same one.")
    if first.directions and second.directions and first.directions != second.directions:
        raise InputError("these circuits have different `directions`. Put all the rows into one array.")
    has_directions = "direction" in map(unit_kind, nodes or ())
    return replace(
        first,
        nodes=nodes,
        edges=edges,
        removed=removed,
        unpruned=None,
        name=None,
        shape=shape,
        d_model=first.d_model or second.d_model,
        found_on=first.found_on | second.found_on,
        dictionaries={**second.dictionaries, **first.dictionaries},
        directions=(first.directions or second.directions) if has_directions else None,
        labels={**second.labels, **first.labels},
        traced=first.traced or second.traced,
    )
