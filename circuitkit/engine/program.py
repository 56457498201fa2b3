"""Turning a trace into a few batched steps a layer, with their indices already on the device.

A source writes its difference from its replacement into a slot of a pool, and a reader adds up slots.
Heads that have the same readers share a slot. Readers with the same sources share a sum and a norm.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import TypeVar

from torch import Tensor

from circuitkit.circuits.positions import EVERYWHERE, Where
from circuitkit.circuits.shape import members
from circuitkit.engine.layout import indices
from circuitkit.engine.trace import Trace
from circuitkit.engine.weights import Weights

STREAM_SLOT, INPUT_SLOT = 0, 1
K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True)
class Sums:
    """Some readers' inputs: each is the replacement stream plus some slots."""

    where: Where
    slots: Tensor  # [term]
    starts: Tensor  # [sum]: where each one's terms begin


@dataclass(frozen=True)
class Projection:
    """One batched matmul over a run of sums, each of which feeds the same number of q, k or v."""

    sums: slice
    weights: Tensor  # [sum, width]: into w_qkv
    target: slice  # into the layer's table of projections


@dataclass(frozen=True)
class Heads:
    nodes: list[int]
    where: Where
    index: Tensor  # what it indexes depends on the step


@dataclass(frozen=True)
class Write:
    """One batched matmul into a run of slots, each of which takes the same number of heads."""

    heads: Heads  # index: their numbers in the layer
    slots: slice
    placed: bool  # kept only at `where`, so the slots must be 0 elsewhere


@dataclass(frozen=True)
class AttentionStep:
    layer: int
    table: Tensor  # [projection]: the replacement's q, k or v that each entry starts as
    reads: list[tuple[Sums, list[Projection]]]
    attends: list[Heads]  # index [3, head]: into the table
    loads: list[int]
    neighbours: list[Heads]  # all live heads, where a norm follows attention; index: numbers in the layer
    writes: list[Write]


@dataclass(frozen=True)
class MlpStep:
    layer: int
    computed: list[tuple[list[int], Sums]]
    slots: dict[int, int]  # by node, with those whose output an earlier circuit left


@dataclass(frozen=True)
class Program:
    trace: Trace
    steps: list[AttentionStep | MlpStep]
    output: Sums  # one for each circuit
    n_slots: int


class Compiler:
    def __init__(self, weights: Weights, trace: Trace) -> None:
        self.weights, self.trace, self.shape = weights, trace, weights.shape
        self.span = self.shape.logits + 1
        self.outputs = [node for node in trace.reads if node % self.span == self.shape.logits]
        self.slots = {node - self.shape.logits: INPUT_SLOT for node in self.outputs}
        self.n_slots = INPUT_SLOT + 1
        # By circuit, since a node's readers are in its own.
        self.source_sets = grouped((node // self.span, reads) for node, reads in trace.reads.items())

    def compile(self) -> Program:
        shape, trace = self.shape, self.trace
        live = ((node % self.span, node) for node in members(trace.compute | trace.load))
        stages = grouped((((own - 1) // shape.stride, not shape.is_head(own)), node) for own, node in live)
        steps = [
            (self._mlp if is_mlp else self._attention)(layer, nodes)
            for (layer, is_mlp), nodes in sorted(stages.items())
        ]
        return Program(trace, steps, self._inputs_of(self.outputs), self.n_slots)

    def _mlp(self, layer: int, nodes: list[int]) -> MlpStep:
        computed = self._by_position([node for node in nodes if self.trace.compute >> node & 1])
        self._allocate([[node] for node in nodes])
        sums = [(some, self._inputs_of(some)) for some in computed.values()]
        return MlpStep(layer, sums, {node: self.slots[node] for node in nodes})

    def _allocate(self, bundles: list[list[int]]) -> slice:
        first = self.n_slots
        self.slots.update({node: first + i for i, bundle in enumerate(bundles) for node in bundle})
        self.n_slots += len(bundles)
        return slice(first, self.n_slots)

    def _inputs_of(self, nodes: list[int]) -> Sums:
        return self._sums(self.trace.where[nodes[0]], (self.trace.reads[node][0] for node in nodes))

    def _sums(self, where: Where, source_sets: Iterable[int]) -> Sums:
        terms = [sorted({STREAM_SLOT, *(self.slots[s] for s in members(sources))}) for sources in source_sets]
        starts = [0, *accumulate(map(len, terms))][:-1]
        device = self.weights.device
        return Sums(
            where, indices([slot for term in terms for slot in term], device), indices(starts, device)
        )

    def _attention(self, layer: int, heads: list[int]) -> AttentionStep:
        trace, device, first = self.trace, self.weights.device, self.shape.head(layer, 0)
        attention = self.weights.layers[layer].attention
        computed = [node for node in heads if trace.compute >> node & 1]
        # where -> sources -> index into w_qkv -> the (node, kind) pairs that use this projection
        wanted: dict[Where, dict[int, dict[int, list[tuple[int, int]]]]] = defaultdict(dict)
        for node in computed:
            for kind, sources in enumerate(trace.reads[node]):
                users = wanted[EVERYWHERE if kind else trace.where[node]].setdefault(sources, {})
                users.setdefault(attention.projection(kind, node % self.span - first), []).append(
                    (node, kind)
                )

        table: list[list[tuple[int, int]]] = []
        reads = []
        for where, groups in wanted.items():
            table += groups.pop(0, {}).values()  # with no kept edge, it stays the replacement's
            ordered: list[int] = []
            projections = []
            for run in grouped((len(users), sources) for sources, users in groups.items()).values():
                start = len(table)
                table += [users for sources in run for users in groups[sources].values()]
                which = indices([list(groups[sources]) for sources in run], device)
                span = slice(len(ordered), len(ordered) + len(run))
                projections.append(Projection(span, which, slice(start, len(table))))
                ordered += run
            if ordered:
                reads.append((self._sums(where, ordered), projections))
        entry = {user: number for number, users in enumerate(table) for user in users}
        seeds = [kind * self.shape.n_heads + node % self.span - first for (node, kind), *_ in table]
        attends = [
            Heads(nodes, where, indices([[entry[node, kind] for node in nodes] for kind in range(3)], device))
            for where, nodes in self._by_position(computed).items()
        ]
        coupled = self._by_position(heads if self.weights.coupled else [])
        neighbours = [self._heads(nodes, first) for nodes in coupled.values()]
        loads = [node for node in heads if node not in computed]
        writes = self._writes(heads, first)
        return AttentionStep(layer, indices(seeds, device), reads, attends, loads, neighbours, writes)

    def _by_position(self, nodes: list[int]) -> dict[Where, list[int]]:
        return grouped((self.trace.where[node], node) for node in nodes)

    def _heads(self, nodes: list[int], first: int) -> Heads:
        return Heads(
            nodes,
            self.trace.where[nodes[0]],
            indices([n % self.span - first for n in nodes], self.weights.device),
        )

    def _writes(self, heads: list[int], first: int) -> list[Write]:
        in_layer = reduce(int.__or__, (1 << node for node in heads))
        seen = {
            circuit: list(
                {sources & in_layer for reads in self.source_sets[circuit] for sources in reads} - {0}
            )
            for circuit in {node // self.span for node in heads}
        }
        bundles = grouped(
            (
                (self.trace.where[node], bool(self.trace.placed >> node & 1), (node // self.span, readers)),
                node,
            )
            for node in heads
            if any(readers := tuple(sources >> node & 1 for sources in seen[node // self.span]))
        )
        runs = grouped(((where, placed, len(nodes)), nodes) for (where, placed, _), nodes in bundles.items())
        return [
            Write(self._heads([node for nodes in run for node in nodes], first), self._allocate(run), placed)
            for (_, placed, _), run in runs.items()
        ]


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups
