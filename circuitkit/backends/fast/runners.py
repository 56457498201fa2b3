"""The ways to put circuits through the sparse pass: compiled ahead, on warm batches, and as trials."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from circuitkit.backends.fast import trials
from circuitkit.backends.fast.compile import Compiler, compile_all
from circuitkit.backends.fast.over_mlps import MlpsAlone, with_placed_mlps
from circuitkit.backends.fast.program import Program
from circuitkit.backends.fast.sites import SiteRunner
from circuitkit.backends.fast.slots import FIRST_FREE_SLOT
from circuitkit.backends.fast.sparse import Batch
from circuitkit.backends.fast.trace import trace_all
from circuitkit.circuits.circuit import Circuit, full
from circuitkit.circuits.positions import END
from circuitkit.circuits.sites import Site
from circuitkit.engine import memory
from circuitkit.engine.batches import max_tokens
from circuitkit.engine.layout import Layout
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.scoring import ChosenRunner, Runner, Work

if TYPE_CHECKING:
    from circuitkit.backends.fast.weights import Weights

POOL_BATCHES = 8  # the nodes of circuits that share a program have at most so many full batches' rows


def choose_runner(weights: "Weights", work: Work) -> ChosenRunner | None:
    """The sparse pass knows whole edges and nodes. Anything finer is left to the engine's edits."""
    if work.replacer.intervention.steers or any(circuit.is_fine for circuit in work.circuits):
        return None
    if sites := [circuit for circuit in work.circuits if isinstance(circuit, Site)]:
        return ChosenRunner(SiteRunner(weights, sites)) if len(sites) == len(work.circuits) else None
    circuits, parent, whole = work.live, work.parent, full(weights.shape)
    if work.replacer.intervention.is_splice:  # what stays live is the whole model, less a little
        are_trials = len(circuits) > 1 and not (work.warm or any(circuit.places for circuit in circuits))
        parent = whole if are_trials else None
    runner: Runner[Any]
    if work.warm:
        runner = (
            TrialRunner(weights, circuits, parent, whole.n_nodes) if parent else WarmRunner(weights, circuits)
        )
        if work.fits(runner, work.warm.room):
            return ChosenRunner(runner, is_warm=True)
        work.warm.overflowed = True
    elif parent and work.fits(runner := TrialRunner(weights, circuits, parent, parent.n_nodes), work.budget):
        return ChosenRunner(runner)
    if placed := with_placed_mlps(circuits, work.lengths):
        return ChosenRunner(OverMlpsRunner.within(work.budget, weights, placed, work.lengths))
    return ChosenRunner(CompiledRunner.within(work.budget, weights, circuits, work.lengths))


class CompiledRunner:
    """Each circuit is compiled once, for all batches."""

    def __init__(self, weights: "Weights", programs: Sequence[Program], lean: bool = False) -> None:
        self.weights, self.programs, self.lean = weights, programs, lean
        self.n_slots = max(program.n_slots for program in programs)
        n_sums = max(program.most_sums for program in programs)
        self.floats_a_row = memory.pool_floats(weights.sizes, self.n_slots, n_sums)
        self.floats_a_row += max(program.trace.shared_floats for program in programs)
        self.floats_a_row += 0 if lean else memory.run_floats(weights.sizes)

    @classmethod
    def within(
        cls, budget: int, weights: "Weights", circuits: Sequence[Circuit], lengths: Sequence[int]
    ) -> "CompiledRunner":
        """Build a runner for prompts of these lengths.

        It is lean if even the longest alone would be over the budget.
        """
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


class OverMlpsRunner(CompiledRunner):
    """For circuits that `with_placed_mlps` has given."""

    def prepare(self, layout: Layout, replacer: Replacer) -> Batch:
        return super().prepare(layout, MlpsAlone(replacer.name, replacer.means, replacer.process_weights))


class WarmRunner:
    """For batches that are kept between calls: they fit any circuit, and remember the last one's outputs."""

    def __init__(self, weights: "Weights", circuits: Sequence[Circuit]) -> None:
        self.weights, self.circuits = weights, circuits
        self.floats_a_row = memory.warm_floats(weights.sizes)

    def prepare(self, layout: Layout, replacer: Replacer) -> Batch:
        return Batch(self.weights, layout, replacer, FIRST_FREE_SLOT)

    def last_streams(self, batch: Batch, n_circuits: int) -> Iterator[Tensor]:
        for trace in trace_all(self.weights, self.circuits[:n_circuits], END, batch.shared):
            yield batch.last_streams(Compiler(self.weights, trace).compile())


class TrialRunner:
    """Its batches have room for a parent of up to `n_nodes`."""

    def __init__(
        self, weights: "Weights", circuits: Sequence[Circuit], parent: Circuit, n_nodes: int
    ) -> None:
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
