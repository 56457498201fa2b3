"""Each circuit's value on each example."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit, full
from circuitkit.circuits.sites import Site
from circuitkit.engine import memory, ops
from circuitkit.engine.answers import added, parts_of
from circuitkit.engine.batches import default_budget, stream_batches
from circuitkit.engine.gated.circuits import GatedRunner
from circuitkit.engine.metric import Metric, Read
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.runners import CompiledRunner, Runner, TrialRunner, WarmRunner
from circuitkit.engine.sites import SiteRunner
from circuitkit.engine.units.splitter import Splitter, units_in
from circuitkit.engine.warm import Warm
from circuitkit.engine.weights import Weights
from circuitkit.prompts.example import Example


class Progress(NamedTuple):
    """On the batch at hand."""

    is_first_batch: bool
    share: float  # of the examples, that are in it
    n_done: int  # circuits; 0 when the batch has only been prepared
    n_new: int  # of those, since the last `Progress`


class Scoring:
    """Work that is done as it is iterated: a batch of examples at a time, and on each, every circuit.

    Given a `parent` of which each circuit lacks only a little, they run as its trials. `warm` keeps the
    batches for the next call, and its room is then the budget. Units take a `splitter` that has them all.
    """

    def __init__(
        self,
        weights: Weights,
        examples: Sequence[Example],
        circuits: Sequence[Circuit],
        replacer: Replacer,
        metric: Metric,
        budget: int | None = None,
        parent: Circuit | None = None,
        warm: Warm | None = None,
        splitter: Splitter | None = None,
    ) -> None:
        self._weights, self._replacer, self._metric = weights, replacer, metric
        self._parts, self._owners = parts_of(examples, replacer.draws)
        self._n_draws = torch.tensor([len(replacer.draws(example)) for example in examples])
        self._n_circuits = len(circuits)
        self._scored: list[tuple[list[int], Tensor]] = []  # each batch's parts, and [circuit, part]
        self._budget, self._warm = budget or default_budget(weights), warm
        self._runner = self._choose_runner(circuits, parent, splitter)

    def _choose_runner(
        self, circuits: Sequence[Circuit], parent: Circuit | None, splitter: Splitter | None
    ) -> Runner[Any]:
        weights, lengths = self._weights, [len(part.clean) for part in self._parts]
        if any(circuit.is_fine for circuit in circuits):
            splitter, self._warm = splitter or Splitter(weights, units_in(circuits)), None
            return GatedRunner(splitter, [self._replacer.live(circuit) for circuit in circuits])
        if self._replacer.intervention.is_splice:
            if sites := [circuit for circuit in circuits if isinstance(circuit, Site)]:
                if len(sites) < len(circuits):
                    raise ValueError("Sites are scored apart from circuits.")
                self._warm = None
                return SiteRunner(weights, sites)
            circuits = [self._replacer.live(circuit) for circuit in circuits]
            are_trials = len(circuits) > 1 and not (self._warm or any(circuit.places for circuit in circuits))
            parent = full(weights.shape) if are_trials else None
        runner: Runner[Any]
        if self._warm:
            if parent:
                runner = TrialRunner(weights, circuits, parent, full(weights.shape).n_nodes)
            else:
                runner = WarmRunner(weights, circuits)
            if self._bytes(runner, max(lengths)) <= self._warm.room:
                self._budget = self._warm.room
                return runner
            self._warm.overflowed, self._warm = True, None
        elif parent:
            runner = TrialRunner(weights, circuits, parent, parent.n_nodes)
            if self._bytes(runner, max(lengths)) <= self._budget:
                return runner
        return CompiledRunner.within(self._budget, weights, circuits, lengths)

    def _bytes(self, runner: Runner[Any], length: int) -> int:
        return memory.example_bytes(self._weights.sizes, length, runner.floats_a_row)

    def ask_only_for(self, n_circuits: int) -> None:
        """The first so many. They must be those that a `Progress` has just given as done."""
        self._n_circuits = n_circuits

    @torch.inference_mode()
    def __iter__(self) -> Iterator[Progress]:
        floats = self._runner.floats_a_row
        yield from stream_batches(self._weights, self._parts, self._score_batch, floats, self._budget)

    def _score_batch(self, numbers: list[int]) -> Iterator[Progress]:
        parts = [self._parts[number] for number in numbers]
        read, batch = self._prepared(parts)
        progress = Progress(not self._scored, len(parts) / len(self._parts), 0, 0)
        yield progress
        # The metric reads several circuits at once, since few rows would not pay for reading the unembedding.
        rows_to_read = min(ops.USUAL_ROWS, self._budget // (64 * self._weights.sizes.vocab))
        at_once = max(1, rows_to_read // len(parts))
        values, unread = [], list[Tensor]()
        for streams in self._runner.last_streams(batch, self._n_circuits):
            unread += streams.unbind()
            while len(unread) >= at_once:
                values.append(read(torch.stack(unread[:at_once])))
                del unread[:at_once]
            progress = progress._replace(n_done=progress.n_done + len(streams), n_new=len(streams))
            yield progress
            if progress.n_done >= self._n_circuits:
                break
        if unread:
            values.append(read(torch.stack(unread)))
        self._scored.append((numbers, torch.cat(values).cpu()))

    def _prepared(self, parts: list[Example]) -> tuple[Read, object]:
        def prepare() -> tuple[Read, object]:
            layout = self._replacer.lay_out(parts, self._weights.device)
            return self._metric(self._weights, parts), self._runner.prepare(layout, self._replacer)

        if not self._warm:
            return prepare()
        return self._warm.get(parts, len(parts) * self._bytes(self._runner, len(parts[-1].clean)), prepare)

    def values(self) -> Tensor:
        """[circuit, example], in float64 on the CPU. It does all of the work, if none has been done."""
        if not self._scored:
            for _ in self:
                pass
        order = torch.tensor([number for numbers, _ in self._scored for number in numbers])
        if len(order) < len(self._parts):
            raise RuntimeError("The scoring was left unfinished.")
        values = torch.cat([part[: self._n_circuits] for _, part in self._scored], dim=1)
        return (
            added(values.to(self._weights.dtype).double()[:, order.argsort()], self._owners, 1)
            / self._n_draws
        )


def score_circuits(
    weights: Weights,
    examples: Sequence[Example],
    circuits: Sequence[Circuit],
    replacer: Replacer,
    metric: Metric,
    budget: int | None = None,
    parent: Circuit | None = None,
    warm: Warm | None = None,
) -> Tensor:
    """[circuit, example], in the weights' precision."""
    return (
        Scoring(weights, examples, circuits, replacer, metric, budget, parent, warm)
        .values()
        .to(weights.dtype)
    )
