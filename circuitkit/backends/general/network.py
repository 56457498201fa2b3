"""A model that runs itself: the general back end's `Network`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from circuitkit.backends.general.blocks import Block, Stack
from circuitkit.backends.general.heads import heads_of
from circuitkit.backends.general.hooks import Change, hooked
from circuitkit.backends.general.measuring import (
    LARGE,
    Precision,
    measured_linear,
    measured_norm,
    plain_linear_of,
)
from circuitkit.backends.general.mlps import BridgedMixture, mlp_of
from circuitkit.backends.general.modules import ModelModules
from circuitkit.backends.general.offload import Offload
from circuitkit.backends.general.relevance import relevance_rules
from circuitkit.circuits.shape import Shape
from circuitkit.engine.layout import Layout
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.engine.network import Network


class BridgedLayer:
    def __init__(self, block: Block, holds_divisors: bool) -> None:
        """It measures the multipliers, by what the layer makes of constant streams and outputs."""
        block.fetch()
        self.block, own = block, block.modules
        self.attention, self.mlp = heads_of(block, holds_divisors), mlp_of(block, holds_divisors)
        block.factor = self._output(2, {}) - self._output(1, {})
        if not block.factor:
            raise ValueError("its layers put the residual stream itself through a norm")
        if block.shape.n_heads:
            self.attention.multiplier = self._output(0, {own.ln1_post or own.o: 1}) / block.factor
        if block.shape.has_mlp and not isinstance(self.mlp, BridgedMixture):
            self.mlp.multiplier = self._output(0, {own.ln2_post or self.mlp.writers[0]: 1}) / block.factor

    def _output(self, stream: float, outputs: dict[Any, float]) -> float:
        """Run it on a constant stream. These modules give these constants, and all others nothing."""
        own, like = self.block.modules, self.block.precision.like
        constants = dict.fromkeys(filter(None, [own.o, *self.mlp.writers]), 0.0) | outputs
        changes: list[Change] = [
            (module.hook_out, partial(torch.full_like, fill_value=value))
            for module, value in constants.items()
        ]
        grid = torch.full_like(like, stream)[None, None]
        return float(self.block.on_prompts(grid, own.block.hook_out, changes)[0, 0, 0])

    def rescale(self, scale: float) -> None:
        self.block.scale = scale
        self.attention.multiplier /= scale
        self.mlp.multiplier /= scale


class Bridged(Network):
    layers: list[BridgedLayer]
    is_cache_sound = False

    @torch.no_grad()
    def __init__(self, modules: ModelModules, offload: Offload, holds_divisors: bool = False) -> None:
        self.modules, self.offload = modules, offload
        self.parallel, self.longest_short, self.is_offloaded = (
            modules.parallel,
            modules.longest_short,
            bool(offload),
        )
        table = modules.embed.weight
        like = table.new_zeros(table.shape[1], dtype=torch.promote_types(table.dtype, torch.float32))
        precision = Precision(like, any(x.dtype != like.dtype for x in modules.model.parameters()))
        self.stack = Stack(modules, precision, offload)
        self.final_norm = measured_norm(modules.ln_final, precision, holds_divisors)
        self.unembedding = plain_linear_of(modules.unembed) or measured_linear(modules.unembed, precision)
        self.layers = [BridgedLayer(Block(self.stack, n), holds_divisors) for n in range(len(modules.layers))]
        scale = 1.0
        for layer in reversed(self.layers):
            layer.rescale(scale := scale / layer.block.factor)
        small = partial(torch.full_like, fill_value=1 / LARGE)  # so that no soft cap shows
        logits = self.stack.logits_from(like[None], [(modules.unembed.hook_out, small)])
        self.logit_multiplier = float(logits[0, 0] * LARGE)

    @cached_property
    def shape(self) -> Shape:
        return self.modules.shape

    def scale(self, layer: int) -> float:
        return self.layers[layer].block.scale if layer < len(self.layers) else 1.0

    def _positions(self, length: int) -> Tensor:
        """Return [position, d_model]: what the first layer reads if the token embedding gives nothing."""
        silenced = [(self.modules.embed.hook_out, torch.zeros_like)]
        return self.stack.skipping_layers(self.stack.tokens(1, length), silenced).first_stream[0].detach()

    def embed(self, tokens: Tensor) -> Tensor:
        """It takes in any multiplier or norm that comes before the first layer."""
        first = self.stack.skipping_layers(tokens[:, None]).first_stream[:, 0].detach()
        return (first - self._positions(1) if self.modules.has_position_table else first) / self.scale(0)

    def with_positions(self, embedded: Tensor, layout: Layout) -> Tensor:
        if not self.modules.has_position_table:
            return embedded
        return embedded + self._positions(layout.n_positions)[layout.position] / self.scale(0)

    @exact_matmuls()
    def logits(self, stream: Tensor) -> Tensor:
        return self.stack.logits_from(stream.reshape(-1, self.d_model)).view(*stream.shape[:-1], -1)

    @contextmanager
    def by_relevance(self) -> Iterator["Bridged"]:
        held = Bridged(self.modules, self.offload, holds_divisors=True)
        with hooked(list(relevance_rules(held.stack))):
            yield held

    @cached_property
    def n_bytes(self) -> int:
        """Count the weights that are on the device."""
        present = (x for x in self.modules.model.parameters() if not x.is_meta)
        return sum({x.data_ptr(): x.nbytes for x in present}.values())

    @property
    def bytes_a_weight(self) -> int:
        return 2 if self.stack.precision.is_half else self.dtype.itemsize
