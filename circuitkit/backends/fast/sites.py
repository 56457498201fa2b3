"""The pass for maps: splice one site into a run, and compute only what comes after it.

That is the later layers, at that token and the later ones. Sites at one position go through each matmul
together, each joining at its own layer.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.positions import END
from circuitkit.circuits.sites import Site
from circuitkit.engine import dense, memory
from circuitkit.engine.batches import max_tokens
from circuitkit.engine.components import Activations
from circuitkit.engine.edits import Step
from circuitkit.engine.layout import Layout, RowSet
from circuitkit.engine.replacement import Replacer

if TYPE_CHECKING:
    from circuitkit.backends.fast.weights import Weights

MOST_TOGETHER = 12


class TwoRuns(NamedTuple):
    layout: Layout
    own: list[Activations]  # the one that the model is on
    other: list[Activations]  # the one that sites are taken from


class SiteRunner:
    def __init__(self, weights: "Weights", sites: Sequence[Site]) -> None:
        self.weights, self.sites = weights, sites
        self.floats_a_row = memory.site_floats(weights.sizes, MOST_TOGETHER)

    def prepare(self, layout: Layout, replacer: Replacer) -> TwoRuns:
        own = dense.forward(self.weights, self.weights.embed(layout.clean), layout)
        return TwoRuns(layout, list(own), list(replacer.run(self.weights, layout).layers))

    def last_streams(self, batch: TwoRuns, n_circuits: int) -> Iterator[Tensor]:
        for where, alike in groupby(self.sites[:n_circuits], lambda site: site.where):
            sites, rows = list(alike), batch.layout.rows_from(where)
            n_rows = min(max_tokens(self.weights), 2 * batch.layout.n_rows)  # that the budget allows for
            at_once = max(1, min(MOST_TOGETHER, n_rows // len(rows)))
            for start in range(0, len(sites), at_once):
                yield self._spliced(batch, sites[start : start + at_once], rows)

    def _spliced(self, runs: TwoRuns, sites: Sequence[Site], rows: RowSet) -> Tensor:
        """Return the last streams [site, example, d_model], each with its site spliced."""
        layout, n_layers = runs.layout, len(self.weights.layers)
        streams = runs.own[0].out.new_empty(0, len(rows), self.weights.d_model)  # [site, selected, d_model]
        for layer in range(min(site.layer for site in sites), n_layers):
            after = layout.rows(END) if layer == n_layers - 1 else rows
            parts = [self._layer(runs, layer, streams, rows, after)] if len(streams) else []
            if joining := [site for site in sites if site.layer == layer]:
                parts.append(self._first_layer(runs, joining, after))
            streams = torch.cat(parts)
        joined = sorted(range(len(sites)), key=lambda number: sites[number].layer)
        return torch.stack([streams[joined.index(n), layout.last_among_ends] for n in range(len(sites))])

    def _first_layer(self, runs: TwoRuns, sites: Sequence[Site], rows: RowSet) -> Tensor:
        """Return [site, selected, d_model]: the stream after the layer that these sites are in."""
        weights, layer = self.weights, sites[0].layer
        own, other = runs.own[layer], runs.other[layer]
        here = torch.isin(rows.numbers, runs.layout.rows(sites[0].where).numbers)[:, None]
        changes, of_heads = [], []
        for number, site in enumerate(sites):
            if site.node is None:
                changes.append(other.out[rows.at] - own.out[rows.at])
            elif not weights.shape.is_head(site.node):
                changes.append(other.mlp_out[rows.at] - own.mlp_out[rows.at])
            else:
                changes.append(self._head_change(own, other, site.node, rows))
                of_heads.append(number)
        change = torch.stack(changes) * here
        streams = own.out[rows.at] + change
        if of_heads and not weights.parallel:
            streams[of_heads] += (
                self._mlp(layer, own.mlp_in[rows.at] + change[of_heads]) - own.mlp_out[rows.at]
            )
        return streams

    def _head_change(self, own: Activations, other: Activations, node: int, rows: RowSet) -> Tensor:
        """Return the change [selected, d_model] to all that the layer's heads write."""
        described = self.weights.shape.nodes[node]
        attention, head = self.weights.layers[described.layer].attention, described.head
        if attention.post_norm is None:
            change = (other.z[head] - own.z[head])[rows.at]
            return change @ attention.w_out[head].to(change.dtype)
        raw_z = own.raw_z[:, rows.at].clone()
        raw_z[head] = other.raw_z[head, rows.at]
        z = raw_z * attention.inverse_divisor(raw_z)
        z[head] = other.z[head, rows.at]
        return attention.with_gain(attention.sum_heads(z - own.z[:, rows.at]))

    def _layer(self, runs: TwoRuns, layer: int, streams: Tensor, rows: RowSet, after: RowSet) -> Tensor:
        """Go from the streams before a layer, at `rows`, to those after it, at some of those rows."""
        attention, n_sites = self.weights.layers[layer].attention, len(streams)
        table = runs.own[layer].qkv[:, None].repeat(1, n_sites, 1, 1)  # [3 * head, site, row, d_head]
        table[:, :, rows.at] = attention.project_all(streams.flatten(0, 1)).unflatten(1, (n_sites, -1))
        entries = torch.arange(len(table) * n_sites, device=table.device).view(3, -1)
        z = attention.attend_entries(table.flatten(0, 1), entries, after, runs.layout)
        by_head = z.unflatten(0, (-1, n_sites)).flatten(1, 2)
        out = attention.output(by_head, Step(runs.layout, after))
        if after is not rows:
            streams = streams[:, torch.searchsorted(rows.numbers, after.numbers)]
        middle = streams + out.view_as(streams)
        return middle + self._mlp(layer, streams if self.weights.parallel else middle)

    def _mlp(self, layer: int, streams: Tensor) -> Tensor:
        return self.weights.layers[layer].mlp.output(streams.flatten(0, 1)).view_as(streams)
