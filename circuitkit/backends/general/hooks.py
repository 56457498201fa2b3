"""Changing and reading values at the bridge's hook points, for the length of one call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

Change = tuple[Any, Callable[[Tensor], Tensor]]  # a hook point, and what becomes of the value there
_HALF = (torch.bfloat16, torch.float16)


class InFloat32(TorchFunctionMode):
    """Runs a half-precision model in float32, widening each tensor as it is used.

    Its own rounding would swamp a circuit's effect: Pythia's logits are in the hundreds, where bfloat16
    counts in twos.
    """

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype in _HALF:
                return value.float()
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value

        name = getattr(function, "__name__", "")
        if name == "embedding":  # only the rows that it looks up are widened
            return widened(function(*arguments, **(options or {})))
        if name not in ("__get__", "__set__"):  # such as a tensor's shape
            arguments, options = tree_map(widened, (arguments, options))
        return function(*arguments, **(options or {}))


@contextmanager
def hooked(changes: Sequence[Change], is_half: bool = False, first: bool = False) -> Iterator[None]:
    """Make these changes, after any that are on already or, with `first`, before them.

    A change may call the same modules again, and that call is left alone. torch's own hooks are used, since
    TransformerLens's would reshape the values.
    """
    is_changing = False

    def hook(change: Callable[[Tensor], Tensor], point: Any, arguments: Any, value: Tensor) -> Tensor:
        nonlocal is_changing
        if is_changing:
            return value
        is_changing = True
        try:
            return change(value)
        finally:
            is_changing = False

    with ExitStack() as stack:
        for point, change in changes:
            stack.enter_context(point.register_forward_hook(partial(hook, change), prepend=first))
        if is_half:
            stack.enter_context(InFloat32())
        yield


class _Reached(Exception):
    """It ends a call that has computed what was wanted of it."""


def value_at(point: Any, call: Callable[[], object], changes: Sequence[Change], is_half: bool) -> Tensor:
    """Make a call only as far as a hook point, and return the value there."""
    found = []

    def stop(value: Tensor) -> Tensor:
        found.append(value)
        raise _Reached

    with hooked([*changes, (point, stop)], is_half), suppress(_Reached):
        call()
    if not found:
        raise ValueError(f"the model never reaches {point.name}")
    return found.pop()


def one_token(value: Tensor) -> Tensor:
    """Spare a module whose output will be replaced from nearly all of its work."""
    return value[:1, :1]


def given(value: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda _: value
