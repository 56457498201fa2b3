"""The gated pass over nodes and units. All readers read one stream, much as in the model's own pass."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.circuits.shape import INPUT, set_of
from circuitkit.circuits.units import ERROR, UnitSite
from circuitkit.engine import ops
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.units.coders import Hook
from circuitkit.engine.units.splitter import SiteGates, Splitter
from circuitkit.engine.weights import Weights


@dataclass(frozen=True)
class NodePass:
    weights: Weights
    batch: GatedBatch
    nodes: int  # those that are computed whole. The gates of the others are 0.
    gates: Tensor  # [live row, source]
    splitter: Splitter
    sites: Mapping[UnitSite, SiteGates]

    def final_stream(self) -> Tensor:
        """[live row, d_model]: what the logits read. A `change` is from the replacement run."""
        live, change = self._live, self.gates[:, INPUT, None] * self.batch.input_change
        if site := self._site(0, Hook.EMBEDDED):
            embedded = self.batch.base[0].attention_in[live]
            change = self._split(site, embedded + change) - embedded
        for layer, base in enumerate(self.batch.base):
            middle = change + self._attention(layer, base.attention_in[live] + change)
            change = middle + self._mlp(
                layer, base.mlp_in[live] + (change if self.weights.parallel else middle)
            )
            if site := self._site(layer, Hook.STREAM):
                change = self._split(site, base.out[live] + change) - base.out[live]
        return self.batch.base[-1].out[live] + change

    @property
    def _live(self) -> slice:
        return slice(self.batch.layout.n_live)

    def _site(self, layer: int, hook: Hook) -> UnitSite | None:
        coders = (self.splitter.coders[site] for site in self.sites if site.layer == layer)
        return next((coder.site for coder in coders if coder.parts.writes is hook), None)

    def _split(self, site: UnitSite, read: Tensor, value: Tensor | None = None) -> Tensor:
        """An autoencoder reads the `value` itself."""
        batch, gates, coder = self.batch, self.sites[site], self.splitter.coders[site]
        base, value = batch.base[site.layer], read if coder.parts.reads is coder.parts.writes else value
        stand_in = self.splitter.stand_in(site, gates, batch.replacer, batch.layout, base, batch.stand_ins)
        mixed = self.splitter.mixed(site, gates, read, value, stand_in)
        if (covered := coder.covered(batch.layout)) is None:
            return mixed
        assert value is not None
        return torch.where(covered[self._live], mixed, value)

    def _attention(self, layer: int, stream: Tensor) -> Tensor:
        """How its output differs from the replacement's."""
        attention, base, layout = (
            self.weights.layers[layer].attention,
            self.batch.base[layer],
            self.batch.layout,
        )
        heads, live = self.weights.shape.heads(layer), self._live
        if not self.nodes & set_of(heads):
            return stream.new_zeros(())
        gates = self.gates[:, heads.start : heads.stop].T[..., None]  # [head, live row, 1]
        qkv = torch.cat([ops.project_all(attention, stream), base.qkv[:, layout.n_live :]], dim=1)
        entries = torch.arange(len(qkv), device=qkv.device).view(3, -1)
        z = ops.attend(attention, qkv, entries, layout.rows(EVERYWHERE), layout)
        if site := self._site(layer, Hook.Z):
            side_by_side = torch.lerp(base.raw_z[:, live], z, gates).transpose(0, 1).flatten(1)
            z = self._split(site, side_by_side).unflatten(1, (len(heads), -1)).transpose(0, 1)
            gates = torch.ones_like(gates)
        if attention.post_norm:
            mixed = torch.lerp(base.raw_z[:, live], z, gates)
            z = z * ops.inverse_divisor(ops.sum_heads(attention, mixed), attention.post_norm)
        change = ops.with_gain(attention, ops.sum_heads(attention, gates * (z - base.z[:, live])))
        if site := self._site(layer, Hook.ATTENTION_OUT):
            _, replaced = self.splitter.coders[site].seen_in(base, live)
            return self._split(site, replaced + change) - replaced
        return change

    def _mlp(self, layer: int, stream: Tensor) -> Tensor:
        """How its output differs from the replacement's."""
        shape, mlp = self.weights.shape, self.weights.layers[layer].mlp
        out = replaced = self.batch.base[layer].mlp_out[self._live]
        is_whole = shape.mlps and self.nodes >> shape.mlp(layer) & 1
        raw = ops.raw_mlp(mlp, stream) if is_whole else None
        if site := self._site(layer, Hook.MLP_RAW):
            out = ops.after_mlp(mlp, self._split(site, stream, raw))
        elif raw is not None:
            out = torch.lerp(replaced, ops.after_mlp(mlp, raw), self.gates[:, shape.mlp(layer), None])
        if site := self._site(layer, Hook.MLP_OUT):
            is_transcoder = self.splitter.coders[site].parts.reads is not Hook.MLP_OUT
            out = self._split(site, stream if is_transcoder else out, out)
        return out - replaced


def site_gates(
    site: UnitSite, numbers: Tensor, listed: Tensor, whole: Tensor | None, removed: bool
) -> SiteGates:
    """From how far each of these units is `listed` [live row, unit]. The error, if it is there, is the first.

    `whole` [live row, 1] is the gate of the MLP that they are the neurons of, if that is computed whole.
    """
    others = listed.new_ones(len(listed), 1) if removed and whole is None else whole
    if others is not None:
        listed = others * (1 - listed) if removed else others + listed * (1 - others)
    if site.dictionary and len(numbers) and int(numbers[0]) == ERROR:
        return SiteGates(numbers[1:], listed[:, 1:], listed[:, :1], others)
    return SiteGates(numbers, listed, None, others)
