"""Edits of a circuit, and the union, intersection and difference of two."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from circuitkit.circuits import derived
from circuitkit.circuits.circuit import Circuit, of_edges
from circuitkit.circuits.graph import Graph, smallest_shape
from circuitkit.circuits.names import edge_names, is_edge, placed_name
from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.circuits.shape import Shape, members
from circuitkit.errors import InputError

G = TypeVar("G", bound=Graph)


def node_names(graph: Graph) -> set[str]:
    """The heads and MLPs that a circuit keeps anywhere."""
    if graph.edges is not None:
        ends = {end.partition("<")[0] for edge in graph.edges for end in edge.split("->")}
    else:
        ends = {name.partition("@")[0] for name in _nodes(graph)}
    return ends - {"input", "logits"}


def edited(graph: G, shape: Shape, d_model: int, remove: Sequence[str], add: Sequence[str]) -> G:
    """Each name is a node, a node at a position, or an edge. What changes nothing is refused."""
    circuit = graph.fit(shape, d_model)
    listed = {name.casefold() for name in (*circuit.placed_names, *node_names(as_graph(graph, circuit)))}
    kept = listed | set(circuit.edge_names() if any(map(is_edge, [*remove, *add])) else ())
    gone, new = (
        {
            name.casefold()
            for text in texts
            for name in (edge_names(text) if is_edge(text) else [placed_name(text)])
        }
        for texts in (remove, add)
    )
    for name in sorted(gone - kept):
        raise InputError(f"`{name}` is not in the circuit, so it cannot be removed. Correct the name.")
    for name in sorted(new & {*map(str.casefold, circuit.placed_names), *filter(is_edge, kept)} - gone):
        raise InputError(f"`{name}` is in the circuit already. Remove it from `add`.")
    if any(map(is_edge, gone | new)):
        _refuse_positions(circuit.placed_names)
        edges = set(circuit.edge_names()) - gone | set(filter(is_edge, new))
        graph = replace(graph, nodes=None, removed=None, edges=edges, unpruned=None, shape=shape)
    else:
        graph = as_graph(graph, circuit)
    left = difference(graph, Graph(nodes=[name for name in gone if not is_edge(name)]))
    return union(left, Graph(nodes=[name for name in new if not is_edge(name)]))


def as_graph(graph: G, circuit: Circuit) -> G:
    """`graph`, with its scores, marking this circuit."""
    names = (circuit.placed_names, None) if circuit.edges is None else (None, circuit.edge_names())
    return replace(
        graph, nodes=names[0], edges=names[1], removed=None, unpruned=None, name=None, shape=circuit.shape
    )


def union(first: G, second: Graph) -> G:
    """Nodes that join an edge circuit come with every edge between them and its nodes."""
    if first.edges is None and second.edges is None:
        both = {*_nodes(first), *_nodes(second)}
        return _marking(
            first, second, nodes=[n for n in both if "@" not in n or n.partition("@")[0] not in both]
        )
    edges = [*(first.edges or ()), *(second.edges or ())]
    nodes = [name for graph in (first, second) if graph.edges is None for name in _nodes(graph)]
    if not nodes:
        return _marking(first, second, edges=edges)
    _refuse_positions(nodes)
    shape = first.shape or second.shape or smallest_shape([*edges, *nodes])
    added = dict.fromkeys(members(Graph(nodes=nodes).fit(shape, 0).nodes), EVERYWHERE)
    joined = derived.with_nodes(of_edges(shape, map(shape.edge, edges)), added)
    return _marking(first, second, edges=[*edges, *joined.edge_names()])


def intersection(first: G, second: Graph) -> G:
    """With an edge circuit on one side, the result is its edges among the other's nodes."""
    if first.edges is None and second.edges is None:
        sides = [(_nodes(first), _nodes(second)), (_nodes(second), _nodes(first))]
        nodes = [
            name for ours, theirs in sides for name in ours if {name, name.partition("@")[0]} & {*theirs}
        ]
        return _marking(first, second, nodes=nodes)
    if first.edges is not None and second.edges is not None:
        return _marking(first, second, edges={*first.edges} & {*second.edges})
    of_edges_, of_nodes_ = (first, second) if second.edges is None else (second, first)
    _refuse_positions(_nodes(of_nodes_))
    outside = node_names(of_edges_) - node_names(of_nodes_)
    return _marking(first, second, edges=_avoiding(of_edges_.edges or (), outside))


def difference(first: G, second: Graph) -> G:
    if first.edges is not None:
        if second.edges is not None:
            return _marking(first, second, edges={*first.edges} - {*second.edges})
        _refuse_positions(_nodes(second))
        return _marking(first, second, edges=_avoiding(first.edges, node_names(second)))
    if second.edges is not None:
        raise InputError("edges cannot be taken from a node circuit. Use `Graph(nodes=other.node_names)`.")
    ours, theirs = _nodes(first), {name.casefold() for name in _nodes(second)}
    for name in theirs:
        if "@" in name and name.partition("@")[0] in {*ours} - theirs:
            raise InputError(
                f"`{name}` cannot be taken from a node kept everywhere. List the positions to keep."
            )
    return _marking(
        first, second, nodes=[n for n in ours if not {n.casefold(), n.partition("@")[0]} & theirs]
    )


def _nodes(graph: Graph) -> Collection[str]:
    if graph.nodes is not None:
        return graph.nodes
    if graph.removed is None or graph.shape is None:
        raise InputError("this graph does not list its nodes. Select a circuit from it, or give its `shape`.")
    return set(graph.shape.names(nodes=True)) - set(graph.removed)


def _avoiding(edges: Collection[str], nodes: set[str]) -> list[str]:
    return [edge for edge in edges if not {end.partition("<")[0] for end in edge.split("->")} & nodes]


def _refuse_positions(nodes: Collection[str]) -> None:
    for name in sorted(name for name in nodes if "@" in name):
        raise InputError(f"`{name}` has a position, and a circuit of edges has none. Use whole nodes.")


def _marking(
    first: G, second: Graph, nodes: Collection[str] | None = None, edges: Collection[str] | None = None
) -> G:
    if first.shape and second.shape and first.shape != second.shape:
        raise InputError(f"these circuits are for different models: {first.shape}, and {second.shape}.")
    shape = first.shape or second.shape
    return replace(first, nodes=nodes, edges=edges, removed=None, unpruned=None, name=None, shape=shape)
