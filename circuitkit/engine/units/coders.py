"""How the value at a site is split into units."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from circuitkit.circuits.units import Dictionary, UnitSite
from circuitkit.engine.edits import Hook
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.matmuls import Linear, linear
from circuitkit.engine.network import Activations, Mlp, Network
from circuitkit.engine.norms import normalize
from circuitkit.errors import InputError

# From what a site reads [row, in], and some units' numbers or None for all, to their values [row, unit].
Encode = Callable[[Tensor, Tensor | None], Tensor]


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
    def __init__(self, model: Network, site: UnitSite, load: Load) -> None:
        self.model, self.site, self.layer = model, site, model.layers[site.layer]
        if site.dictionary:
            self.parts = load(site.dictionary, model.device, model.dtype)
        else:
            self.parts = _of_neurons(model, self.layer.mlp)
        if site.width != len(self.parts.directions):
            raise InputError(
                f"`{site.name}` has {len(self.parts.directions):,} units, and not {site.width:,}."
            )
        if self.parts.is_before_norm and (model.coupled or self.layer.mlp.multiplier != 1):
            raise InputError(
                f"the dictionary at `{site.name}` was trained before this model's norm or multiplier on "
                "that output, and the site is after it. Use one that was trained on the stream."
            )

    def covered(self, layout: Layout) -> Tensor | None:
        """Return [row, 1]: whether the row's token and position are ones that the dictionary was trained on.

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
        """Return what the site reads in that run [row, in], and its value [row, out]."""
        attention, mlp, writes = self.layer.attention, self.layer.mlp, self.parts.writes
        if writes is Hook.EMBEDDED:
            value = run.attention_in[rows]
        elif writes is Hook.Z:
            value = run.raw_z[:, rows].transpose(0, 1).flatten(1)
        elif writes is Hook.ATTENTION_OUT:
            value = attention.output(run.z[:, rows])
        elif writes is Hook.MLP_RAW and (mlp.post_norm or mlp.multiplier != 1):
            value = mlp.raw(run.mlp_in[rows])
        else:
            value = (run.out if writes is Hook.STREAM else run.mlp_out)[rows]
        return value if self.parts.reads is writes else run.mlp_in[rows], value

    def units(self, read: Tensor, numbers: Tensor | None = None) -> Tensor:
        """Return the units' activations [row, unit].

        A transcoder or an MLP is given the stream that the MLP reads.
        """
        reads, norm = self.parts.reads, self.layer.mlp.norm
        if reads is Hook.MLP_SCALED:
            read = normalize(read, replace(norm, weight=torch.ones_like(norm.weight), bias=None))
        elif reads is Hook.MLP_NORMED:
            read = normalize(read, norm)
        elif reads is not Hook.Z:
            read = self.centred(read)
        return self.parts.encode(read, numbers).to(self.model.dtype)

    def centred(self, value: Tensor) -> Tensor:
        """Centre a value as the dictionary knows it.

        Only a model whose norms centre can have had its model centred.
        """
        is_centred = (
            self.parts.is_centred and self.model.final_norm.centre and self.parts.writes is not Hook.Z
        )
        return value - value.mean(-1, keepdim=True) if is_centred else value

    def decoded(self, units: Tensor, numbers: Tensor | None = None) -> Tensor:
        """Map [row, unit] to [row, out], without the bias."""
        directions = self.parts.directions
        if numbers is None and not units.requires_grad:  # most features are 0 on all of a batch's rows
            numbers = units.any(0).nonzero()[:, 0]
            units = units[:, numbers]
        if numbers is not None and len(numbers) < len(directions):
            directions = directions[numbers]
        if not len(directions):
            return units.new_zeros(len(units), directions.shape[1])
        return linear(units, Linear(directions.T)).to(units.dtype)


def _of_neurons(model: Network, mlp: Mlp) -> Autoencoder:
    bias = torch.zeros_like(model.final_norm.weight) if mlp.down.bias is None else mlp.down.bias
    hooks = Hook.MLP_IN, Hook.MLP_RAW
    return Autoencoder(mlp.neurons, mlp.down.weight.T, bias, *hooks, False, False, mlp.computes_neurons_apart)
