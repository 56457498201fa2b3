"""Each circuit's value on each example."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.sites import Site
from circuitkit.engine import memory
from circuitkit.engine.answers import added, parts_of
from circuitkit.engine.batches import stream_batches
from circuitkit.engine.gated.circuits import GatedRunner
from circuitkit.engine.layout import Layout
from circuitkit.engine.matmuls import USUAL_ROWS
from circuitkit.engine.metric import Metric, Read, reader
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import Splitter
from circuitkit.engine.warm import BatchCache
from circuitkit.prompts.example import Example

B = TypeVar("B")


class Runner(Protocol[B]):
    """A way to put circuits through a model."""

    floats_a_row: int

    def prepare(self, layout: Layout, replacer: Replacer) -> B:
        """Compute all that does not depend on the circuits."""

    def last_streams(self, batch: B, n_circuits: int) -> Iterator[Tensor]:
        """Yield [circuit, example, d_model] for some at a time, until at least the first so many are done."""


@dataclass(frozen=True)
class Work:
    """Circuits to score on some examples."""

    examples: Sequence[Example]
    circuits: Sequence[Circuit]
    replacer: Replacer
    splitter: Splitter  # it has all of their units, and the memory budget
    parent: Circuit | None = None  # of which each circuit lacks only a little
    warm: BatchCache | None = None  # where to keep the batches for the next call

    @cached_property
    def parts(self) -> tuple[list[Example], Tensor]:
        """Return the runs that the examples' values come from, and whose run each is."""
        return parts_of(self.examples, self.replacer.draws)

    @property
    def budget(self) -> int:
        return self.splitter.budget

    @property
    def lengths(self) -> list[int]:
        return [len(part.clean) for part in self.parts[0]]

    @cached_property
    def live(self) -> list[Circuit]:
        """Return what is computed of each circuit. A site of the stream has no nodes, and stays as it is."""
        return [x if isinstance(x, Site) and x.node is None else self.replacer.live(x) for x in self.circuits]

    def fits(self, runner: Runner[Any], room: int) -> bool:
        return memory.example_bytes(self.splitter.model.sizes, max(self.lengths), runner.floats_a_row) <= room


class ChosenRunner(NamedTuple):
    runner: Runner[Any]
    is_warm: bool = False  # whether its batches are kept, in which case their room is the budget


def _by_edits(work: Work) -> ChosenRunner:
    """A batch with units holds their replacements, which the next call's circuits could not use."""
    runner, has_units = GatedRunner(work.splitter, work.live), any(x.is_fine for x in work.circuits)
    return ChosenRunner(runner, bool(work.warm and not has_units and work.fits(runner, work.warm.room)))


class Progress(NamedTuple):
    """This says how far the scoring has come on the batch at hand."""

    is_first_batch: bool
    share: float  # of the examples, that are in it
    n_done: int  # circuits; 0 when the batch has only been prepared
    n_new: int  # of those, since the last `Progress`


class Scoring:
    """Work that is done as it is iterated: a batch of examples at a time, and on each, every circuit."""

    def __init__(self, model: Network, metric: Metric, work: Work) -> None:
        self._model, self._metric, self._replacer = model, metric, work.replacer
        self._parts, self._owners = work.parts
        self._n_draws = torch.tensor([len(work.replacer.draws(example)) for example in work.examples])
        self._runner, is_warm = model.faster_runner(work) or _by_edits(work)
        self._warm = work.warm if is_warm else None
        self._budget = self._warm.room if self._warm else work.budget
        self._n_circuits = len(work.circuits)
        self._scored: list[tuple[list[int], Tensor]] = []  # each batch's parts, and [circuit, part]

    def ask_only_for(self, n_circuits: int) -> None:
        """Stop at the first so many circuits. They must be those that a `Progress` has just given as done."""
        self._n_circuits = n_circuits

    @torch.inference_mode()
    def __iter__(self) -> Iterator[Progress]:
        floats = self._runner.floats_a_row
        yield from stream_batches(self._model, self._parts, self._score_batch, floats, self._budget)

    def _score_batch(self, numbers: list[int]) -> Iterator[Progress]:
        parts = [self._parts[number] for number in numbers]
        read, batch = self._prepared(parts)
        progress = Progress(not self._scored, len(parts) / len(self._parts), 0, 0)
        yield progress
        # The metric reads several circuits at once, since few rows would not pay for reading the unembedding.
        rows_to_read = min(USUAL_ROWS, self._budget // (64 * self._model.sizes.vocab))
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
            layout = self._replacer.lay_out(parts, self._model)
            return reader(self._model, self._metric, parts), self._runner.prepare(layout, self._replacer)

        if not self._warm:
            return prepare()
        size = memory.example_bytes(self._model.sizes, len(parts[-1].clean), self._runner.floats_a_row)
        return self._warm.get(parts, len(parts) * size, prepare)

    def values(self) -> Tensor:
        """Return [circuit, example], in float64 on the CPU. It does all of the work, if none has been
        done.
        """
        if not self._scored:
            for _ in self:
                pass
        order = torch.tensor([number for numbers, _ in self._scored for number in numbers])
        if len(order) < len(self._parts):
            raise RuntimeError("The scoring was left unfinished.")
        values = torch.cat([part[: self._n_circuits] for _, part in self._scored], dim=1)
        return (
            added(values.to(self._model.dtype).double()[:, order.argsort()], self._owners, 1) / self._n_draws
        )
