"""A circuit as gates of 0 and 1."""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.needed import stages
from circuitkit.circuits.positions import END, EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import INPUT, members, set_of
from circuitkit.circuits.sites import Site
from circuitkit.circuits.units import Units, UnitSite
from circuitkit.engine import dense, memory
from circuitkit.engine.edits import Edit, Hook, Step
from circuitkit.engine.gated import edges
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.lockstep import Pass, finished, in_lockstep
from circuitkit.engine.gated.nodes import NodeEdits, site_gates
from circuitkit.engine.gated.steering import Steering
from circuitkit.engine.gated.wiring import Wiring, wired
from circuitkit.engine.layout import Layout, RowSet, indices
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import SiteGates, Splitter, listed_at

# In lockstep, so many circuits go together, as long as they hold no more than so many whole runs do.
MOST_AT_ONCE, MOST_RUNS = 32, 8


class GatedCircuit:
    """What is live of a circuit, or the site of a map at which the stream is replaced."""

    def __init__(self, splitter: Splitter, circuit: Circuit, output: Where = END) -> None:
        self.model, self.splitter, self.circuit = splitter.model, splitter, circuit
        self.wiring: Wiring | None = None
        if circuit.edges is not None:
            self.wiring, self._places = wired(self.model, circuit, output)

    def floats_a_row(self, length: int) -> int:
        """Estimate its memory with gradients."""
        of_edges = self.wiring.floats_a_row if self.wiring else 0
        return memory.gated_floats(self.model.sizes, length) + of_edges + self.splitter.floats_with_gradients

    def final_stream(self, batch: GatedBatch) -> Tensor:
        """Return what the logits read [live row, d_model]."""
        return finished(self.run(batch))

    def run(self, batch: GatedBatch) -> Pass:
        circuit, layout = self.circuit, batch.layout
        if batch.strength is not None:
            return Steering(batch, self.splitter, circuit, batch.strength).run()
        if not self.wiring:
            return self._edits(batch, layout.rows(EVERYWHERE)).run()
        return edges.run(self.wiring, batch, layout.marks(self._places).to(self.model.dtype))

    def run_from_own(self, batch: GatedBatch, first: int, where: Where) -> Pass:
        """Start from the unmodified run, if nothing is replaced before layer `first` or outside `where`."""
        layout, own, rows = batch.layout, batch.own, batch.layout.rows_from(where)
        of_nodes, stream = self._edits(batch, rows), own[first].attention_in[rows.at]
        for layer in range(first, len(own)):
            yield layer
            if not isinstance(self.circuit, Site):
                edits = list(of_nodes.of_layer(layer))
            elif layer == first:
                edits = [Edit(layer, Hook.STREAM, lambda live: batch.base[first].out[rows.at], where)]
            else:
                edits = []
            stream = dense.through_layer(self.model, layer, stream, Step(layout, rows, edits, own[layer]))
        return own[-1].out[: layout.n_live].index_copy(0, rows.numbers, stream)

    def _edits(self, batch: GatedBatch, rows: RowSet) -> NodeEdits:
        model, layout, sites = self.model, batch.layout, {}
        nodes, gates = node_gates(model, self.circuit, layout)
        if units := self.circuit.units:
            for site in units.listed:
                sites[site] = self._site_gates(units, site, layout, whole_gate(model, site, nodes, gates))
        untouched = self.circuit.nodes & ~set_of(self.circuit.places)
        return NodeEdits(batch, rows, nodes, gates[rows.at], self.splitter, sites, untouched)

    def _site_gates(self, units: Units, site: UnitSite, layout: Layout, whole: Tensor | None) -> SiteGates:
        numbers, listed = indices(units.numbers(site), layout.device), listed_at(units, site, layout)
        return site_gates(site, numbers, listed.to(self.model.dtype), whole, units.removed)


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
    """Return the gate [live row, 1] of the MLP of a site of neurons or experts, if that is computed whole."""
    if site.dictionary or not site.name.startswith("m"):
        return None
    mlp = model.shape.mlp(site.layer)
    return gates[:, mlp, None] if nodes >> mlp & 1 else None


def first_change(circuit: Circuit) -> tuple[int, Where] | None:
    """Return the first layer and the positions that a live circuit replaces, if that spares any work."""
    if isinstance(circuit, Site):
        return circuit.layer, circuit.where
    shape = circuit.shape
    if circuit.edges is not None or (circuit.units and not circuit.units.removed):
        return None
    replaced = {node: ~where for node, where in circuit.places.items()}
    replaced |= {node: EVERYWHERE for node in range(1, shape.logits) if not circuit.nodes >> node & 1}
    of_units = [site.layer for site in circuit.units.listed] if circuit.units else []
    first = min([*(shape.nodes[node].layer for node in replaced), *of_units], default=shape.n_layers - 1)
    where = reduce(Where.covering, replaced.values(), EVERYWHERE if of_units else NOWHERE)
    return None if first == 0 and (where == EVERYWHERE or where.inverted) else (first, where)


class GatedRunner:
    """It scores any circuit on any back end: one at a time or, on an offloaded model, in lockstep."""

    def __init__(self, splitter: Splitter, circuits: Sequence[Circuit]) -> None:
        self.splitter, self.circuits, sizes = splitter, circuits, splitter.model.sizes
        # The unmodified run pays only if several circuits start from it. A site of the stream needs it.
        is_shared = len(circuits) > 1 or isinstance(circuits[0], Site)
        self._starts = [first_change(circuit) if is_shared else None for circuit in circuits]
        n_wired = max(0 if circuit.edges is None else circuit.n_nodes for circuit in circuits)
        n_edges = max(0 if circuit.edges is None else circuit.n_edges for circuit in circuits)
        a_circuit = memory.pool_floats(sizes, n_wired + 2, 0) + 4 * n_edges + sizes.shape.logits
        fitting = max(1, MOST_RUNS * memory.run_floats(sizes) // a_circuit)
        self._at_once = min(len(circuits), MOST_AT_ONCE, fitting) if splitter.model.is_offloaded else 1
        self.floats_a_row = (1 + any(self._starts)) * memory.run_floats(sizes) + splitter.floats_a_row
        widest = max((len(nodes) for x in circuits if x.edges is not None for nodes in stages(x)), default=0)
        self.floats_a_row += memory.pool_floats(sizes, 0, 5 * widest)  # three readers each, and copies
        self.floats_a_row += self._at_once * a_circuit

    def prepare(self, layout: Layout, replacer: Replacer) -> GatedBatch:
        return GatedBatch.of(self.splitter.model, layout, replacer)

    def last_streams(self, batch: GatedBatch, n_circuits: int) -> Iterator[Tensor]:
        for first in range(0, n_circuits, self._at_once):
            passes = []
            for number in range(first, min(first + self._at_once, n_circuits)):
                gated, start = GatedCircuit(self.splitter, self.circuits[number]), self._starts[number]
                start = start if batch.strength is None else None
                passes.append(gated.run_from_own(batch, *start) if start else gated.run(batch))
            yield torch.stack([stream[batch.layout.last] for stream in in_lockstep(passes)])

    def every_stream(self, layout: Layout, replacer: Replacer) -> Tensor:
        """Return the last stream [row, d_model] of its one circuit, at every token."""
        batch = self.prepare(layout, replacer)
        live = GatedCircuit(self.splitter, self.circuits[0], EVERYWHERE).final_stream(batch)
        return torch.cat([live, batch.base[-1].out[layout.n_live :]])
