"""Calling a model's layers one at a time, with the arguments that the model itself would give them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from circuitkit.backends.general.hooks import Change, Reached, hooked, standing_in, value_at, widened
from circuitkit.backends.general.measuring import Precision, measured_linear, plain_linear_of
from circuitkit.backends.general.modules import ModelModules, bare
from circuitkit.backends.general.offload import Offload
from circuitkit.engine.matmuls import Linear


class Call(NamedTuple):
    """The arguments that the model gives a layer beside the stream, such as its mask and rotary tables."""

    given: tuple[Any, ...]
    named: dict[str, Any]


class Skipped(NamedTuple):
    """What the model does around its layers."""

    first_stream: Tensor  # [example, position, d_model]
    calls: list[Call]  # by layer


class Stack:
    """The model's own forward pass, mostly with its layers left out."""

    def __init__(self, modules: ModelModules, precision: Precision, offload: Offload) -> None:
        self.modules, self.precision, self.offload = modules, precision, offload
        self._blocks = [layer.modules.block for layer in modules.layers]
        self._n_results: dict[Any, int] = {}  # of each layer or mixer that returns a tuple
        self.calls = lru_cache(8)(self._calls)
        mixers = filter(None, (layer.modules.mixer for layer in modules.layers))
        with ExitStack() as stack:
            for module in (*self._blocks, *mixers):
                stack.enter_context(module.register_forward_hook(self._note_results))
            self.own_logits(self.tokens(1, 1))

    def _note_results(self, module: Any, arguments: Any, result: Any) -> None:
        if isinstance(result, tuple | list):
            self._n_results[module] = len(result)

    def as_result_of(self, module: Any, value: Tensor) -> Any:
        n_results = self._n_results.get(module)
        return (value, *[None] * (n_results - 1)) if n_results else value

    def tokens(self, n_examples: int, length: int) -> Tensor:
        return torch.zeros(n_examples, length, dtype=torch.long, device=self.precision.like.device)

    def own_logits(self, tokens: Tensor, changes: Sequence[Change] = ()) -> Tensor:
        """Run the whole model on [example, position]."""
        fetches = [(block.hook_in, partial(self._fetching, n)) for n, block in enumerate(self._blocks)]
        with hooked([*fetches, *changes], self.precision.is_half):
            return self.modules.model(tokens, use_cache=False).logits

    def _fetching(self, layer: int, stream: Tensor) -> Tensor:
        self.offload.fetch(layer)
        return stream

    def skipping_layers(self, tokens: Tensor, changes: Sequence[Change] = (), **arguments: Any) -> Skipped:
        """Run the model up to its last norm, with layers that hand their input on."""
        streams, calls = [], []

        def hand_on(block: Any, *given: Any, **named: Any) -> Any:
            streams.append(given[0] if given else named.pop("hidden_states"))
            calls.append(Call(given[1:], named))
            if len(calls) == len(self._blocks):
                raise Reached
            return self.as_result_of(block, streams[-1])

        with (
            standing_in({block: partial(hand_on, block) for block in self._blocks}),
            hooked(changes, self.precision.is_half),
            suppress(Reached),
        ):
            self.modules.model(tokens, **{"use_cache": False} | arguments)
        return Skipped(streams[0].to(self.precision.like.dtype), calls)

    def _calls(self, n_examples: int, length: int) -> list[Call]:
        """Padding is on the right, and needs no mask."""
        with torch.inference_mode(False), torch.no_grad():
            return self.skipping_layers(self.tokens(n_examples, length)).calls

    def logits_from(self, stream: Tensor, changes: Sequence[Change] = ()) -> Tensor:
        """Map [row, d_model] to [row, vocab]. The model applies its own last norm, scale and cap."""

        def give(block: Any, *_: Any, **__: Any) -> Any:
            return self.as_result_of(block, stream[:, None])

        with standing_in({block: partial(give, block) for block in self._blocks}):
            return self.own_logits(self.tokens(len(stream), 1), changes).reshape(len(stream), -1)


class Block:
    """One of the model's own layers."""

    def __init__(self, stack: Stack, number: int) -> None:
        self.stack, self.number, self.precision = stack, number, stack.precision
        self.modules, self.shape, self.d_head, self.units = stack.modules.layers[number]
        self.scale = 1.0  # as in `Network.scale`
        self.factor = 1.0  # by which it multiplies the stream when it has added to it
        self._measured: dict[Any, Linear] = {}
        mixer = self.modules.mixer
        self._mixer_arguments = list(inspect.signature(bare(mixer).forward).parameters) if mixer else []

    def fetch(self) -> None:
        self.stack.offload.fetch(self.number)

    def linear(self, module: Any) -> Linear:
        """Return one of its linear modules as a matrix, in the stream's precision."""
        self.fetch()
        if own := plain_linear_of(module):
            return Linear(widened(own.weight), None if own.bias is None else widened(own.bias))
        if module in self._measured:
            return self._measured[module]
        measured = measured_linear(module, self.precision)
        if not self.stack.offload:
            self._measured[module] = measured
        return measured

    def scaled(self, stream: Tensor) -> Tensor:
        """Return the model's own stream for the engine's."""
        return stream if self.scale == 1 else stream * self.scale

    def on_prompts(
        self, grid: Tensor, point: Any, changes: Sequence[Change] = (), call: Call | None = None
    ) -> Any:
        """Run it on whole prompts [example, position, d_model], as far as a hook point."""
        return self._value_at(point, grid, call or self.stack.calls(*grid.shape[:2])[self.number], changes)

    def on_tokens(
        self,
        stream: Tensor,
        point: Any,
        changes: Sequence[Change] = (),
        stand_ins: Mapping[Any, Callable[..., Any]] | None = None,
    ) -> Any:
        """Run it without its heads on [row, d_model], as far as a hook point."""
        call, mixer = self.stack.calls(1, 1)[self.number], self.modules.mixer
        with standing_in({**({mixer: self._silence} if mixer else {}), **(stand_ins or {})}):
            return self._value_at(point, stream[None], call, changes)

    def _silence(self, *given: Any, **named: Any) -> Any:
        """Some attention modules are given the stream, and add their output to it themselves."""
        arguments = dict(zip(self._mixer_arguments, given, strict=False)) | named
        nothing = arguments.get("residual", torch.zeros_like(next(iter(arguments.values()))))
        return self.stack.as_result_of(self.modules.mixer, nothing)

    def _value_at(self, point: Any, stream: Tensor, call: Call, changes: Sequence[Change]) -> Any:
        self.fetch()
        run = partial(self.modules.block, self.scaled(stream), *call.given, **call.named)
        return value_at(point, run, changes, self.precision.is_half)
