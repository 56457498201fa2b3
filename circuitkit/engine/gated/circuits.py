"""A circuit as gates of 0 and 1."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy
import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import END, EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import INPUT, members
from circuitkit.circuits.sites import Site
from circuitkit.circuits.units import Units, UnitSite
from circuitkit.engine import dense, memory
from circuitkit.engine.edits import Edit, Hook, Step
from circuitkit.engine.gated import edges
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.nodes import NodeEdits, site_gates
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import SiteGates, Splitter


class GatedCircuit:
    """What is live of a circuit, or the site of a map at which the stream is replaced."""

    def __init__(self, splitter: Splitter, circuit: Circuit, output: Where = END) -> None:
        self.model, self.splitter, self.circuit = splitter.model, splitter, circuit
        self.wiring = None if circuit.edges is None else edges.Wiring(self.model, circuit, output)

    def floats_a_row(self, length: int) -> int:
        """Estimate its memory with gradients."""
        n_wired = self.circuit.n_nodes if self.wiring else 0
        return memory.gated_floats(self.model.sizes, length, n_wired) + self.splitter.floats_with_gradients

    def final_stream(self, batch: GatedBatch) -> Tensor:
        """Return what the logits read [live row, d_model]."""
        model, circuit, layout = self.model, self.circuit, batch.layout
        if self.wiring:
            places = [circuit.edge_places.get(edge, EVERYWHERE) for edge in circuit.edge_list()]
            return edges.final_stream(self.wiring, batch, layout.marks(places).to(model.dtype))
        nodes, gates = node_gates(model, circuit, layout)
        sites = {}
        if units := circuit.units:
            for site in units.listed:
                sites[site] = self._site_gates(units, site, layout, whole_gate(model, site, nodes, gates))
        return NodeEdits(batch, layout.rows(EVERYWHERE), nodes, gates, self.splitter, sites).final_stream()

    def final_stream_from_own_run(self, batch: GatedBatch, first: int, where: Where) -> Tensor:
        """Return what the logits read [live row, d_model], if nothing is replaced before the layer `first`,
        or outside `where`.
        """
        layout, own, rows = batch.layout, batch.own, batch.layout.rows_from(where)
        nodes, gates = node_gates(self.model, self.circuit, layout)
        of_nodes, stream = (
            NodeEdits(batch, rows, nodes, gates[rows.at], self.splitter, {}),
            own[first].attention_in[rows.at],
        )
        for layer in range(first, len(own)):
            if not isinstance(self.circuit, Site):
                edits = list(of_nodes.of_layer(layer))
            else:
                edits = [Edit(layer, Hook.STREAM, lambda live: batch.base[first].out[rows.at], where)] * (
                    layer == first
                )
            stream = dense.through_layer(self.model, layer, stream, Step(layout, rows, edits, own[layer]))
        return own[-1].out[: layout.n_live].index_copy(0, rows.numbers, stream)

    def _site_gates(self, units: Units, site: UnitSite, layout: Layout, whole: Tensor | None) -> SiteGates:
        numbers, device = units.numbers(site), self.model.device
        listed = layout.marks([NOWHERE]).repeat(1, len(numbers))
        for where, some in units.listed[site].items():
            listed[:, indices(numpy.searchsorted(numbers, some), device)] |= layout.marks([where])
        return site_gates(site, indices(numbers, device), listed.to(self.model.dtype), whole, units.removed)


def node_gates(model: Network, circuit: Circuit, layout: Layout) -> tuple[int, Tensor]:
    """Return the nodes to compute whole, and [live row, source].

    A dictionary brings the nodes that it splits.
    """
    places = {node: circuit.places.get(node, EVERYWHERE) for node in members(circuit.nodes | 1 << INPUT)}
    if units := circuit.units:
        for site in (site for site in units.listed if site.dictionary or units.removed):
            for node in members(site.nodes(model.shape)):
                places[node] = places.get(node, NOWHERE) if units.removed else EVERYWHERE
    gates = layout.marks([places.get(node, NOWHERE) for node in range(model.shape.logits)])
    return sum(1 << node for node in places), gates.to(model.dtype)


def whole_gate(model: Network, site: UnitSite, nodes: int, gates: Tensor) -> Tensor | None:
    """Return the gate [live row, 1] of the MLP of a site of neurons, if that is computed whole."""
    mlp = model.shape.mlp(site.layer)
    return None if site.dictionary or not nodes >> mlp & 1 else gates[:, mlp, None]


def first_change(circuit: Circuit) -> tuple[int, Where] | None:
    """Return the first layer and the positions that a live circuit replaces, if that spares any work."""
    if isinstance(circuit, Site):
        return circuit.layer, circuit.where
    shape = circuit.shape
    if circuit.edges is not None or circuit.units:
        return None
    replaced = {node: ~where for node, where in circuit.places.items()}
    replaced |= {node: EVERYWHERE for node in range(1, shape.logits) if not circuit.nodes >> node & 1}
    first = min((shape.nodes[node].layer for node in replaced), default=shape.n_layers - 1)
    where = reduce(Where.covering, replaced.values(), NOWHERE)
    return None if first == 0 and (where == EVERYWHERE or where.inverted) else (first, where)


class GatedRunner:
    """It scores any circuit on any back end, one at a time."""

    def __init__(self, splitter: Splitter, circuits: Sequence[Circuit]) -> None:
        self.splitter, self.circuits, sizes = splitter, circuits, splitter.model.sizes
        # The unmodified run pays only if several circuits start from it. A site of the stream needs it.
        is_shared = len(circuits) > 1 or isinstance(circuits[0], Site)
        self._starts = [first_change(circuit) if is_shared else None for circuit in circuits]
        n_wired = max(0 if circuit.edges is None else circuit.n_nodes for circuit in circuits)
        self.floats_a_row = (1 + any(self._starts)) * memory.run_floats(sizes) + splitter.floats_a_row
        self.floats_a_row += memory.pool_floats(sizes, n_wired, 6 * sizes.shape.n_heads * bool(n_wired))
        self.floats_a_row += 2 * max(0 if circuit.edges is None else circuit.n_edges for circuit in circuits)

    def prepare(self, layout: Layout, replacer: Replacer) -> GatedBatch:
        return GatedBatch.of(self.splitter.model, layout, replacer)

    def last_streams(self, batch: GatedBatch, n_circuits: int) -> Iterator[Tensor]:
        for circuit, start in zip(self.circuits[:n_circuits], self._starts, strict=False):
            gated = GatedCircuit(self.splitter, circuit)
            stream = gated.final_stream_from_own_run(batch, *start) if start else gated.final_stream(batch)
            yield stream[None, batch.layout.last]

    def every_stream(self, layout: Layout, replacer: Replacer) -> Tensor:
        """Return the last stream [row, d_model] of its one circuit, at every token."""
        batch = self.prepare(layout, replacer)
        live = GatedCircuit(self.splitter, self.circuits[0], EVERYWHERE).final_stream(batch)
        return torch.cat([live, batch.base[-1].out[layout.n_live :]])
