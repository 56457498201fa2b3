"""A circuit as gates of 0 and 1."""

from collections.abc import Iterator, Sequence

import numpy
import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import END, EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import INPUT, members
from circuitkit.circuits.units import Units, UnitSite
from circuitkit.engine import memory
from circuitkit.engine.gated import edges
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.nodes import NodePass, site_gates
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import SiteGates, Splitter
from circuitkit.engine.weights import Weights


class GatedCircuit:
    def __init__(self, splitter: Splitter, circuit: Circuit, output: Where = END) -> None:
        self.weights, self.splitter, self.circuit = splitter.weights, splitter, circuit
        self.wiring = None if circuit.edges is None else edges.Wiring(self.weights, circuit, output)

    def floats_a_row(self, length: int) -> int:
        """With gradients."""
        n_wired = self.circuit.n_nodes if self.wiring else 0
        return memory.gated_floats(self.weights.sizes, length, n_wired) + self.splitter.floats_with_gradients

    def final_stream(self, batch: GatedBatch) -> Tensor:
        """[live row, d_model]"""
        weights, circuit, layout = self.weights, self.circuit, batch.layout
        if self.wiring:
            places = [circuit.edge_places.get(edge, EVERYWHERE) for edge in circuit.edge_list()]
            return edges.final_stream(weights, self.wiring, batch, layout.marks(places).to(weights.dtype))
        nodes, gates = node_gates(weights, circuit, layout)
        sites = {}
        if units := circuit.units:
            for site in units.listed:
                sites[site] = self._site_gates(units, site, layout, whole_gate(weights, site, nodes, gates))
        return NodePass(weights, batch, nodes, gates, self.splitter, sites).final_stream()

    def _site_gates(self, units: Units, site: UnitSite, layout: Layout, whole: Tensor | None) -> SiteGates:
        numbers, device = units.numbers(site), self.weights.device
        listed = layout.marks([NOWHERE]).repeat(1, len(numbers))
        for where, some in units.listed[site].items():
            listed[:, indices(numpy.searchsorted(numbers, some), device)] |= layout.marks([where])
        return site_gates(site, indices(numbers, device), listed.to(self.weights.dtype), whole, units.removed)


def node_gates(weights: Weights, circuit: Circuit, layout: Layout) -> tuple[int, Tensor]:
    """The nodes to compute whole, and [live row, source]. A dictionary brings the nodes that it splits."""
    places = {node: circuit.places.get(node, EVERYWHERE) for node in members(circuit.nodes | 1 << INPUT)}
    if units := circuit.units:
        for site in (site for site in units.listed if site.dictionary or units.removed):
            for node in members(site.nodes(weights.shape)):
                places[node] = places.get(node, NOWHERE) if units.removed else EVERYWHERE
    gates = layout.marks([places.get(node, NOWHERE) for node in range(weights.shape.logits)])
    return sum(1 << node for node in places), gates.to(weights.dtype)


def whole_gate(weights: Weights, site: UnitSite, nodes: int, gates: Tensor) -> Tensor | None:
    """[live row, 1]: of the MLP of a site of neurons, if that is computed whole."""
    mlp = weights.shape.mlp(site.layer)
    return None if site.dictionary or not nodes >> mlp & 1 else gates[:, mlp, None]


class GatedRunner:
    """For scoring circuits that have edges at positions, or units."""

    def __init__(self, splitter: Splitter, circuits: Sequence[Circuit]) -> None:
        self.splitter, self.circuits, sizes = splitter, circuits, splitter.weights.sizes
        n_wired = max(0 if circuit.edges is None else circuit.n_nodes for circuit in circuits)
        self.floats_a_row = memory.run_floats(sizes) + splitter.floats_a_row
        self.floats_a_row += memory.pool_floats(sizes, n_wired, 6 * sizes.shape.n_heads * bool(n_wired))
        self.floats_a_row += 2 * max(0 if circuit.edges is None else circuit.n_edges for circuit in circuits)

    def prepare(self, layout: Layout, replacer: Replacer) -> GatedBatch:
        return GatedBatch.of(self.splitter.weights, layout, replacer)

    def last_streams(self, batch: GatedBatch, n_circuits: int) -> Iterator[Tensor]:
        for circuit in self.circuits[:n_circuits]:
            yield GatedCircuit(self.splitter, circuit).final_stream(batch)[None, batch.layout.last]

    def every_stream(self, layout: Layout, replacer: Replacer) -> Tensor:
        """[row, d_model], of its one circuit."""
        batch = self.prepare(layout, replacer)
        live = GatedCircuit(self.splitter, self.circuits[0], EVERYWHERE).final_stream(batch)
        return torch.cat([live, batch.base[-1].out[layout.n_live :]])
