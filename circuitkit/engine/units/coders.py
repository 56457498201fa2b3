"""How the value at a site is split into units."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

from circuitkit.circuits.units import Dictionary, UnitSite
from circuitkit.engine import ops
from circuitkit.engine.dense import Activations
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.weights import Linear, Mlp, Weights
from circuitkit.errors import InputError

# From what a site reads [row, in], and some units' numbers or None for all, to their values [row, unit].
Encode = Callable[[Tensor, Tensor | None], Tensor]


class Hook(Enum):
    """A value in a layer."""

    EMBEDDED = "the stream before the first layer"
    Z = "the heads' z, side by side"
    ATTENTION_OUT = "the attention's output"
    MLP_IN = "the stream that the MLP reads"
    MLP_SCALED = "that, normed, before the norm's weight"
    MLP_NORMED = "that, after the norm's weight"
    MLP_RAW = "the MLP's output, before any norm"
    MLP_OUT = "the MLP's output"
    STREAM = "the stream after the layer"


@dataclass(frozen=True)
class Autoencoder:
    """A dictionary, as the engine takes it."""

    encode: Encode
    directions: Tensor  # [feature, out]
    bias: Tensor  # [out]
    reads: Hook
    writes: Hook
    is_centred: bool  # whether it was trained on a stream with its mean over d_model taken out
    is_before_norm: bool  # whether it was trained on a module's own output, before any norm after it
    is_elementwise: bool  # whether a feature can be computed without the others
    positions: range | None = None  # that it was trained on; None for all


Load = Callable[[Dictionary, torch.device, torch.dtype], Autoencoder]


def no_dictionaries(dictionary: Dictionary, device: torch.device, dtype: torch.dtype) -> Autoencoder:
    raise ValueError("This session has no way to load a dictionary.")


class Coder:
    def __init__(self, weights: Weights, site: UnitSite, load: Load) -> None:
        self.weights, self.site, self.layer = weights, site, weights.layers[site.layer]
        if site.dictionary:
            self.parts = load(site.dictionary, weights.device, weights.dtype)
        else:
            self.parts = _of_neurons(weights, self.layer.mlp)
        if site.width != len(self.parts.directions):
            raise InputError(
                f"`{site.name}` has {len(self.parts.directions):,} units, and not {site.width:,}."
            )
        if self.parts.is_before_norm and weights.coupled:
            raise InputError(
                f"the dictionary at `{site.name}` was trained before this model's norm on that output, and "
                "the site is after it. Use one that was trained on the stream."
            )

    def covered(self, layout: Layout) -> Tensor | None:
        """[row, 1]: whether the row's token and position are ones that the dictionary was trained on.

        At other rows the site is not split, and the live value flows on. None means that all are covered.
        """
        skipped, positions = (
            self.site.dictionary and self.site.dictionary.skipped_tokens,
            self.parts.positions,
        )
        if not skipped and positions is None:
            return None
        tokens, place = torch.stack([layout.clean, layout.corrupt]), layout.position
        covered = ~torch.isin(tokens, indices(skipped or (), layout.device)).any(0)
        if positions is not None:
            covered &= (place >= positions.start) & (place < positions.stop)
            covered &= (place - positions.start) % positions.step == 0
        return covered[:, None]

    def seen_in(self, run: Activations, rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """What the site reads in that run [row, in], and its value [row, out]."""
        attention, mlp, writes = self.layer.attention, self.layer.mlp, self.parts.writes
        if writes is Hook.EMBEDDED:
            value = run.attention_in[rows]
        elif writes is Hook.Z:
            value = run.raw_z[:, rows].transpose(0, 1).flatten(1)
        elif writes is Hook.ATTENTION_OUT:
            out = ops.sum_heads(attention, run.z[:, rows])
            value = ops.add_attention(attention, torch.zeros_like(out), out)
        elif writes is Hook.MLP_RAW and mlp.post_norm:
            value = ops.raw_mlp(mlp, run.mlp_in[rows])
        else:
            value = (run.out if writes is Hook.STREAM else run.mlp_out)[rows]
        return value if self.parts.reads is writes else run.mlp_in[rows], value

    def units(self, read: Tensor, numbers: Tensor | None = None) -> Tensor:
        """[row, unit]. A transcoder or an MLP is given the stream that the MLP reads."""
        reads, norm = self.parts.reads, self.layer.mlp.norm
        if reads is Hook.MLP_SCALED:
            read = ops.normalize(read, replace(norm, weight=torch.ones_like(norm.weight), bias=None))
        elif reads is Hook.MLP_NORMED:
            read = ops.normalize(read, norm)
        elif reads is not Hook.Z:
            read = self.centred(read)
        return self.parts.encode(read, numbers).to(self.weights.dtype)

    def centred(self, value: Tensor) -> Tensor:
        """As the dictionary knows it. Only a model whose norms centre can have had its weights centred."""
        is_centred = (
            self.parts.is_centred and self.weights.final_norm.centre and self.parts.writes is not Hook.Z
        )
        return value - value.mean(-1, keepdim=True) if is_centred else value

    def decoded(self, units: Tensor, numbers: Tensor | None = None) -> Tensor:
        """[row, unit] -> [row, out], without the bias."""
        directions = self.parts.directions
        if numbers is None and not units.requires_grad:  # most features are 0 on all of a batch's rows
            numbers = units.any(0).nonzero()[:, 0]
            units = units[:, numbers]
        if numbers is not None and len(numbers) < len(directions):
            directions = directions[numbers]
        if not len(directions):
            return units.new_zeros(len(units), directions.shape[1])
        return ops.linear(units, Linear(directions.T)).to(units.dtype)


def _of_neurons(weights: Weights, mlp: Mlp) -> Autoencoder:
    is_elementwise = mlp.activation != "solu" and not mlp.hidden_norm

    def encode(stream: Tensor, numbers: Tensor | None) -> Tensor:
        if numbers is None or not is_elementwise:
            return ops.neurons(mlp, stream)[:, slice(None) if numbers is None else numbers]

        def some(layer: Linear) -> Linear:
            return Linear(layer.weight[numbers], None if layer.bias is None else layer.bias[numbers])

        return ops.neurons(replace(mlp, up=some(mlp.up), gate=mlp.gate and some(mlp.gate)), stream)

    bias = torch.zeros_like(weights.final_norm.weight) if mlp.down.bias is None else mlp.down.bias
    return Autoencoder(
        encode, mlp.down.weight.T, bias, Hook.MLP_IN, Hook.MLP_RAW, False, False, is_elementwise
    )
