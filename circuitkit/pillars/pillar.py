"""What a pillar declares, and what it is given."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.graph import Graph


@dataclass(frozen=True)
class Subject:
    """The circuit under test."""

    circuit: Circuit
    graph: Graph  # as it was given or found, with its scores
    seed: int
    n_random: int | None  # the study's `controls.random`

    def rng(self, draw: object) -> random.Random:
        return random.Random(f"{self.seed} {self.circuit.key} {draw}")


class Variant(NamedTuple):
    """A derived circuit. It is scored under each intervention, and is a row of `_wanted` and `_scores`."""

    role: str
    name: str | None
    circuit: Circuit
    tags: Mapping[str, object] = MappingProxyType({})  # text in SQL, as tags['name']
    n_selected: int | None = None  # its size before pruning


@dataclass(frozen=True)
class Pillar:
    name: str  # the study key that asks for it
    rank: int  # in the manifest and the report
    derive: Callable[[Subject], Iterable[Variant]]
    sql: str
