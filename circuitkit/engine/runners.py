"""The three ways to put circuits through the sparse pass: compiled ahead, on warm batches, and as trials."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import END
from circuitkit.engine import memory, trials
from circuitkit.engine.batches import max_tokens
from circuitkit.engine.compile import Compiler, compile_all
from circuitkit.engine.layout import Layout
from circuitkit.engine.program import Program
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.slots import FIRST_FREE_SLOT
from circuitkit.engine.sparse import Batch
from circuitkit.engine.trace import trace_all
from circuitkit.engine.weights import Weights

POOL_BATCHES = 8  # the nodes of circuits that share a program have at most so many full batches' rows
B = TypeVar("B")


class Runner(Protocol[B]):
    floats_a_row: int

    def prepare(self, layout: Layout, replacer: Replacer) -> B:
        """All that does not depend on the circuits."""

    def last_streams(self, batch: B, n_circuits: int) -> Iterator[Tensor]:
        """[circuit, example, d_model] for some at a time, until it has given at least the first so many."""


class CompiledRunner:
    """Each circuit is compiled once, for all batches."""

    def __init__(self, weights: Weights, programs: Sequence[Program], lean: bool = False) -> None:
        self.weights, self.programs, self.lean = weights, programs, lean
        self.n_slots = max(program.n_slots for program in programs)
        n_sums = max(program.most_sums for program in programs)
        self.floats_a_row = memory.pool_floats(weights.sizes, self.n_slots, n_sums)
        self.floats_a_row += max(program.trace.shared_floats for program in programs)
        self.floats_a_row += 0 if lean else memory.run_floats(weights.sizes)

    @classmethod
    def within(
        cls, budget: int, weights: Weights, circuits: Sequence[Circuit], lengths: Sequence[int]
    ) -> "CompiledRunner":
        """For prompts of these lengths. It is lean if even the longest alone would be over the budget."""
        # On few rows, a small circuit's calls cost more than its arithmetic, so circuits go side by side.
        most_rows = min(POOL_BATCHES * max_tokens(weights), budget // (16 * weights.d_model))
        runner = cls(weights, compile_all(weights, circuits, together=most_rows // sum(lengths)))
        if memory.example_bytes(weights.sizes, max(lengths), runner.floats_a_row) <= budget:
            return runner
        alone = [compile_all(weights, [circuit])[0] for circuit in circuits]  # they keep nothing
        return cls(weights, alone, lean=True)

    def prepare(self, layout: Layout, replacer: Replacer) -> Batch:
        return Batch(self.weights, layout, replacer, self.n_slots, self.lean)

    def last_streams(self, batch: Batch, n_circuits: int) -> Iterator[Tensor]:
        return map(batch.last_streams, self.programs)

    def every_stream(self, layout: Layout, replacer: Replacer) -> Tensor:
        """[row, d_model], of its one program, which must have been compiled for every position."""
        batch = self.prepare(layout, replacer)
        live = batch.run(self.programs[0], batch.replaced)[:, 0]
        return torch.cat([live, batch.replaced[-1].out[layout.n_live :]])


class WarmRunner:
    """For batches that are kept between calls: they fit any circuit, and remember the last one's outputs."""

    def __init__(self, weights: Weights, circuits: Sequence[Circuit]) -> None:
        self.weights, self.circuits = weights, circuits
        self.floats_a_row = memory.warm_floats(weights.sizes)

    def prepare(self, layout: Layout, replacer: Replacer) -> Batch:
        return Batch(self.weights, layout, replacer, FIRST_FREE_SLOT)

    def last_streams(self, batch: Batch, n_circuits: int) -> Iterator[Tensor]:
        for trace in trace_all(self.weights, self.circuits[:n_circuits], END, batch.shared):
            yield batch.last_streams(Compiler(self.weights, trace).compile())


class TrialRunner:
    """Its batches have room for a parent of up to `n_nodes`."""

    def __init__(self, weights: Weights, circuits: Sequence[Circuit], parent: Circuit, n_nodes: int) -> None:
        self.weights, self.circuits, self.parent, self.n_nodes = weights, circuits, parent, n_nodes
        self.floats_a_row = memory.parent_floats(weights.sizes, n_nodes)

    @cached_property
    def _compiled_parent(self) -> trials.Parent:
        return trials.Parent(self.weights, self.parent)

    def prepare(self, layout: Layout, replacer: Replacer) -> trials.TrialBatch:
        n_slots = trials.n_slots(self.n_nodes, trials.most_trials(self.weights, layout.n_live))
        return trials.TrialBatch(Batch(self.weights, layout, replacer, n_slots))

    def last_streams(self, batch: trials.TrialBatch, n_circuits: int) -> Iterator[Tensor]:
        if not batch.has_run(self.parent):
            batch.start_from(self._compiled_parent)
        return batch.last_streams(self.circuits[:n_circuits])
