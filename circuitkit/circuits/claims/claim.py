"""What every kind of claim offers to the controls and the tests."""

import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from circuitkit.circuits.background import Background
from circuitkit.circuits.circuit import Circuit, empty, of_nodes
from circuitkit.circuits.positions import NOWHERE, Where
from circuitkit.circuits.shape import Shape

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
    def possible(self) -> Sequence[Part]:
        """Return every part that the model has outside the background."""

    @property
    @abstractmethod
    def n_background(self) -> int: ...

    @cached_property
    @abstractmethod
    def places(self) -> dict[int, Where]:
        """Return the heads and MLPs that a test may take out, each where it is claimed."""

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
        """Return the parts `kept`, and random ones in place of its others: with `apart`, none of its own.

        They are fewer than its own if the model has no more.
        """

    @abstractmethod
    def drawn_of_size(self, rng: random.Random, size: int) -> list[Part]: ...

    def control(self, rng: random.Random) -> Circuit:
        return self.keeping(self.drawn(rng))

    def node_name(self, node: int) -> str:
        """Name a key of `places`."""
        return self.shape.node_names[node]

    def node(self, name: str) -> int:
        return self.shape.node(name)

    def leading(self, scores: Mapping[str, float]) -> list[int]:
        """Return those of `places` that a test takes out one by one."""
        return list(self.places)

    @abstractmethod
    def model_without_anywhere(self) -> Circuit:
        """Its parts are gone at every position."""

    def names(self, nodes: bool) -> set[str]:
        """Return its nodes, or its edges, whichever kind of circuit it is. They have no positions."""
        if nodes:
            return set(map(self.node_name, self.places))
        edges = (edge for edge in self.circuit.edge_list() if not self.background.has_edge(edge))
        return {self.shape.edge_name(*edge) for edge in edges}

    @property
    def floor(self) -> Circuit:
        """Return the background alone, or the empty circuit."""
        return empty(self.shape) if self.background.is_empty else self.keeping([])

    def model_without_nodes(self, nodes: Collection[int]) -> Circuit:
        return nodes_without(self.shape, [Placed(node, self.places[node]) for node in nodes])


def nodes_without(shape: Shape, parts: Collection[Placed]) -> Circuit:
    """A node that is claimed at some positions stays at all the others."""
    gone = dict(parts)
    return of_nodes(shape, {node: ~gone.get(node, NOWHERE) for node in range(shape.logits)})
