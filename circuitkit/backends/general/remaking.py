"""Keeping weights out of what autograd saves for the way back.

A weight that was fetched or widened for one layer would otherwise stay in memory until the backward pass, and
the whole model with it. It is made again when that pass needs it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Recipe(NamedTuple):
    """This describes a view of a tensor that can be made again."""

    make: Callable[[], Tensor]
    size: torch.Size
    stride: tuple[int, ...]
    offset: int  # from the tensor's own


def remakeable(tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """Note how to make this tensor again. The note is on its storage, so that its views have it too."""
    vars(tensor.untyped_storage())["remake"] = make, tensor.storage_offset()
    return tensor


def pack(tensor: Tensor) -> Tensor | _Recipe:
    note = None if tensor.requires_grad else vars(tensor.untyped_storage()).get("remake")
    if note is None:
        return tensor.detach()
    make, offset = note
    return _Recipe(make, tensor.size(), tensor.stride(), int(tensor.storage_offset()) - offset)


def unpack(packed: Tensor | _Recipe) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    whole = packed.make()
    return whole.as_strided(packed.size, packed.stride, whole.storage_offset() + packed.offset)
