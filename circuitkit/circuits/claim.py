"""A claim: a circuit less its background. Controls and tests remove and redraw its parts, and no others."""

import random
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from circuitkit.circuits.background import Background
from circuitkit.circuits.circuit import Circuit, Edge, by_reader, empty, of_nodes
from circuitkit.circuits.derived import random_edges, without
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import INPUT, Shape, members, node_of

MOST_MISSES = 2000  # walks in a row that add no edge
Part = TypeVar("Part")


class Placed(NamedTuple):
    node: int
    where: Where


@dataclass(frozen=True)
class Claim(ABC, Generic[Part]):
    circuit: Circuit  # with its background
    background: Background

    @property
    def shape(self) -> Shape:
        return self.circuit.shape

    @cached_property
    @abstractmethod
    def parts(self) -> list[Part]: ...

    @cached_property
    @abstractmethod
    def possible(self) -> list[Part]:
        """Every part that the model has outside the background."""

    @property
    @abstractmethod
    def n_background(self) -> int: ...

    @cached_property
    @abstractmethod
    def places(self) -> dict[int, Where]:
        """The heads and MLPs that a test may take out, each where it is claimed."""

    @abstractmethod
    def name(self, part: Part) -> str: ...

    @abstractmethod
    def is_in_first_layer(self, part: Part) -> bool: ...

    @abstractmethod
    def keeping(self, parts: Collection[Part]) -> Circuit:
        """These parts, and the background."""

    @abstractmethod
    def model_without(self, parts: Collection[Part]) -> Circuit: ...

    @abstractmethod
    def without_nodes(self, nodes: Collection[int]) -> Circuit: ...

    @abstractmethod
    def drawn(self, rng: random.Random, kept: Sequence[Part] = (), apart: bool = False) -> list[Part]:
        """Those `kept`, and random parts in place of its others: with `apart`, none of its own.

        They are fewer than its own if the model has no more.
        """

    @abstractmethod
    def drawn_of_size(self, rng: random.Random, size: int) -> list[Part]: ...

    def control(self, rng: random.Random) -> Circuit:
        return self.keeping(self.drawn(rng))

    def names(self, nodes: bool) -> set[str]:
        """Its heads and MLPs, or its edges, whichever kind of circuit it is."""
        if nodes:
            return {self.shape.node_names[node] for node in self.places}
        edges = (edge for edge in self.circuit.edge_list() if not self.background.has_edge(edge))
        return {self.shape.edge_name(*edge) for edge in edges}

    @property
    def floor(self) -> Circuit:
        """The background alone, or the empty circuit."""
        return empty(self.shape) if self.background.is_empty else self.keeping([])

    def model_without_nodes(self, nodes: Collection[int]) -> Circuit:
        return _model_without(self.shape, [Placed(node, self.places[node]) for node in nodes])


class NodeClaim(Claim[Placed]):
    @cached_property
    def parts(self) -> list[Placed]:
        return [Placed(node, where) for node, where in self.places.items()]

    @cached_property
    def possible(self) -> list[Placed]:
        inner = range(INPUT + 1, self.shape.logits)
        return [Placed(node, EVERYWHERE) for node in inner if node not in self.background.nodes]

    @property
    def n_background(self) -> int:
        return len(self.background.nodes)

    @cached_property
    def places(self) -> dict[int, Where]:
        claimed = {
            node: self.circuit.places.get(node, EVERYWHERE) - self.background.nodes.get(node, NOWHERE)
            for node in members(self.circuit.nodes)
        }
        return {node: where for node, where in claimed.items() if where != NOWHERE}

    def name(self, part: Placed) -> str:
        return self.shape.node_names[part.node]

    def is_in_first_layer(self, part: Placed) -> bool:
        return self.shape.nodes[part.node].layer == 0

    def keeping(self, parts: Collection[Placed]) -> Circuit:
        return self.background.beside_nodes(dict(parts))

    def model_without(self, parts: Collection[Placed]) -> Circuit:
        return _model_without(self.shape, parts)

    def without_nodes(self, nodes: Collection[int]) -> Circuit:
        return self.keeping([part for part in self.parts if part.node not in nodes])

    def drawn(self, rng: random.Random, kept: Sequence[Placed] = (), apart: bool = False) -> list[Placed]:
        """As many heads and MLPs, with the same positions. Where one kind runs out, the other fills in."""
        taken, chosen, is_head = dict(self.parts if apart else kept), list(kept), self.shape.is_head
        unfilled: list[Where] = []
        for heads in (True, False):
            places = [p.where for p in self.parts if is_head(p.node) == heads and p not in kept]
            pool = [p.node for p in self.possible if is_head(p.node) == heads and p.node not in taken]
            chosen += map(Placed, rng.sample(pool, min(len(places), len(pool))), places)
            unfilled += places[len(pool) :]
        taken.update(chosen)
        pool = [p.node for p in self.possible if p.node not in taken]
        return [*chosen, *map(Placed, rng.sample(pool, min(len(unfilled), len(pool))), unfilled)]

    def drawn_of_size(self, rng: random.Random, size: int) -> list[Placed]:
        return rng.sample(self.possible, size)


class EdgeClaim(Claim[Edge]):
    @cached_property
    def parts(self) -> list[Edge]:
        return [
            edge
            for edge in self.circuit.edge_list()
            if self.circuit.as_listed or not self.background.has_edge(edge)
        ]

    @cached_property
    def possible(self) -> list[Edge]:
        if self.background.is_empty:
            return _every_edge(self.shape)
        return [edge for edge in _every_edge(self.shape) if not self.background.has_edge(edge)]

    @property
    def n_background(self) -> int:
        return self.circuit.n_edges - len(self.parts)

    @cached_property
    def places(self) -> dict[int, Where]:
        held = set(self.background.nodes)
        for source, reader in self.background.edges:
            held.update((source, node_of(reader)))
        return {node: EVERYWHERE for node in members(self.circuit.nodes) if node not in held}

    def name(self, part: Edge) -> str:
        return self.shape.edge_name(*part)

    def is_in_first_layer(self, part: Edge) -> bool:
        _, reader = part
        return self.shape.nodes[node_of(reader)].layer == 0

    def keeping(self, parts: Collection[Edge]) -> Circuit:
        return self.background.beside_edges(parts)

    def model_without(self, parts: Collection[Edge]) -> Circuit:
        shape, gone = self.shape, by_reader(parts)
        return self.circuit.with_inputs({r: shape.sources(r) & ~gone.get(r, 0) for r in shape.all_readers})

    def without_nodes(self, nodes: Collection[int]) -> Circuit:
        return without(self.circuit, *nodes)

    def control(self, rng: random.Random) -> Circuit:
        if self.circuit.as_listed:  # such edges need not form paths
            return self.keeping(rng.sample(self.possible, len(self.parts)))
        if not self.background.is_empty:
            return super().control(rng)
        return random_edges(self.shape, len(self.parts), rng)

    def drawn(self, rng: random.Random, kept: Sequence[Edge] = (), apart: bool = False) -> list[Edge]:
        avoided = set(self.parts).difference(kept) if apart else set()
        return self._walked(rng, len(self.parts), kept, avoided)

    def drawn_of_size(self, rng: random.Random, size: int) -> list[Edge]:
        return self._walked(rng, size, (), set())

    def new_path(self, rng: random.Random) -> list[Edge]:
        """A random walk that has an edge which the circuit lacks. It is empty if none is found."""
        for _ in range(MOST_MISSES):
            path = self._walk(rng, set())
            if not all(self.holds(edge) for edge in path):
                return path
        return []

    def holds(self, edge: Edge) -> bool:
        source, reader = edge
        return bool(self.circuit.sources(reader) >> source & 1)

    def _walked(self, rng: random.Random, size: int, kept: Sequence[Edge], avoided: set[Edge]) -> list[Edge]:
        """Shi et al.'s reference circuit: walks are added until they have `size` edges, or a few more."""
        edges, misses = set(kept), 0
        if size > len(self.possible) // 2:  # walks would take long to find so many
            pool = [edge for edge in self.possible if edge not in avoided and edge not in edges]
            return [*kept, *rng.sample(pool, min(size - len(kept), len(pool)))]
        while len(edges) < size and misses < MOST_MISSES:
            before = len(edges)
            edges.update(edge for edge in self._walk(rng, avoided) if not self.background.has_edge(edge))
            misses = 0 if len(edges) > before else misses + 1
        return sorted(edges)

    def _walk(self, rng: random.Random, avoided: set[Edge]) -> list[Edge]:
        """From the input to the logits, each step to any reader that it may take. Empty at a dead end."""
        shape, node, path = self.shape, INPUT, []
        while node != shape.logits:
            first = bisect_right(self._n_sources, node)
            reader = shape.all_readers[rng.randrange(first, len(shape.all_readers))]
            if (node, reader) in avoided:
                others = [other for other in shape.all_readers[first:] if (node, other) not in avoided]
                if not others:
                    return []
                reader = rng.choice(others)
            path.append((node, reader))
            node = node_of(reader)
        return path

    @cached_property
    def _n_sources(self) -> list[int]:
        return [self.shape.n_sources(reader) for reader in self.shape.all_readers]


AnyClaim = Claim[Any]


def claim_of(circuit: Circuit, background: Collection[str] = ()) -> NodeClaim | EdgeClaim:
    kind = NodeClaim if circuit.edges is None else EdgeClaim
    return kind(circuit, Background.of(background, circuit.shape, left_out=circuit.as_listed))


@lru_cache(maxsize=2)
def _every_edge(shape: Shape) -> list[Edge]:
    """One list for a study's thousand circuits."""
    return list(shape.all_edges())


def _model_without(shape: Shape, parts: Collection[Placed]) -> Circuit:
    """A node that is claimed at some positions stays at all the others."""
    gone = dict(parts)
    return of_nodes(shape, {node: ~gone.get(node, NOWHERE) for node in range(shape.logits)})
