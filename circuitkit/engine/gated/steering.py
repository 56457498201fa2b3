"""Steering, as edits of the model's forward pass: each part of a circuit gains a multiple of its vector."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import set_of
from circuitkit.circuits.units import ERROR, UnitSite
from circuitkit.engine import dense
from circuitkit.engine.edits import Edit, Hook, Step
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.lockstep import Pass
from circuitkit.engine.layout import indices
from circuitkit.engine.units.cross_layer import Ahead
from circuitkit.engine.units.splitter import Splitter, listed_at


@dataclass(frozen=True)
class Steering:
    batch: GatedBatch  # its `base` has each head's and MLP's mean
    splitter: Splitter
    circuit: Circuit
    strength: float
    ahead: Ahead = field(default_factory=Ahead)

    def run(self) -> Pass:
        model, layout = self.batch.model, self.batch.layout
        stream, rows = model.with_positions(model.embed(layout.clean), layout), layout.all_rows()
        for layer in range(len(model.layers)):
            yield layer
            edits = [*self.batch.watching(layer, rows), *self._of_units(layer), *self._of_nodes(layer)]
            stream = dense.through_layer(model, layer, stream, Step(layout, rows, edits))
        return stream

    def _adding(self, layer: int, hook: Hook, vectors: Tensor) -> Edit:
        return Edit(layer, hook, lambda live: live.value + self.strength * vectors)

    def _where(self, node: int) -> Where:
        return self.circuit.places.get(node, EVERYWHERE) if self.circuit.nodes >> node & 1 else NOWHERE

    def _of_nodes(self, layer: int) -> Iterator[Edit]:
        shape, layout, listed = self.batch.model.shape, self.batch.layout, self.circuit.nodes
        if listed & set_of(shape.heads(layer)):
            means, marks = self.batch.base[layer], layout.marks([*map(self._where, shape.heads(layer))])
            hook = Hook.Z_NORMED if means.attention.post_norm else Hook.Z
            yield self._adding(layer, hook, marks.T[..., None] * means.z)
        if shape.has_mlp(layer) and listed >> shape.mlp(layer) & 1:
            marks = layout.marks([self._where(shape.mlp(layer))])
            yield self._adding(layer, Hook.MLP_OUT, marks * self.batch.base[layer].mlp_out)

    def _of_units(self, layer: int) -> Iterator[Edit]:
        for site, by_place in self.circuit.units.listed.items() if self.circuit.units else ():
            if site.layer == layer and (by_place or site.cross_layer_set):
                hook, vectors = self.splitter.coders[site].parts.writes, self._vectors(site)
                attention = self.batch.model.layers[layer].attention
                yield self._adding(layer, hook, attention.by_head(vectors) if hook is Hook.Z else vectors)

    def _vectors(self, site: UnitSite) -> Tensor:
        """Return [row, out]. An expert or an error has no weights to go by, and takes its mean."""
        assert self.circuit.units
        coder, layout = self.splitter.coders[site], self.batch.layout
        listed = self.circuit.units.numbers(site)
        marks = listed_at(self.circuit.units, site, layout).to(coder.model.dtype)
        if (covered := coder.covered(layout)) is not None:
            marks = marks * covered
        has_error = int(ERROR in listed)
        numbers, of_units = indices(listed[has_error:], layout.device), marks[:, has_error:]
        if not (site.is_mixture or has_error):
            return coder.decoded(of_units, numbers, self.ahead) / coder.scale
        value, decoded, units = self.splitter.means(positional=False).at(coder, layout, numbers)
        if site.is_mixture:
            return coder.written(units, of_units, numbers)
        mean_error = value - decoded - coder.parts.bias
        return coder.decoded(of_units, numbers, self.ahead) + marks[:, :1] * mean_error
