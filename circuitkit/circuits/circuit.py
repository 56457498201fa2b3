"""A circuit fitted to a model's shape: what the engine runs and the cache keys."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from circuitkit.circuits.directions import Directions
from circuitkit.circuits.names import names_at
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Place, Position, Where, parse_place
from circuitkit.circuits.shape import INPUT, Shape, members, node_of
from circuitkit.circuits.units import Units
from circuitkit.errors import InputError
from circuitkit.files import digest
from circuitkit.interventions import Intervention

Edge = tuple[int, int]  # source, reader
ONLY_CHANGED = (
    "`{}` keeps a circuit and replaces the rest, and the rest of a direction's site is always left live. Set "
    "`interventions` to some of `noising`, `denoising`, `knockout-zero`, `knockout-mean` and `steer`."
)


@dataclass(frozen=True)
class Circuit:
    """Build one with `of_nodes` or `of_edges`."""

    shape: Shape
    nodes: int  # the kept heads and MLPs
    edges: Mapping[int, int] | None = None  # reader -> its kept sources; None in a node circuit
    places: Mapping[int, Where] = field(default_factory=dict)  # for nodes not kept everywhere
    as_listed: bool = field(default=False, compare=False)  # for a splice: it is not pruned
    edge_places: Mapping[Edge, Where] = field(default_factory=dict)  # for edges not kept everywhere
    units: Units | None = None  # of a node circuit

    @property
    def kind(self) -> str:
        return "nodes" if self.edges is None else "edges"

    def sources(self, reader: int) -> int:
        if self.edges is None:
            return (self.nodes | 1 << INPUT) & self.shape.sources(reader)
        return self.edges.get(reader, 0)

    def reads(self, node: int) -> tuple[int, ...]:
        return tuple(self.sources(reader) for reader in self.shape.readers(node))

    def inputs(self) -> dict[int, int]:
        """Map each reader to its kept sources, for either kind of circuit."""
        kept = [*members(self.nodes), self.shape.logits]
        return {reader: self.sources(reader) for node in kept for reader in self.shape.readers(node)}

    def with_inputs(self, inputs: Mapping[int, int]) -> "Circuit":
        """Return an edge circuit that is pruned if this one is."""
        return (unpruned if self.as_listed else pruned)(self.shape, inputs).at(self.edge_places)

    def at(self, places: Mapping[Edge, Where]) -> "Circuit":
        """Return the circuit with those of these edges that it has at these positions, and its others
        everywhere.
        """
        own = {edge: where for edge, where in places.items() if where != EVERYWHERE and self.has(edge)}
        return replace(self, edge_places=own) if own or self.edge_places else self

    def has(self, edge: Edge) -> bool:
        source, reader = edge
        return bool(self.sources(reader) >> source & 1)

    @property
    def is_fine(self) -> bool:
        """Say whether it divides an edge or a node's output, which takes the gated pass."""
        return bool(self.edge_places or self.units)

    @property
    def has_directions(self) -> bool:
        return bool(self.units and self.units.has_directions)

    def with_directions(self, directions: Directions) -> "Circuit":
        return replace(self, units=self.units and self.units.with_directions(directions))

    @property
    def n_nodes(self) -> int:
        return self.nodes.bit_count()

    @property
    def n_parts(self) -> int:
        """Count its nodes and its units."""
        return self.n_nodes + (self.units.count if self.units else 0)

    @cached_property
    def n_edges(self) -> int:
        return sum(mask.bit_count() for mask in (self.edges or self.inputs()).values())

    @property
    def positions(self) -> set[Place]:
        of_units = (where for places in self.units.listed.values() for where in places) if self.units else ()
        wheres = {*self.places.values(), *self.edge_places.values(), *of_units}
        return {place for where in wheres for place in where.positions}

    @property
    def anchors(self) -> frozenset[Position]:
        """Return the positions that decide which tokens it is kept at."""
        return frozenset(anchor for place in self.positions for anchor in place.anchors)

    @cached_property
    def placed_names(self) -> list[str]:
        """Return the nodes as a file would list them."""
        places = (
            (self.shape.node_names[node], self.places.get(node, EVERYWHERE)) for node in members(self.nodes)
        )
        units = ((unit.name, where) for unit, where in self.units or ())
        return [name for node, where in (*places, *units) for name in names_at(node, where)]

    def edge_list(self) -> list[Edge]:
        """List its edges, in the order of their readers."""
        return [(source, reader) for reader, mask in self.inputs().items() for source in members(mask)]

    def edge_names(self) -> list[str]:
        """Name its edges, with their positions."""
        placed = (
            (self.shape.edge_name(*edge), self.edge_places.get(edge, EVERYWHERE)) for edge in self.edge_list()
        )
        return [name for edge, where in placed for name in names_at(edge, where)]

    @cached_property
    def key(self) -> str:
        edges = None if self.edges is None else sorted((r, hex(mask)) for r, mask in self.edges.items())
        places = [(n, sorted(w.positions), w.inverted) for n, w in sorted(self.places.items())]
        of_edges = [(edge, sorted(w.positions), w.inverted) for edge, w in sorted(self.edge_places.items())]
        fine = [of_edges, self.units and self.units.key] if self.is_fine else []
        return digest(hex(self.nodes), edges, places, *fine)


def of_nodes(shape: Shape, nodes: Mapping[int, Where], units: Units | None = None) -> Circuit:
    inner = {node: where for node, where in nodes.items() if 0 < node < shape.logits and where != NOWHERE}
    places = {node: where for node, where in inner.items() if where != EVERYWHERE}
    return Circuit(shape, sum(1 << node for node in inner), None, places, units=units)


def of_edges(shape: Shape, edges: Iterable[Edge]) -> Circuit:
    return pruned(shape, by_reader(edges))


def by_reader(edges: Iterable[Edge]) -> dict[int, int]:
    """Map each reader to the set of its sources."""
    inputs: dict[int, int] = {}
    for source, reader in edges:
        inputs[reader] = inputs.get(reader, 0) | 1 << source
    return inputs


def pruned(shape: Shape, inputs: Mapping[int, int]) -> Circuit:
    """Dropping dead ends repeatedly leaves exactly the edges on a path from the input to the logits."""
    readers = sorted(inputs)
    fed = 1 << INPUT  # the nodes that a path from the input reaches
    for reader in readers:
        if inputs[reader] & fed:
            fed |= 1 << node_of(reader)
    read = 1 << shape.logits  # those of them from which a path reaches the logits
    kept = {}
    for reader in reversed(readers):
        sources = inputs[reader] & fed
        if sources and read >> node_of(reader) & 1:
            kept[reader] = sources
            read |= sources
    return Circuit(shape, read & ~(1 << INPUT | 1 << shape.logits), kept)


def unpruned(shape: Shape, inputs: Mapping[int, int]) -> Circuit:
    kept, nodes = {reader: sources for reader, sources in sorted(inputs.items()) if sources}, 0
    for reader, sources in kept.items():
        nodes |= sources | 1 << node_of(reader)
    return Circuit(shape, nodes & ~(1 << INPUT | 1 << shape.logits), kept, as_listed=True)


def complement(circuit: Circuit) -> Circuit:
    """Return all of the model that the circuit does not list."""
    shape = circuit.shape
    if circuit.edges is not None:
        others = {reader: shape.sources(reader) & ~circuit.sources(reader) for reader in shape.all_readers}
        for source, reader in circuit.edge_places:
            others[reader] |= 1 << source
        elsewhere = {edge: ~where for edge, where in circuit.edge_places.items()}
        return Circuit(shape, full(shape).nodes, others, edge_places=elsewhere)
    if circuit.nodes >> INPUT & 1:  # all else follows from it
        return empty(shape)
    listed = {node: circuit.places.get(node, EVERYWHERE) for node in members(circuit.nodes)}
    units = circuit.units and replace(circuit.units, removed=True)
    return of_nodes(shape, {node: ~listed.get(node, NOWHERE) for node in range(shape.logits)}, units)


def check_suits(circuit: Circuit, how: Intervention) -> None:
    """Refuse a circuit for which the intervention is not defined."""
    if not how.is_splice and circuit.has_directions:
        raise InputError(ONLY_CHANGED.format(how.name))
    if how.steers and (circuit.edges or circuit.nodes >> INPUT & 1):
        raise InputError(
            "steering has no vector for an edge or for `input`. List heads, MLPs or their parts."
        )


def at_every_token(circuit: Circuit) -> Circuit:
    """Return the circuit with each of its positions standing for every token after BOS."""

    def wide(where: Where) -> Where:
        return Where(frozenset([parse_place("0..end")]), where.inverted) if where.positions else where

    units = circuit.units and Units.of(
        circuit.units.space, ((unit.site, wide(where), [unit.number]) for unit, where in circuit.units)
    )
    places = {node: wide(where) for node, where in circuit.places.items()}
    edge_places = {edge: wide(where) for edge, where in circuit.edge_places.items()}
    return replace(circuit, places=places, edge_places=edge_places, units=units)


def full(shape: Shape) -> Circuit:
    return of_nodes(shape, dict.fromkeys(range(shape.logits), EVERYWHERE))


def empty(shape: Shape) -> Circuit:
    """Return the circuit with no edge at all, not even from the input to the logits."""
    return Circuit(shape, 0, {})
