"""From a trace to a program. Readers that have the same sources share a sum, a norm and a matmul."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from circuitkit.backends.fast.program import (
    Attend,
    AttentionStep,
    Heads,
    Mlps,
    MlpStep,
    Normed,
    Program,
    Projection,
    Read,
    Step,
    Sums,
    SumStep,
    Write,
)
from circuitkit.backends.fast.slots import STREAM_SLOT, Slots, Term
from circuitkit.backends.fast.trace import Sources, Trace, side_by_side, trace_all
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import END, EVERYWHERE, Where
from circuitkit.circuits.shape import HEAD_PARTS, QUERY, Kind, Node, members, set_of
from circuitkit.engine.layout import indices

if TYPE_CHECKING:
    from circuitkit.backends.fast.weights import Weights

MOST_TOGETHER = 32  # circuits in one program
K = TypeVar("K")
V = TypeVar("V")


class HeadReader(NamedTuple):
    node: int
    part: int  # QUERY, KEY or VALUE


# The readers of one sum, by the matrix of w_qkv that they use. Heads may share their k and v.
Users = dict[int, list[HeadReader]]


def compile_all(
    weights: "Weights", circuits: Sequence[Circuit], output: Where = END, together: int = 0
) -> list[Program]:
    """Circuits that have up to `together` nodes between them share a program, and so each of its calls."""
    groups: list[list[Trace]] = []
    room = 0
    for trace in trace_all(weights, circuits, output):
        size = 1 + (trace.compute | trace.load).bit_count()
        # A norm after attention is over one circuit's heads, so there each has a program to itself.
        if size > room or len(groups[-1]) == MOST_TOGETHER or weights.coupled:
            groups.append([])
            room = together
        groups[-1].append(trace)
        room -= size
    return [Compiler(weights, side_by_side(traces, len(weights.shape.nodes))).compile() for traces in groups]


class Compiler:
    def __init__(
        self,
        weights: "Weights",
        trace: Trace,
        parent: Slots | None = None,
        keep: Collection[int] | None = None,
    ) -> None:
        """The trace is of trials if it has a `parent`. With `keep` it is of a parent: each node then has a
        slot to itself, and so has the sum over each of these sets of sources.
        """
        self.weights, self.trace, self.device = weights, trace, weights.device
        self.n_nodes = len(weights.shape.nodes)
        self.outputs = [node for node in trace.reads if self._node(node).kind is Kind.LOGITS]
        inputs = [] if parent else [node - weights.shape.logits for node in self.outputs]
        self.slots = Slots(inputs, trace.n_copies, parent)
        self.apart, self.to_keep = keep is not None, set(keep or ())
        self.steps: list[Step] = []
        self.source_sets: dict[int, set[int]] = defaultdict(set)  # by circuit: all that its readers have
        distinct = {
            (node // self.n_nodes, sources) for node, reads in trace.reads.items() for sources in reads
        }
        for circuit, sources in distinct:
            self.source_sets[circuit].update(sources)

    def compile(self) -> Program:
        live = members(self.trace.compute | self.trace.load)
        stages = grouped(((self._node(node).layer, self._node(node).kind is Kind.MLP), node) for node in live)
        for (layer, is_mlp), nodes in sorted(stages.items()):
            self.steps.append(self._mlp(layer, nodes) if is_mlp else self._attention(layer, nodes))
        output = self._inputs_of(self.outputs)
        return Program(self.trace, self.steps, output, self.slots.end)

    def _node(self, node: int) -> Node:
        """Look a node up, in whichever of the circuits it is."""
        return self.weights.shape.nodes[node % self.n_nodes]

    def _by_position(self, nodes: Iterable[int]) -> list[list[int]]:
        return list(grouped((self.trace.where[node], node) for node in nodes).values())

    def _computed(self, nodes: list[int]) -> list[int]:
        return [node for node in nodes if self.trace.compute >> node & 1]

    def _mlp(self, layer: int, nodes: list[int]) -> MlpStep:
        computed = [Mlps(some, self._inputs_of(some)) for some in self._by_position(self._computed(nodes))]
        return MlpStep(layer, computed, {node: self.slots.allocate([[node]]) for node in nodes})

    def _inputs_of(self, nodes: list[int]) -> Sums:
        """Return the inputs of MLPs, or of the logits."""
        return self._inputs(self.trace.where[nodes[0]], [self.trace.reads[node][0] for node in nodes])

    def _inputs(self, where: Where, readers: list[Sources]) -> Sums:
        for mask in sorted(self.to_keep.intersection(sources[0] for sources in readers)):
            sums = self._sums(EVERYWHERE, [self.slots.terms(mask)])
            self.steps.append(SumStep(sums, self.slots.allocate_sum(mask)))
            self.to_keep.remove(mask)
        sums_terms = [
            [(STREAM_SLOT, 1), *self.slots.terms(mask, copy)]
            for sources in readers
            for copy, mask in enumerate(sources)
        ]
        return self._sums(where, sums_terms)

    def _sums(self, where: Where, sums: list[list[Term]]) -> Sums:
        slots = [slot for terms in sums for slot, _ in terms]
        signs = [sign for terms in sums for _, sign in terms]
        starts = [0, *accumulate(map(len, sums))][:-1]
        signed = indices(signs, self.device).to(self.weights.dtype) if -1 in signs else None
        return Sums(where, indices(slots, self.device), signed, indices(starts, self.device))

    def _attention(self, layer: int, heads: list[int]) -> AttentionStep:
        computed = self._computed(heads)
        unchanged, users = self._users(layer, computed)
        table = [[reader] for reader in unchanged]  # each entry's readers
        reads = [self._read(layer, where, by_sources, table) for where, by_sources in users.items()]
        entries = {reader: entry for entry, readers in enumerate(table) for reader in readers}
        n_heads, copies = self.weights.shape.n_heads, range(self.trace.n_copies)
        seeds = [readers[0].part * n_heads + self._node(readers[0].node).head for readers in table]
        return AttentionStep(
            layer,
            indices([seed for seed in seeds for _ in copies], self.device),
            reads,
            [self._attend(nodes, entries) for nodes in self._by_position(computed)],
            [node for node in heads if node not in computed],
            [self._normed(nodes) for nodes in self._by_position(heads)] if self.weights.coupled else [],
            self._writes(heads),
        )

    def _users(
        self, layer: int, heads: list[int]
    ) -> tuple[list[HeadReader], dict[Where, dict[Sources, Users]]]:
        """Return the readers that are as in the base run; and the others, by the sum that they read."""
        attention, unchanged = self.weights.layers[layer].attention, []
        users: dict[Where, dict[Sources, Users]] = defaultdict(dict)
        for node in heads:
            for part, sources in enumerate(self.trace.reads[node]):
                if not sources:
                    unchanged.append(HeadReader(node, part))
                    continue
                where = self.trace.where[node] if part == QUERY else EVERYWHERE
                matrix = attention.projection(part, self._node(node).head)
                users[where].setdefault(sources, {}).setdefault(matrix, []).append(HeadReader(node, part))
        return unchanged, users

    def _read(
        self, layer: int, where: Where, users: dict[Sources, Users], table: list[list[HeadReader]]
    ) -> Read:
        """It adds its entries to the `table`."""
        every_matrix = list(range(len(self.weights.layers[layer].attention.w_qkv)))
        ordered: list[Sources] = []
        projections = []
        for run in grouped((len(by_matrix), sources) for sources, by_matrix in users.items()).values():
            first_sum, first_entry = len(ordered), len(table)
            matrices = [sorted(users[sources]) for sources in run]
            for sources, own in zip(run, matrices, strict=True):
                ordered.append(sources)
                table += [users[sources][matrix] for matrix in own]
            projections.append(
                Projection(
                    sums=slice(first_sum, len(ordered)),
                    matrices=indices(matrices, self.device),
                    is_whole=matrices == [every_matrix],
                    entries=slice(first_entry, len(table)),
                )
            )
        return Read(self._inputs(where, ordered), projections)

    def _heads(self, nodes: list[int]) -> Heads:
        numbers = indices([self._node(node).head for node in nodes], self.device)
        return Heads(nodes, self.trace.where[nodes[0]], numbers)

    def _attend(self, nodes: list[int], entries: dict[HeadReader, int]) -> Attend:
        n_copies = self.trace.n_copies
        firsts = ([entries[HeadReader(node, part)] * n_copies for node in nodes] for part in HEAD_PARTS)
        every = [[first + copy for first in row for copy in range(n_copies)] for row in firsts]
        return Attend(self._heads(nodes), indices(every, self.device))

    def _normed(self, nodes: list[int]) -> Normed:
        kept = [[copy >> node & 1 for copy in self.trace.kept] for node in nodes]
        return Normed(self._heads(nodes), indices(kept, self.device))

    def _writes(self, heads: list[int]) -> list[Write]:
        """Bundles that are as large, and at the same positions, go through one matmul."""
        trace = self.trace
        runs = grouped(
            ((trace.where[bundle[0]], bool(trace.placed >> bundle[0] & 1), len(bundle)), bundle)
            for bundle in self._bundles(heads)
        )
        return [
            Write(self._heads([node for bundle in run for node in bundle]), self.slots.allocate(run), placed)
            for (_, placed, _), run in runs.items()
        ]

    def _bundles(self, heads: list[int]) -> list[list[int]]:
        """A head that no computed reader has is in none."""
        if self.apart:
            return [[node] for node in heads]
        bundles: list[list[int]] = []
        for circuit, nodes in grouped((node // self.n_nodes, node) for node in heads).items():
            in_layer = set_of(nodes)
            source_sets = list({mask & in_layer for mask in self.source_sets[circuit]})
            alike = defaultdict(list)
            for node in nodes:
                is_read = tuple(mask >> node & 1 for mask in source_sets)
                if any(is_read):
                    alike[self.trace.where[node], self.trace.placed >> node & 1, is_read].append(node)
            bundles += alike.values()
        return bundles


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups
