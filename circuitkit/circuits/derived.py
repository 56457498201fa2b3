"""Circuits made from another, to give its score a context: random controls and knockouts."""

import random
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from circuitkit.circuits.circuit import Circuit, of_edges, of_nodes, pruned
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import Shape, members, node_of, set_of


def _kept(circuit: Circuit) -> dict[int, Where]:
    return {node: circuit.places.get(node, EVERYWHERE) for node in members(circuit.nodes)}


def without(circuit: Circuit, *nodes: int) -> Circuit:
    if circuit.edges is None:
        return of_nodes(
            circuit.shape, {n: where for n, where in _kept(circuit).items() if n not in nodes}, circuit.units
        )
    gone = set_of(nodes)
    return circuit.with_inputs(
        {r: mask & ~gone for r, mask in circuit.edges.items() if node_of(r) not in nodes}
    )


def with_nodes(circuit: Circuit, added: Mapping[int, Where]) -> Circuit:
    """In an edge circuit, a node comes with every edge between it and the circuit's nodes."""
    shape, kept = circuit.shape, _kept(circuit)
    both = of_nodes(
        shape, kept | {n: where.covering(kept.get(n, NOWHERE)) for n, where in added.items()}, circuit.units
    )
    if circuit.edges is None:
        return replace(both, nodes=both.nodes | circuit.nodes)  # a splice may list `input`
    new = sum(1 << node for node in added)
    among = both.inputs().items()
    return circuit.with_inputs(
        {r: mask if node_of(r) in added else circuit.sources(r) | mask & new for r, mask in among}
    )


def without_edge(circuit: Circuit, source: int, reader: int) -> Circuit:
    inputs = circuit.inputs() | {reader: circuit.sources(reader) & ~(1 << source)}
    return pruned(circuit.shape, inputs).at(circuit.edge_places)


def random_edges(shape: Shape, size: int, rng: random.Random) -> Circuit:
    """Draw exactly `size` edges, none of which pruning removes."""
    if size > shape.n_edges // 2:
        for _ in range(100):  # so dense a uniform draw rarely has a dead end
            circuit = of_edges(shape, rng.sample(list(shape.all_edges()), size))
            if circuit.n_edges == size:
                return circuit
    while (edges := _grow(shape, size, rng)) is None:
        pass
    return of_edges(shape, edges)


def _grow(shape: Shape, size: int, rng: random.Random) -> set[tuple[int, int]] | None:
    """Add uniformly drawn edges, each with a random path that ties it to the circuit. None if stuck."""
    readers = shape.all_readers
    weights = list(accumulate(shape.n_sources(reader) for reader in readers))
    edges: set[tuple[int, int]] = set()
    alive = {0, shape.logits}
    misses = 0
    while len(edges) < size:
        if misses > 2000:
            return None
        if misses < 50:
            reader = rng.choices(readers, cum_weights=weights)[0]
            source = rng.randrange(shape.n_sources(reader))
        else:  # the room left is too small for a new path
            reader = rng.choice(shape.readers(rng.choice(sorted(alive)[1:])))
            source = rng.choice([node for node in sorted(alive) if node < shape.n_sources(reader)])
        path = _path_through(shape, source, reader, alive, rng) - edges
        if not path or len(edges) + len(path) > size:
            misses += 1
            continue
        edges |= path
        alive |= {source for source, _ in path}
        misses = 0
    return edges


def _path_through(
    shape: Shape, source: int, reader: int, alive: set[int], rng: random.Random
) -> set[tuple[int, int]]:
    path = {(source, reader)}
    while source not in alive:
        node, source = source, rng.randrange(shape.nodes[source].n_visible)
        path.add((source, rng.choice(shape.readers(node))))
    while (node := node_of(reader)) not in alive:
        reader = rng.choice([r for r in shape.all_readers if shape.n_sources(r) > node])
        path.add((node, reader))
    return path
