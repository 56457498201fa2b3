"""Where the gated pass over edges keeps its sources."""

from typing import Any

import torch
from torch import Tensor


class Pool:
    """Each source's difference from its replacement, and the gradient at it, as [live row, slot, d_model].

    Plain autograd would copy all earlier sources at each stage, and add up as many gradients. Here both stay
    in place. `turn` is a dummy that ties each read and write to the write before it, so that on the way
    back a slot's gradient is taken only when all of its readers have added theirs.
    """

    def __init__(self, input_change: Tensor, n_slots: int) -> None:
        n_rows, d_model = input_change.shape
        values = input_change.new_empty(n_rows, n_slots, d_model)
        self.buffers = values, torch.zeros_like(values) if torch.is_grad_enabled() else values
        self.turn = input_change.new_zeros(())
        self.write(input_change[:, None], slice(0, 1), input_change.new_ones(()))

    def read(self, gates: Tensor) -> Tensor:
        """Map [row, reader, slot] to [row, reader, d_model]."""
        return _Read.apply(gates, self.turn, self.buffers)

    def write(self, changes: Tensor, slots: slice, fed: Tensor) -> None:
        """`fed` scales the values, and not their gradient."""
        self.turn = _Write.apply(changes, self.turn, self.buffers, slots, fed)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gates: Tensor, turn: Tensor, buffers: tuple[Tensor, Tensor]) -> Tensor:
        context.save_for_backward(gates)
        context.values, context.gradients = (buffer[:, : gates.shape[2]] for buffer in buffers)
        return torch.bmm(gates, context.values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        [gates], gradient = context.saved_tensors, gradient.contiguous()
        context.gradients.baddbmm_(gates.mT, gradient)
        at_gates = torch.bmm(gradient, context.values.mT) if context.needs_input_grad[0] else None
        return at_gates, gradient.new_zeros(()), None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        changes: Tensor,
        turn: Tensor,
        buffers: tuple[Tensor, Tensor],
        slots: slice,
        fed: Tensor,
    ) -> Tensor:
        values, context.gradients = (buffer[:, slots] for buffer in buffers)
        torch.mul(changes, fed, out=values)
        return turn.clone()

    @staticmethod
    def backward(context: Any, turn: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        return context.gradients, turn, None, None, None
