"""A circuit's edges, laid out for the gated pass: stage by stage, and at the positions that matter."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit, Edge
from circuitkit.circuits.needed import positions, read_at, stages
from circuitkit.circuits.positions import END, EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import INPUT, Kind, members, node_of
from circuitkit.engine import memory
from circuitkit.engine.layout import indices
from circuitkit.engine.network import Network


class Terms(NamedTuple):
    """Several sums, with a term for each of some edges."""

    edges: slice | Tensor  # of the wiring's `edges`
    ends: Tensor  # [term]: the number, in the wiring, of the source or the reader at the edge's other end
    starts: Tensor  # [sum]: where each one's terms begin


@dataclass(frozen=True)
class Stage:
    """The input, a layer's heads, its MLP, or the logits."""

    kind: Kind
    layer: int
    nodes: list[int]
    where: Where  # the positions at which its output bears on the logits
    readers: list[int]  # those that have an edge
    read_where: Where  # the positions at which they are computed
    incoming: Terms  # a sum for each reader
    n_before: int  # the stages that it can read


class Wiring:
    """It numbers the circuit's nodes, its readers and its `edges` in the order of the stages."""

    def __init__(
        self, model: Network, circuit: Circuit, output: Where = END, removed: Mapping[int, int] | None = None
    ) -> None:
        """With `removed`, each reader has all of the circuit's nodes, and the gates take these away."""
        shape, inputs, self._device = circuit.shape, circuit.inputs(), model.device
        where = {INPUT: EVERYWHERE} | positions(circuit, output, model.coupled)
        self.nodes, self.stages = [INPUT, *members(circuit.nodes)], list[Stage]()
        self.edges, self.removes = list[Edge](), removed is not None
        numbers = {node: number for number, node in enumerate(self.nodes)}
        for nodes in [[INPUT], *stages(circuit), [shape.logits]]:
            first, needed = shape.nodes[nodes[0]], reduce(Where.covering, (where[node] for node in nodes))
            readers = [reader for node in nodes for reader in shape.readers(node) if inputs[reader]]
            read_where = needed
            if first.kind is Kind.HEAD:
                each = (read_at(circuit, reader, needed) for reader in readers)
                read_where = reduce(Where.covering, each, NOWHERE)
            gated = {
                reader: inputs[reader] if removed is None else removed.get(reader, 0) for reader in readers
            }
            own = [(source, reader) for reader, sources in gated.items() for source in members(sources)]
            incoming = Terms(
                slice(len(self.edges), len(self.edges) + len(own)),
                indices([numbers[source] for source, _ in own], self._device),
                indices(_starts([sources.bit_count() for sources in gated.values()]), self._device),
            )
            self.edges += own
            n_before = sum(stage.nodes[0] < first.n_visible for stage in self.stages)
            self.stages.append(
                Stage(first.kind, first.layer, nodes, needed, readers, read_where, incoming, n_before)
            )
        self.readers = [reader for stage in self.stages for reader in stage.readers]
        self.floats_a_row = memory.wired_floats(
            model.sizes, len(self.nodes), len(self.readers), len(self.edges)
        )

    @cached_property
    def outgoing(self) -> list[Terms]:
        """Return, for each stage but the logits, a sum for each of its nodes over the edges that leave it."""
        edges, numbers = self.edges, {reader: n for n, reader in enumerate(self.readers)}
        by_source = indices([source for source, _ in edges], torch.device("cpu")).argsort(stable=True)
        readers = indices([numbers[reader] for _, reader in edges], torch.device("cpu"))[by_source]
        counts, found, n_edges = Counter(source for source, _ in edges), [], 0
        for stage in self.stages[:-1]:
            sizes = [counts[node] for node in stage.nodes]
            own = slice(n_edges, n_edges := n_edges + sum(sizes))
            found.append(
                Terms(*(indices(x, self._device) for x in (by_source[own], readers[own], _starts(sizes))))
            )
        return found

    def fed(self, gates: Sequence[float]) -> int:
        """Return the set of nodes that open gates join to the input. There is a gate for each edge."""
        fed = 1 << INPUT
        for (source, reader), gate in zip(self.edges, gates, strict=True):
            if gate > 0 and fed >> source & 1:
                fed |= 1 << node_of(reader)
        return fed


def wired(model: Network, circuit: Circuit, output: Where) -> tuple[Wiring, list[Where]]:
    """Wire a circuit by its own edges or, if those are most, by the others. Say where each gate is 1."""
    present, places = circuit.nodes | 1 << INPUT, circuit.edge_places
    lacking = {x: present & circuit.shape.sources(x) & ~own for x, own in circuit.inputs().items() if own}
    for source, reader in places:
        lacking[reader] |= 1 << source
    if 2 * sum(sources.bit_count() for sources in lacking.values()) >= circuit.n_edges:
        wiring = Wiring(model, circuit, output)
        return wiring, [places.get(edge, EVERYWHERE) for edge in wiring.edges]
    wiring = Wiring(model, circuit, output, removed=lacking)
    return wiring, [~places.get(edge, NOWHERE) for edge in wiring.edges]


def _starts(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate(sizes)][:-1]
