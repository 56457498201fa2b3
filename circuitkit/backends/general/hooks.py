"""Changing and reading values at the bridge's hook points, for the length of one call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from circuitkit.backends.general import remaking

Change = tuple[Any, Callable[[Tensor], Tensor]]  # a hook point, and what becomes of the value there
_HALF = (torch.bfloat16, torch.float16)
_widening = ContextVar("widening", default=True)


class InFloat32(TorchFunctionMode):
    """Runs a half-precision model in float32, widening each tensor as it is used.

    Its own rounding would swamp a circuit's effect: Pythia's logits are in the hundreds, where bfloat16
    counts in twos.
    """

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                return widened(value)
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value

        if not _widening.get():
            return function(*arguments, **(options or {}))
        name = getattr(function, "__name__", "")
        if name in ("embedding", "__getitem__"):  # only the rows that it looks up are widened
            return widen(function(*arguments, **(options or {})))
        if name not in ("__get__", "__set__"):  # such as a tensor's shape
            arguments, options = tree_map(widen, (arguments, options))
        return function(*arguments, **(options or {}))


@contextmanager
def own_precision() -> Iterator[None]:
    """Suspend `InFloat32`, for work on the weights themselves."""
    before = _widening.set(False)
    try:
        yield
    finally:
        _widening.reset(before)


def widened(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _HALF:
        return tensor
    if tensor.requires_grad:
        return tensor.float()
    packed = remaking.pack(tensor)
    return remaking.remakeable(tensor.float(), lambda: remaking.unpack(packed).float())


@contextmanager
def hooked(changes: Sequence[Change], is_half: bool = False) -> Iterator[None]:
    """Make these changes, after any that are on already.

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
            stack.enter_context(point.register_forward_hook(partial(hook, change)))
        if is_half:
            stack.enter_context(InFloat32())
        stack.enter_context(saved_tensors_hooks(remaking.pack, remaking.unpack))
        yield


@contextmanager
def standing_in(functions: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Call these functions in place of these modules, which then neither run nor fetch their weights."""
    try:
        for module, function in functions.items():
            vars(module)["forward"] = function
        yield
    finally:
        for module in functions:
            vars(module).pop("forward", None)


class Reached(Exception):
    """It ends a call that has computed what was wanted of it."""


def value_at(point: Any, call: Callable[[], object], changes: Sequence[Change], is_half: bool) -> Any:
    """Make a call only as far as a hook point or a module, and return what that gives."""
    found = []

    def stop(value: Tensor) -> Tensor:
        found.append(value)
        raise Reached

    with hooked([*changes, (point, stop)], is_half), suppress(Reached):
        call()
    if not found:
        raise ValueError("it does not call one of the modules that TransformerLens names for it")
    return found.pop()


def one_token(value: Tensor) -> Tensor:
    """Spare a module whose output will be replaced from nearly all of its work."""
    return value[:1, :1]


def given(value: Tensor) -> Callable[..., Tensor]:
    return lambda *_, **__: value
