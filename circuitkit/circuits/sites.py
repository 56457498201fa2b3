"""Sites: the cells of a map. Each is a head, an MLP or the stream after a layer, at one position."""

from dataclasses import dataclass
from functools import cached_property

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import Place, Position, Where
from circuitkit.circuits.shape import Shape
from circuitkit.files import digest


@dataclass(frozen=True, kw_only=True)
class Site(Circuit):
    """A head's or an MLP's is also the circuit of that one node, and shares its results."""

    layer: int
    node: int | None  # None for the stream
    where: Where

    @classmethod
    def of_node(cls, shape: Shape, node: int, position: Position) -> "Site":
        where, layer = Where(frozenset([position])), shape.nodes[node].layer
        return cls(shape, 1 << node, None, {node: where}, layer=layer, node=node, where=where)

    @classmethod
    def of_stream(cls, shape: Shape, layer: int, position: Position) -> "Site":
        return cls(shape, 0, layer=layer, node=None, where=Where(frozenset([position])))

    @property
    def name(self) -> str:
        return f"r{self.layer}" if self.node is None else self.shape.node_names[self.node]

    @property
    def positions(self) -> set[Place]:
        return set(self.where.positions)

    @cached_property
    def key(self) -> str:
        return digest(self.name, sorted(self.positions)) if self.node is None else super().key
