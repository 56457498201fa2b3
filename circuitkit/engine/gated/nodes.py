"""Circuits of nodes and units, as edits of the model's forward pass.

A gate says how far an output is live, from 0 to 1. For the rest, it is the replacement run's.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from circuitkit.circuits.shape import INPUT, members, set_of
from circuitkit.circuits.units import ERROR, UnitSite
from circuitkit.engine import dense
from circuitkit.engine.edits import Edit, Hook, Live, Step
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.lockstep import Pass
from circuitkit.engine.layout import RowSet
from circuitkit.engine.units.cross_layer import PassAhead
from circuitkit.engine.units.splitter import SiteGates, Splitter, UnitSources
from circuitkit.errors import InputError


@dataclass(frozen=True)
class NodeEdits:
    batch: GatedBatch
    rows: RowSet  # that the pass computes; all live ones, if there are units
    nodes: int  # those that are computed whole. The gates of the others are 0.
    gates: Tensor  # [selected, source]
    splitter: Splitter
    sites: Mapping[UnitSite, SiteGates]
    untouched: int = 0  # the nodes whose gates are known to be 1 at every token, which need no edit
    ahead: PassAhead = field(default_factory=PassAhead)

    def run(self) -> Pass:
        """Compute [live row, d_model]: what the logits read.

        The layers before the first live part are skipped.
        """
        shape, base = self.batch.model.shape, self.batch.base
        layers = [shape.nodes[node].layer for node in members(self.nodes & ~(1 << INPUT))]
        first = min([*layers, *(site.layer for site in self.sites)], default=shape.n_layers - 1)
        stream = base[first].attention_in[self.rows.at] + self.gates[:, INPUT, None] * self.batch.input_change
        for layer in range(first, shape.n_layers):
            yield layer
            others = base[layer] if len(self.rows) < self.batch.layout.n_rows else None
            step = Step(self.batch.layout, self.rows, list(self.of_layer(layer)), others)
            stream = dense.through_layer(self.batch.model, layer, stream, step)
        return stream

    def of_layer(self, layer: int) -> Iterator[Edit]:
        sites = {self.splitter.coders[site].parts.writes: site for site in self.sites if site.layer == layer}
        shape = self.batch.model.shape
        if Hook.Z in sites or set_of(shape.heads(layer)) & ~self.untouched:
            yield from self._of_heads(layer, sites.pop(Hook.Z, None))
        yield from self.batch.watching(layer, self.rows)
        if shape.has_mlp(layer) and (Hook.MLP_RAW in sites or not self.untouched >> shape.mlp(layer) & 1):
            yield self._of_mlp(layer, sites.pop(Hook.MLP_RAW, None))
        for hook, site in sites.items():
            yield Edit(layer, hook, self._splitting(site))

    def _towards(self, replaced: Tensor, gates: Tensor) -> Callable[[Live], Tensor]:
        return lambda live: torch.lerp(replaced[..., self.rows.at, :], live.value, gates)

    def _of_heads(self, layer: int, site: UnitSite | None) -> Iterator[Edit]:
        base, heads, at = self.batch.base[layer], self.batch.model.shape.heads(layer), self.rows.at
        gates = self.gates[:, heads.start : heads.stop].T[..., None]  # [head, selected, 1]

        def split(live: Live) -> Tensor:
            assert site
            side_by_side = live.value.transpose(0, 1).flatten(1)
            return base.attention.by_head(self._split(site, side_by_side, side_by_side))

        if not self.nodes & set_of(heads):
            yield Edit(
                layer,
                Hook.ATTENTION_OUT,
                lambda live: base.out[at] - base.mlp_out[at] - base.attention_in[at],
            )
        elif site:
            yield from (Edit(layer, Hook.Z, self._towards(base.raw_z, gates)), Edit(layer, Hook.Z, split))
        elif base.attention.post_norm:  # a replaced head bears on the divisor, and keeps its own output
            yield Edit(layer, Hook.Z_FOR_NORM, self._towards(base.raw_z, gates))
            yield Edit(layer, Hook.Z_NORMED, self._towards(base.z, gates))
        else:
            yield Edit(layer, Hook.Z, self._towards(base.z, gates))

    def _of_mlp(self, layer: int, site: UnitSite | None) -> Edit:
        """If the MLP is not computed whole, only its listed neurons or experts are."""
        node, replaced = self.batch.model.shape.mlp(layer), self.batch.base[layer].mlp_out
        is_whole = self.nodes >> node & 1
        if site:
            return Edit(
                layer,
                Hook.MLP_RAW,
                lambda live: self._split(site, live.read, live.value if is_whole else None),
            )
        if is_whole:
            return Edit(layer, Hook.MLP_OUT, self._towards(replaced, self.gates[:, node, None]))
        return Edit(layer, Hook.MLP_OUT, lambda live: replaced[self.rows.at])

    def _splitting(self, site: UnitSite) -> Callable[[Live], Tensor]:
        """An autoencoder reads the value itself, and a transcoder what the MLP reads."""
        parts = self.splitter.coders[site].parts
        return lambda live: self._split(
            site, live.value if parts.reads is parts.writes else live.read, live.value
        )

    def _split(self, site: UnitSite, read: Tensor, value: Tensor | None) -> Tensor:
        batch, gates = self.batch, self.sites[site]
        if batch.of_units is None:
            raise InputError(
                "this intervention has no replacement for neurons, experts or features. Use another."
            )
        if site.cross_layer_set:
            with_errors = (other for other, own in self.sites.items() if own.error is not None)
            gates = gates._replace(feeds_error=any(map(site.writes_to, with_errors)))
        sources = UnitSources(
            self.splitter,
            site,
            gates,
            batch.layout,
            batch.base[site.layer],
            batch.kept_units,
            batch.kept_ahead,
            self.ahead,
        )
        mixed = self.splitter.mixed(site, gates, read, value, batch.of_units(sources), self.ahead)
        if (covered := self.splitter.coders[site].covered(batch.layout)) is None:
            return mixed
        assert value is not None
        return torch.where(covered[self.rows.at], mixed, value)


def site_gates(
    site: UnitSite, numbers: Tensor, listed: Tensor, whole: Tensor | None, removed: bool
) -> SiteGates:
    """Build a site's gates from how far each of these units is `listed` [live row, unit].

    The error, if it is there, is the first.

    `whole` [live row, 1] is the gate of the MLP that they are the neurons of, if that is computed whole.
    """
    others = listed.new_ones(len(listed), 1) if removed and whole is None else whole
    if others is not None:
        listed = others * (1 - listed) if removed else others + listed * (1 - others)
    if site.directions and site.directions.standing_for == "whole site":
        return SiteGates(numbers[:0], listed[:, :0], None, listed.amin(1, keepdim=True))
    if site.dictionary and len(numbers) and int(numbers[0]) == ERROR:
        return SiteGates(numbers[1:], listed[:, 1:], listed[:, :1], others)
    return SiteGates(numbers, listed, None, others)
