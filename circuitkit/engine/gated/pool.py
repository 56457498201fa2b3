"""Where the gated pass over edges keeps its sources, and the gradients at its readers.

Plain autograd would copy all earlier sources at each stage, and add up as many gradients. Here each is
written once. A reader's input is a weighted sum of some sources, and a source's gradient a weighted sum of
some readers' gradients, so the work grows with the edges and the rows that they are needed at.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from circuitkit.engine.gated.wiring import Terms, Wiring
from circuitkit.engine.layout import Layout, RowSet


class _Table:
    """Vectors by live row and column. A block of columns holds only its own rows, and is 0 at others."""

    def __init__(self, blocks: Sequence[tuple[RowSet, int]], n_live: int, like: Tensor) -> None:
        """Each block is its rows, and its number of columns."""
        sizes, d_model = [len(rows) * width for rows, width in blocks], like.shape[-1]
        self._cells = like.new_empty(1 + sum(sizes), d_model)
        self._cells[0] = 0
        # Writing through `data` leaves autograd's check of the cells that were read before in peace.
        pieces = self._cells.data[1:].split(sizes)
        self.blocks = [
            x.view(len(rows), width, d_model) for x, (rows, width) in zip(pieces, blocks, strict=True)
        ]
        numbers = torch.arange(1, len(self._cells), device=like.device).split(sizes)
        addresses = [
            own.new_zeros(n_live, width).index_copy(0, rows.numbers, own.view(len(rows), width))
            for own, (rows, width) in zip(numbers, blocks, strict=True)
        ]
        self._addresses = torch.cat(addresses, dim=1)  # [live row, column]

    def sums(self, rows: RowSet, terms: Terms, gates: Tensor) -> Tensor:
        """Return [selected, sum, d_model]. `gates` is [live row, edge]."""
        cells, size = (
            self._addresses[rows.at][:, terms.ends],
            (len(rows), len(terms.starts), self._cells.shape[1]),
        )
        if not cells.numel():
            return self._cells.new_zeros(size)
        starts = torch.arange(0, cells.numel(), cells.shape[1], device=cells.device)[:, None] + terms.starts
        weights = gates[:, terms.edges][rows.at].flatten()
        return functional.embedding_bag(
            cells.flatten(), self._cells, starts.flatten(), mode="sum", per_sample_weights=weights
        ).view(size)


class Pool:
    """Each source's difference from its replacement. Stages go by their numbers in the wiring.

    `_turn` is a dummy that ties each read and write to the write before it, so that on the way back a
    source's gradient is taken only when all of its readers have theirs.
    """

    def __init__(self, wiring: Wiring, layout: Layout, gates: Tensor, input_change: Tensor) -> None:
        gates = -gates if wiring.removes else gates
        self._stages, self._layout, self._gates = wiring.stages, layout, gates
        self._totals = [torch.zeros_like(input_change)] if wiring.removes else []  # of so many stages
        blocks = [(layout.rows(stage.where), len(stage.nodes)) for stage in wiring.stages[:-1]]
        self._sources, self._turn = _Table(blocks, layout.n_live, input_change), input_change.new_zeros(())
        self._way_back = _WayBack(wiring, layout, gates.detach(), input_change.detach())
        self.write(0, input_change[:, None])

    def read(self, number: int, stream: Tensor) -> Tensor:
        """Return [selected, reader, d_model]: the inputs of a stage's readers, which start from `stream`."""
        stage = self._stages[number]
        rows = self._layout.rows(stage.read_where)
        start = stream[rows.at] + self._totals[stage.n_before][rows.at] if self._totals else stream[rows.at]
        inputs = self._sources.sums(rows, stage.incoming, self._gates) + start[:, None]
        return _Read.apply(inputs, self._turn, partial(self._way_back.note, number))

    def write(self, number: int, changes: Tensor, fed: Tensor | None = None) -> None:
        """`changes` is [selected, node, d_model]. `fed` [node] scales them, and not their gradient."""
        block = self._sources.blocks[number].copy_(changes.detach())
        if fed is not None:
            block *= fed[:, None]
        if self._totals:
            rows = self._layout.rows(self._stages[number].where)
            self._totals.append(self._totals[-1].index_add(0, rows.numbers, changes.sum(1)))
        self._turn = _Write.apply(changes, self._turn, partial(self._way_back.gradient, number))


class _WayBack:
    """The gradients at the readers' inputs, which take memory only once there are some."""

    def __init__(self, wiring: Wiring, layout: Layout, gates: Tensor, like: Tensor) -> None:
        self._wiring, self._layout, self._gates, self._like = wiring, layout, gates, like
        self._outgoing = wiring.outgoing if torch.is_grad_enabled() else []

    @cached_property
    def _readers(self) -> _Table:
        blocks = [(self._layout.rows(x.read_where), len(x.readers)) for x in self._wiring.stages]
        return _Table(blocks, self._layout.n_live, self._like)

    def note(self, number: int, gradient: Tensor) -> None:
        self._readers.blocks[number].copy_(gradient)

    def gradient(self, number: int) -> Tensor:
        """Return [selected, node, d_model]: the gradient at the outputs of a stage's nodes."""
        rows = self._layout.rows(self._wiring.stages[number].where)
        return self._readers.sums(rows, self._outgoing[number], self._gates)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, turn: Tensor, note: Callable[[Tensor], None]) -> Tensor:
        context.note = note
        return inputs.view_as(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        context.note(gradient)
        return gradient, gradient.new_zeros(()), None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, changes: Tensor, turn: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        context.gradient = gradient
        return turn.clone()

    @staticmethod
    def backward(context: Any, turn: Tensor) -> tuple[Tensor | None, Tensor, None]:
        return context.gradient() if context.needs_input_grad[0] else None, turn, None
