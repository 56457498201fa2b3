"""How the value at a site is split into units."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from circuitkit.circuits.units import EMBEDDING_SITE, Dictionary, UnitSite
from circuitkit.engine.components import Activations, DenseMlp, Mixture
from circuitkit.engine.edits import Hook
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.matmuls import Linear, linear
from circuitkit.engine.network import Network
from circuitkit.engine.norms import normalize
from circuitkit.engine.units.cross_layer import Ahead
from circuitkit.errors import InputError

# From what a site reads [row, in], and some units' numbers or None for all, to their values [row, unit].
Encode = Callable[[Tensor, Tensor | None], Tensor]
# What a direction's site reads and writes, by its name or its letter.
_DIRECTION_HOOKS = {
    EMBEDDING_SITE: (Hook.EMBEDDED, Hook.EMBEDDED),
    "r": (Hook.STREAM, Hook.STREAM),
    "a": (Hook.Z, Hook.Z),
    "m": (Hook.MLP_IN, Hook.MLP_RAW),
}
DEPENDENT = 1e-8  # rows that differ by less than the root of this are one direction, since float32 rounds
DECODER_FLOATS = 1 << 24  # of a cross-layer transcoder, that are read at once


@dataclass(frozen=True)
class Autoencoder:
    """A dictionary, as the engine takes it."""

    encode: Encode
    directions: Callable[[Tensor | None], Tensor]  # [feature, out], of these features or of all
    bias: Tensor  # [out]
    reads: Hook
    writes: Hook
    is_centred: bool  # whether it was trained on a stream with its mean over d_model taken out
    is_before_norm: bool  # whether it was trained on a module's own output, before any norm after it
    is_elementwise: bool  # whether a feature can be computed without the others
    positions: range | None = None  # that it was trained on; None for all
    # Whether `MLP_SCALED` comes after the weight of a norm that centres, as it does in TransformerLens 2.
    is_after_layer_norm: bool = False


Load = Callable[[Dictionary, torch.device, torch.dtype], Autoencoder]


def no_dictionaries(dictionary: Dictionary, device: torch.device, dtype: torch.dtype) -> Autoencoder:
    raise ValueError("This session has no way to load a dictionary.")


def rows_of(matrix: Tensor, numbers: Tensor | None) -> Tensor:
    return matrix if numbers is None else matrix[numbers]


def coder_of(model: Network, site: UnitSite, load: Load) -> "Coder":
    mlp = model.layers[site.layer].mlp
    if site.dictionary:
        kind = CrossLayerCoder if site.cross_layer_set else Coder
        return kind(model, site, load(site.dictionary, model.device, model.dtype))
    if site.directions:
        return DirectionCoder(model, site, torch.from_numpy(site.directions.rows.copy()))
    if isinstance(mlp, Mixture):
        return ExpertCoder(model, site, _of_experts(model, site, mlp))
    assert isinstance(mlp, DenseMlp)
    return Coder(model, site, _of_neurons(model, mlp))


class Coder:
    """A unit's value is a number, which multiplies the unit's direction."""

    scale = 1.0  # the model's own value at the site, over the engine's

    def __init__(self, model: Network, site: UnitSite, parts: Autoencoder) -> None:
        self.model, self.site, self.layer, self.parts = model, site, model.layers[site.layer], parts
        if self.parts.is_before_norm and (
            model.coupled or self.layer.attention.multiplier != 1 or self.layer.mlp.multiplier != 1
        ):
            raise InputError(
                f"the dictionary at `{site.name}` was trained before this model's norm or multiplier on "
                "that output, and the site is after it. Use one that was trained on the stream."
            )
        if site.dictionary and model.scale(site.layer) != 1:
            raise InputError(
                f"this model rescales its whole stream after each layer, which the dictionary at "
                f"`{site.name}` cannot follow here. Use neurons or experts."
            )

    @property
    def unit_shape(self) -> tuple[int, ...]:
        """Return the shape of one unit's value at one token."""
        return ()

    @property
    def unit_size(self) -> int:
        return math.prod(self.unit_shape)

    @property
    def n_values(self) -> int:
        """Count the values of all its units at one token."""
        return self.site.width * self.unit_size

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
        elif writes is Hook.MLP_RAW and not mlp.raw_is_output:
            value = mlp.raw(run.mlp_in[rows])
        else:
            value = (run.out if writes is Hook.STREAM else run.mlp_out)[rows]
        return self.read_in(run, value, rows), value

    def read_in(self, run: Activations, value: Tensor, rows: slice) -> Tensor:
        """An autoencoder reads the value itself, and all else what the MLP reads."""
        return value if self.parts.reads is self.parts.writes else run.mlp_in[rows]

    def units(self, read: Tensor, numbers: Tensor | None = None) -> Tensor:
        """Return the units' activations [row, unit].

        A transcoder or an MLP is given the stream that the MLP reads.
        """
        reads, norm = self.parts.reads, self.layer.mlp.norm
        if reads is Hook.MLP_SCALED and not (self.parts.is_after_layer_norm and norm.centre):
            read = normalize(read, replace(norm, weight=torch.ones_like(norm.weight), bias=None))
        elif reads in (Hook.MLP_SCALED, Hook.MLP_NORMED):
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

    def decoded(self, units: Tensor, numbers: Tensor | None = None, ahead: Ahead | None = None) -> Tensor:
        """Map [row, unit] to [row, out], without the bias. Only features that cross layers use `ahead`."""
        if numbers is None and not units.requires_grad:  # most features are 0 on all of a batch's rows
            numbers = units.any(0).nonzero()[:, 0]
            units = units[:, numbers]
        if not units.shape[1]:
            return units.new_zeros(len(units), len(self.parts.bias))
        directions = self.parts.directions(numbers if units.shape[1] < self.site.width else None)
        return linear(units, Linear(directions.T)).to(units.dtype)

    def written(self, changes: Tensor, gates: Tensor, numbers: Tensor, ahead: Ahead | None = None) -> Tensor:
        """Return [row, out]: what these units write, if each changes as far as its gate [row, unit] says."""
        return self.decoded(changes * gates, numbers, ahead)

    def effects(self, changes: Tensor, gradient: Tensor) -> Tensor:
        """Return [row, unit]: each unit's change times the gradient [row, out] at the site."""
        return changes * linear(gradient, Linear(self.parts.directions(None)))


class CrossLayerCoder(Coder):
    """A feature has a direction for its own layer's MLP output, and one for each later layer's.

    So its `directions`, and the gradient that `effects` takes, have those layers side by side.
    """

    def decoded(self, units: Tensor, numbers: Tensor | None = None, ahead: Ahead | None = None) -> Tensor:
        """Return what is written to this layer, by these features and by those of earlier layers."""
        assert ahead is not None
        d_model, written = len(self.parts.bias), None
        for columns in self._pieces(units):
            part = units[:, columns] @ self.parts.directions(columns if numbers is None else numbers[columns])
            written = part if written is None else written + part
        by_layer = None if written is None else written.unflatten(1, (-1, d_model))
        total = ahead.arriving(self.site.cross_layer_set, by_layer)
        return units.new_zeros(len(units), d_model) if total is None else total

    def effects(self, changes: Tensor, gradient: Tensor) -> Tensor:
        effects = torch.zeros_like(changes)
        for columns in self._pieces(changes):
            effects[:, columns] = changes[:, columns] * (gradient @ self.parts.directions(columns).T)
        return effects

    def _pieces(self, units: Tensor) -> list[Tensor]:
        """Return the columns whose directions must be read, a few at a time. Most are 0 on all rows."""
        assert self.site.dictionary
        is_needed = units.any(0) | units.requires_grad
        step = max(1, DECODER_FLOATS // (self.site.dictionary.n_written * len(self.parts.bias)))
        return [columns for columns in is_needed.nonzero()[:, 0].split(step) if len(columns)]


class ExpertCoder(Coder):
    """An expert's value is a vector: its weighted output. So its `units` are [row, expert, d_model].

    Its `directions` [expert, 2] say which half of the mixture's raw value each expert adds to.
    """

    @property
    def unit_shape(self) -> tuple[int, ...]:
        return (self.model.d_model,)

    def decoded(self, units: Tensor, numbers: Tensor | None = None, ahead: Ahead | None = None) -> Tensor:
        return (self.parts.directions(numbers).T @ units).flatten(1)

    def written(self, changes: Tensor, gates: Tensor, numbers: Tensor, ahead: Ahead | None = None) -> Tensor:
        return self.decoded(changes * gates[..., None], numbers)

    def effects(self, changes: Tensor, gradient: Tensor) -> Tensor:
        return (changes @ gradient.unflatten(1, (2, -1)).mT * self.parts.directions(None)).sum(2)


class DirectionCoder(Coder):
    """A direction's value is its dot product with the stream, an MLP's neurons, or the heads side by side."""

    def __init__(self, model: Network, site: UnitSite, rows: Tensor) -> None:
        self.model, self.site, self.layer = model, site, model.layers[site.layer]
        rows = rows.to(model.device, model.dtype)
        if site.directions and site.directions.standing_for == "read part":
            reader = self._reader()
            rows = rows @ torch.linalg.pinv(reader) @ reader
        self._rows, self._inverses = rows, dict[tuple[bool, ...], Tensor]()
        reads, writes = _DIRECTION_HOOKS.get(site.name) or _DIRECTION_HOOKS[site.name[0]]
        if site.name.startswith("r"):
            self.scale = model.scale(int(site.name[1:]) + 1)
        outputs = rows @ self._reader().T if writes is Hook.MLP_RAW else rows

        def encode(read: Tensor, numbers: Tensor | None) -> Tensor:
            return self.coordinates(read) @ rows_of(rows, numbers).T

        bias = torch.zeros_like(outputs[0])
        parts = Autoencoder(encode, partial(rows_of, outputs), bias, reads, writes, False, False, True)
        super().__init__(model, site, parts)

    def _reader(self) -> Tensor:
        """Return [d_model, width]: the matrix through which the model reads the neurons or the heads."""
        if self.site.name.startswith("a"):
            return self.layer.attention.w_out.flatten(0, 1).T.to(self.model.dtype)
        assert isinstance(self.layer.mlp, DenseMlp)
        return self.layer.mlp.down.weight.to(self.model.dtype)

    def coordinates(self, read: Tensor) -> Tensor:
        """Map what the site reads to [row, width]: the values that its directions lie in."""
        if self.site.name.startswith("m") and isinstance(mlp := self.layer.mlp, DenseMlp):
            return mlp.neurons(read).to(read.dtype)
        return read

    def written(self, changes: Tensor, gates: Tensor, numbers: Tensor, ahead: Ahead | None = None) -> Tensor:
        """The rows that change at a token need not be orthogonal. The value moves within their span."""
        patterns, which = (gates != 0).cpu().unique(dim=0, return_inverse=True)
        moved, which, steps = changes * gates, which.to(gates.device), torch.zeros_like(gates)
        for number, pattern in enumerate(patterns):
            if pattern.any():
                among_all = torch.zeros(self.site.width, dtype=torch.bool)
                among_all[numbers.cpu()[pattern]] = True
                inverse = self._inverse(tuple(among_all.tolist()))[numbers][:, numbers]
                steps = steps + (which == number)[:, None] * (moved @ inverse)
        return self.decoded(steps, numbers)

    def _inverse(self, chosen: tuple[bool, ...]) -> Tensor:
        """Return the pseudoinverse of the chosen rows' dot products, with zeros for the other rows."""
        if chosen not in self._inverses:
            rows = self._rows.cpu().double()
            scales = torch.tensor(chosen) / rows.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
            units = rows * scales[:, None]
            inverse = torch.linalg.pinv(units @ units.T, rtol=DEPENDENT, hermitian=True)
            self._inverses[chosen] = (scales[:, None] * inverse * scales).to(self._rows)
        return self._inverses[chosen]


def _of_neurons(model: Network, mlp: DenseMlp) -> Autoencoder:
    down, hooks = mlp.down, (Hook.MLP_IN, Hook.MLP_RAW)
    bias = torch.zeros_like(model.final_norm.weight) if down.bias is None else down.bias
    return Autoencoder(
        mlp.neurons,
        lambda numbers: rows_of(mlp.down.weight.T, numbers),
        bias,
        *hooks,
        False,
        False,
        mlp.computes_neurons_apart,
    )


def _of_experts(model: Network, site: UnitSite, mlp: Mixture) -> Autoencoder:
    like = model.final_norm.weight
    is_shared = torch.arange(site.width, device=like.device) >= site.n_alike
    halves = torch.stack([~is_shared, is_shared], dim=1).to(like.dtype)
    bias = like.new_zeros(2 * len(like))
    return Autoencoder(
        mlp.experts, partial(rows_of, halves), bias, Hook.MLP_IN, Hook.MLP_RAW, False, False, True
    )
