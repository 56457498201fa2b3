"""Edits of a circuit: nodes and edges that are removed and added by name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from circuitkit.circuits import algebra
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import edge_names, is_edge, place_of, placed_name, places_of
from circuitkit.circuits.positions import NOWHERE
from circuitkit.circuits.shape import Shape
from circuitkit.errors import InputError

G = TypeVar("G", bound=Graph)


def edited(graph: G, shape: Shape, d_model: int, remove: Sequence[str], add: Sequence[str]) -> G:
    """Each name is a node, a unit or an edge, with or without a position. What changes nothing is refused."""
    circuit = graph.fit(shape, d_model)
    nodes, edges = (circuit.placed_names, None) if circuit.edges is None else (None, circuit.edge_names())
    result = replace(graph, nodes=nodes, edges=edges, removed=None, unpruned=None, name=None, shape=shape)
    gone, new = _names(remove), _names(add)
    for name in gone:
        if not _holds(result, name):
            raise InputError(f"`{name}` is not in the circuit, so it cannot be removed. Correct the name.")
    for some in (_edges(gone), _nodes(gone)):
        result = algebra.difference(result, Graph.listing(some)) if some else result
    for name in new:
        listed = result.edges if is_edge(name) else result.nodes
        is_placed = listed is not None and "@" not in name and name not in listed
        if _holds(result, name) and not is_placed:  # what is at some positions can be added at all
            raise InputError(f"`{name}` is in the circuit already. Remove it from `add`.")
    if _edges(new):
        result = replace(result, nodes=None, edges=algebra.edges_of(result, shape) | set(_edges(new)))
    if _nodes(new):
        result = algebra.with_nodes(result, Graph(nodes=_nodes(new), directions=graph.directions))
    after = result.fit(shape, d_model)
    if (after.inputs(), after.placed_names, after.edge_places) == (
        circuit.inputs(),
        circuit.placed_names,
        circuit.edge_places,
    ):
        raise InputError(
            "it changes nothing: what it adds is pruned, for lack of a path from the input to the logits, or "
            "is what it removes. Correct it."
        )
    return result


def _names(texts: Sequence[str]) -> list[str]:
    return [name for text in texts for name in (edge_names(text) if is_edge(text) else [placed_name(text)])]


def _edges(names: list[str]) -> list[str]:
    return [name for name in names if is_edge(name)]


def _nodes(names: list[str]) -> list[str]:
    return [name for name in names if not is_edge(name)]


def _holds(graph: Graph, name: str) -> bool:
    """A name with no position is held if it is kept anywhere."""
    node, where = place_of(name)
    if is_edge(name):
        kept = places_of(algebra.edges_of(graph, graph.shape)).get(node, NOWHERE)
        return where - kept == NOWHERE if "@" in name else kept != NOWHERE
    if graph.edges is not None or "@" not in name:
        return node in algebra.node_names(graph)
    return where - algebra.NodeSet.of(graph).at(node) == NOWHERE
