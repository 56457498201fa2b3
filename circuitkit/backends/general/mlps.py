"""A layer's MLP or mixture of experts. The whole layer is called, since it alone knows what they read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from circuitkit.backends.general.blocks import Block
from circuitkit.backends.general.hooks import Change, given, hooked
from circuitkit.backends.general.measuring import measured_norm
from circuitkit.circuits.units import MlpUnits
from circuitkit.engine.components import DenseMlp, Mixture, Mlp, Routing
from circuitkit.engine.matmuls import Linear


class BridgedMlp(Mlp):
    """An MLP whose parts are not known, and which can only be kept or replaced whole."""

    def __init__(self, block: Block, holds_divisors: bool) -> None:
        self._block, self._modules = block, (own := block.modules)
        self.norm = measured_norm(own.ln2 or own.ln1, block.precision, holds_divisors)
        self.post_norm = (
            measured_norm(own.ln2_post, block.precision, holds_divisors) if own.ln2_post else None
        )

    @property
    def units(self) -> MlpUnits:
        return self._block.units

    @property
    def writers(self) -> list[Any]:
        """Return the modules whose outputs its own is made of."""
        return [self._modules.down or self._modules.mlp]

    def matrices(self) -> list[Tensor]:
        self._block.fetch()
        return [x for module in self.writers for x in module.parameters()]

    def raw(self, stream: Tensor) -> Tensor:
        return self._by_row(stream, self.writers[0].hook_out)

    def _by_row(
        self, stream: Tensor, point: Any, stand_ins: dict[Any, Callable[..., Any]] | None = None
    ) -> Tensor:
        """Return [row, width]: the value at a hook point. The model's modules take no empty batch."""
        if not len(stream):
            return self._by_row(self._block.precision.like[None], point, stand_ins)[:0]
        return self._block.on_tokens(stream, point, (), stand_ins).reshape(len(stream), -1)


class BridgedDenseMlp(BridgedMlp, DenseMlp):
    @property
    def down(self) -> Linear:  # type: ignore[override]
        return self._block.linear(self._modules.down)

    def matrices(self) -> list[Tensor]:
        own = self._modules
        return [self._block.linear(module).weight for module in (own.up, own.down, own.gate) if module]

    def neurons(self, stream: Tensor, numbers: Tensor | None = None) -> Tensor:
        every = self._by_row(stream, self._modules.down.hook_in)
        return every if numbers is None else every[:, numbers]


class BridgedMixture(BridgedMlp, Mixture):
    """The layer's own router chooses the experts, and its own module computes them."""

    def __init__(self, block: Block, holds_divisors: bool) -> None:
        super().__init__(block, holds_divisors)
        self.post_norm = None  # the layer applies its own, in `after`

    @property
    def writers(self) -> list[Any]:
        return [module for module in (self._modules.experts, self._modules.shared) if module]

    def _inputs(self, stream: Tensor) -> dict[Any, tuple[Tensor, ...]]:
        """Return what the layer gives its experts and its shared expert. None of them runs."""
        inputs, own = {}, self._modules

        def note(module: Any) -> Callable[..., Tensor]:
            def noted(*given: Tensor, **named: Tensor) -> Tensor:
                inputs[module] = (*given, *named.values())
                return torch.zeros_like(inputs[module][0])

            return noted

        self._block.on_tokens(stream, own.block.hook_out, (), {x: note(x) for x in self.writers})
        return inputs

    def routing(self, stream: Tensor) -> Routing:
        return Routing(*(x.reshape(len(stream), -1) for x in self._inputs(stream)[self._modules.experts][1:]))

    def _call(self, module: Any, *inputs: Tensor) -> Tensor:
        """Return [row, d_model]. Some experts work in a narrower space, which is padded with zeros."""
        with hooked([], self._block.precision.is_half):
            out = module(*inputs).flatten(0, -2)
        return functional.pad(out, (0, len(self._block.precision.like) - out.shape[1]))

    def _shared(self, inputs: dict[Any, tuple[Tensor, ...]]) -> Tensor:
        own = self._modules
        out = self._call(own.shared, *inputs[own.shared])
        return (
            out * self._call(own.shared_gate, *inputs[own.shared])[:, :1].sigmoid()
            if own.shared_gate
            else out
        )

    def raw(self, stream: Tensor) -> Tensor:
        if not len(stream):
            return stream.repeat(1, 2)
        inputs = self._inputs(stream)
        routed = self._call(self._modules.experts, *inputs[self._modules.experts])
        return torch.cat([routed, self._shared(inputs) if self._modules.shared else 0 * routed], dim=1)

    def experts(self, stream: Tensor, numbers: Tensor | None = None) -> Tensor:
        """Each pair of a token and a wanted expert that it goes to is one row for the module."""
        n_routed, inputs = self.units.n_experts, self._inputs(stream)
        if numbers is None:
            numbers = torch.arange(n_routed + self.units.has_shared, device=stream.device)
        states, chosen, weights = (x.reshape(len(stream), -1) for x in inputs[self._modules.experts])
        rows, choices, columns = (chosen[..., None] == numbers).nonzero().unbind(1)
        out = stream.new_zeros(len(stream), len(numbers), stream.shape[1])
        if len(rows):
            pairs = states[rows], chosen[rows, choices, None], weights[rows, choices, None]
            out[rows, columns] = self._call(self._modules.experts, *pairs)
        if len(numbers) and numbers[-1] == n_routed:
            out[:, -1] = self._shared(inputs)
        return out

    def after(self, raw: Tensor) -> Tensor:
        """The layer runs on a stream of zeros, with experts that give these outputs, and its gate open."""
        (routed, shared), own = raw.chunk(2, dim=1), self._modules
        if not len(raw):
            return routed

        def giving(out: Tensor) -> Callable[..., Tensor]:
            return lambda states, *_, **__: out[:, : states.shape[-1]].reshape(states.shape)

        stand_ins = dict(zip(self.writers, map(giving, (routed, shared)), strict=False))
        opened: list[Change] = (
            [(own.shared_gate.hook_out, given(raw.new_full((), torch.inf)))] if own.shared_gate else []
        )
        out = self._block.on_tokens(torch.zeros_like(routed), own.block.hook_out, opened, stand_ins)[0]
        return out / (self._block.factor * self._block.scale)


class NoMlp(BridgedMlp):
    """It stands for the MLP of a layer that has none, and writes nothing."""

    @property
    def writers(self) -> list[Any]:
        return []

    def raw(self, stream: Tensor) -> Tensor:
        return torch.zeros_like(stream)


def mlp_of(block: Block, holds_divisors: bool) -> BridgedMlp:
    if not block.shape.has_mlp:
        return NoMlp(block, holds_divisors)
    kind = BridgedMixture if block.units.n_experts else BridgedDenseMlp if block.modules.down else BridgedMlp
    return kind(block, holds_divisors)
