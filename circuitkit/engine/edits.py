"""Edits: the changes that an intervention makes to a forward pass. Both back ends carry them out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.positions import EVERYWHERE, Where
from circuitkit.engine.layout import Layout, RowSet

if TYPE_CHECKING:
    from circuitkit.engine.components import Activations


class Hook(Enum):
    """A value in a layer. Those of heads are [head, row, d_head], and the others [row, d_model]."""

    EMBEDDED = "the stream before the layer"
    QKV = "every head's q, then their k, then their v"
    Z = "the heads' z"
    Z_FOR_NORM = "the z from which a norm after attention takes its divisor"
    Z_NORMED = "z over that divisor"
    ATTENTION_OUT = "what the attention adds to the stream"
    MLP_IN = "the stream that the MLP reads"
    MLP_SCALED = "that, normed, before the norm's weight"
    MLP_NORMED = "that, after the norm's weight"
    MLP_RAW = "the MLP's output, before any norm or multiplier"
    MLP_OUT = "what the MLP adds to the stream"
    STREAM = "the stream after the layer"


@dataclass(frozen=True)
class Live:
    """A live value. Where no edit asks for it, a back end need not compute it."""

    read: Tensor  # the stream that its attention or MLP reads
    compute: Callable[[], Tensor]

    @cached_property
    def value(self) -> Tensor:
        return self.compute()


class Edit(NamedTuple):
    """At these positions, the value at a layer's hook becomes a function of the live one."""

    layer: int
    hook: Hook
    function: Callable[[Live], Tensor]
    where: Where = EVERYWHERE


@dataclass(frozen=True)
class Step:
    """One layer of a pass: the rows that it computes, and its edits."""

    layout: Layout
    rows: RowSet
    edits: Sequence[Edit] = ()
    others: "Activations | None" = None  # a run whose values the remaining rows have

    def edited(self, hook: Hook, read: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """Return the value that flows on from a hook, after each of its edits in turn."""
        for edit in self.edits:
            if edit.hook is hook:
                compute = partial(self._apply, edit, Live(read, compute))
        return compute()

    def _apply(self, edit: Edit, live: Live) -> Tensor:
        if edit.where == EVERYWHERE:
            return edit.function(live)
        here = torch.isin(self.rows.numbers, self.layout.rows(edit.where).numbers)
        return torch.where(here[:, None], edit.function(live), live.value)

    def on_every_row(self, values: Tensor, of_others: Callable[["Activations"], Tensor]) -> Tensor:
        """Map [..., selected, width] to [..., row, width].

        Attention reads the rows that are not computed too.
        """
        if self.others is None or len(self.rows) == self.layout.n_rows:
            return values
        return of_others(self.others).index_copy(-2, self.rows.numbers, values)
