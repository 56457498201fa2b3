"""What a mask has gates on: the entries of a catalog. For a splice, an open gate replaces its entry."""

from collections.abc import Callable

import numpy
from torch import Tensor

from circuitkit.circuits.background import Background
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.circuit import by_reader, complement, empty
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE
from circuitkit.circuits.shape import set_of
from circuitkit.circuits.units import Numbers
from circuitkit.engine import memory
from circuitkit.engine.gated import edges
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.circuits import node_gates, whole_gate
from circuitkit.engine.gated.lockstep import finished
from circuitkit.engine.gated.nodes import NodeEdits, site_gates
from circuitkit.engine.gated.wiring import Wiring
from circuitkit.engine.layout import indices
from circuitkit.engine.units.splitter import Splitter

FinalStream = Callable[[GatedBatch], Tensor]


class Gates:
    def __init__(self, splitter: Splitter, catalog: Catalog, background: Background) -> None:
        """For a splice, the background is `left_out`."""
        self.model, self.splitter, self.catalog, self.background = (
            splitter.model,
            splitter,
            catalog,
            background,
        )
        self.free = catalog.outside(background)

    def wire(self, entries: Numbers, gates: Tensor, length: int) -> tuple[FinalStream, int]:
        """Return the pass in which these entries have these gates and the others are shut, and its floats a
        row.
        """
        wire = self._of_edges if self.catalog.level == "edge" else self._of_nodes
        final_stream, wired = wire(entries, gates)
        floats = memory.gated_floats(self.model.sizes, length) + wired + self.splitter.floats_with_gradients
        return final_stream, floats + 4 * len(entries)

    def _by_row(
        self, batch: GatedBatch, entries: Numbers, gates: Tensor, columns: Numbers, width: int
    ) -> Tensor:
        """Return [live row, column]: each entry's gate, in its column and at its place."""
        device, (_, places) = self.model.device, self.catalog.split(entries)
        marked = batch.layout.marks(self.catalog.wheres)[:, indices(places, device)] * gates
        return gates.new_zeros(len(marked), width).index_add(1, indices(columns, device), marked).clamp(max=1)

    def _of_edges(self, entries: Numbers, gates: Tensor) -> tuple[FinalStream, int]:
        model, background, device = self.model, self.background, self.model.device
        own = [model.shape.numbered_edge(part) for part in self.catalog.split(entries)[0].tolist()]
        if is_splice := background.left_out:
            wiring = Wiring(model, complement(empty(model.shape)), removed=by_reader(own))
        else:
            wiring = Wiring(model, background.beside_edges(own))
        numbers = {edge: number for number, edge in enumerate(wiring.edges)}
        columns = numpy.array([numbers.get(edge, -1) for edge in own], numpy.int64)
        wired, held = numpy.flatnonzero(columns >= 0), gates.new_zeros(len(numbers))  # the others are pruned
        if not (background.is_empty or is_splice):  # it is wired only to the nodes of open gates
            opened = [edge for edge, gate in zip(own, gates.tolist(), strict=True) if gate > 0]
            kept = background.beside_edges(opened).edge_list()
            held[indices([numbers[edge] for edge in kept if background.has_edge(edge)], device)] = 1

        def final_stream(batch: GatedBatch) -> Tensor:
            listed = self._by_row(
                batch, entries[wired], gates[indices(wired, device)], columns[wired], len(numbers)
            )
            return finished(edges.run(wiring, batch, held + listed, prunes=not is_splice))

        return final_stream, wiring.floats_a_row

    def _of_nodes(self, entries: Numbers, gates: Tensor) -> tuple[FinalStream, int]:
        model, catalog, is_splice = self.model, self.catalog, self.background.left_out
        parts, floor = catalog.split(entries)[0], self.background.beside_nodes({})
        floor = complement(floor) if is_splice else floor  # what is live with every gate shut

        def final_stream(batch: GatedBatch) -> Tensor:
            nodes, every = node_gates(model, floor, batch.layout)
            if not catalog.sites:
                listed = self._by_row(batch, entries, gates, 1 + parts, model.shape.logits)
                nodes, every = (
                    nodes | set_of((1 + parts).tolist()),
                    every + (-listed if is_splice else listed),
                )
            sites = {}
            for site, here, own in catalog.by_site(parts):
                held = (
                    {}
                    if is_splice
                    else {u.number: x for u, x in self.background.units.items() if u.site == site}
                )
                numbers = numpy.union1d(own, numpy.array([*held], numpy.int64))
                if not (site.dictionary or len(numbers)):
                    continue
                columns, some = numpy.searchsorted(numbers, own), gates[indices(here, model.device)]
                listed = self._by_row(batch, entries[here], some, columns, len(numbers))
                if held:
                    places = [held.get(number, NOWHERE) for number in numbers.tolist()]
                    listed = listed + batch.layout.marks(places)
                whole = whole_gate(model, site, nodes, every)
                sites[site] = site_gates(site, indices(numbers, model.device), listed, whole, is_splice)
            return finished(
                NodeEdits(batch, batch.layout.rows(EVERYWHERE), nodes, every, self.splitter, sites).run()
            )

        return final_stream, 0
