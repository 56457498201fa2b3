"""A claim of edges."""

import random
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle
from typing import Any

import numpy

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.circuit import Circuit, Edge, by_reader
from circuitkit.circuits.claims.claim import Claim
from circuitkit.circuits.derived import random_edges, without
from circuitkit.circuits.positions import EVERYWHERE, Where
from circuitkit.circuits.shape import INPUT, Shape, members, node_of
from circuitkit.circuits.units import Numbers

MOST_MISSES = 2000  # walks in a row that add no edge


@dataclass(frozen=True)
class _NumberedEdges(Sequence[Edge]):
    """It makes an edge only when asked for it. A deep model has tens of millions."""

    shape: Shape
    numbers: range | Numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return self.shape.numbered_edge(int(self.numbers[index]))


class EdgeClaim(Claim[Edge]):
    @cached_property
    def parts(self) -> list[Edge]:
        return [
            edge
            for edge in self.circuit.edge_list()
            if self.circuit.as_listed or not self.background.has_edge(edge)
        ]

    @cached_property
    def possible(self) -> Sequence[Edge]:
        if self.background.is_empty:
            return _NumberedEdges(self.shape, range(self.shape.n_edges))
        return _NumberedEdges(
            self.shape, numpy.flatnonzero(Catalog(self.shape, "edge").outside(self.background))
        )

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
        return self.background.beside_edges(parts, self._placed(parts))

    def _placed(self, parts: Collection[Edge]) -> dict[Edge, Where]:
        """Its own edges keep their positions. The others take those of the edges that they stand in for."""
        if not (places := self.circuit.edge_places):
            return {}
        present, own = set(parts), set(self.parts)
        others, spare = sorted(present - own), [edge for edge in self.parts if edge not in present]
        random.Random(repr(others)).shuffle(others)
        models = dict(zip(others, chain(spare, cycle(self.parts)), strict=False))
        return {edge: places.get(models.get(edge, edge), EVERYWHERE) for edge in parts}

    def model_without(self, parts: Collection[Edge]) -> Circuit:
        """An edge that is claimed at some positions stays at all the others."""
        elsewhere = {edge: ~where for edge, where in self._placed(parts).items() if where != EVERYWHERE}
        return self._all_but([edge for edge in parts if edge not in elsewhere]).at(elsewhere)

    def model_without_anywhere(self) -> Circuit:
        return self._all_but(self.parts).at({})

    def _all_but(self, edges: Collection[Edge]) -> Circuit:
        shape, gone = self.shape, by_reader(edges)
        return self.circuit.with_inputs({r: shape.sources(r) & ~gone.get(r, 0) for r in shape.all_readers})

    def without_nodes(self, nodes: Collection[int]) -> Circuit:
        return without(self.circuit, *nodes)

    def control(self, rng: random.Random) -> Circuit:
        if self.circuit.as_listed:  # such edges need not form paths
            return self.keeping(rng.sample(self.possible, len(self.parts)))
        if not self.background.is_empty:
            return super().control(rng)
        circuit = random_edges(self.shape, len(self.parts), rng)
        return circuit.at(self._placed(circuit.edge_list()))

    def drawn(self, rng: random.Random, kept: Sequence[Edge] = (), apart: bool = False) -> list[Edge]:
        avoided = set(self.parts).difference(kept) if apart else set()
        return self._walked(rng, len(self.parts), kept, avoided)

    def drawn_of_size(self, rng: random.Random, size: int) -> list[Edge]:
        return self._walked(rng, size, (), set())

    def new_path(self, rng: random.Random) -> list[Edge]:
        """Draw a random walk that has an edge which the circuit lacks. It is empty if none is found."""
        for _ in range(MOST_MISSES):
            path = self._walk(rng, set())
            if not all(map(self.circuit.has, path)):
                return path
        return []

    def _walked(self, rng: random.Random, size: int, kept: Sequence[Edge], avoided: set[Edge]) -> list[Edge]:
        """Draw Shi et al.'s reference circuit: walks are added until they have `size` edges, or a few
        more.
        """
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
        """Walk from the input to the logits, each step to any reader that it may take. Empty at a dead
        end.
        """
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
