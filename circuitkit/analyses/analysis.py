"""What an analysis declares, and what it is given."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.claims import AnyClaim
from circuitkit.circuits.graph import Graph
from circuitkit.facts import Facts


@dataclass(frozen=True)
class Subject:
    """The circuit under test."""

    claim: AnyClaim
    graph: Graph  # as it was given or found, with its scores
    seed: int
    n_random: int  # the study's `controls.random`

    @property
    def circuit(self) -> Circuit:
        return self.claim.circuit

    def rng(self, draw: object) -> random.Random:
        return random.Random(f"{self.seed} {self.circuit.key} {draw}")


class Variant(NamedTuple):
    """A derived circuit. It is a row of `_wanted` and `_scores`."""

    role: str
    name: str | None
    circuit: Circuit | None  # None for a row that only states facts
    facts: Facts | None = None  # SQL reads each field as tags['name']
    n_selected: int | None = None  # its size before pruning
    trial: bool = False  # whether it is the subject less a little, so that most of their work is the same
    task: str | None = None  # for the audit: another task to score it on
    n_examples: int | None = None  # for the audit: so many of the examples, which are the same each time


@dataclass(frozen=True)
class Analysis:
    name: str  # the study key that asks for it
    rank: int  # in the manifest and the report
    derive: Callable[[Subject], Iterable[Variant]]  # each is scored under every intervention
    sql: str  # its views
    findings: str  # for `diff`: the rows of its views as `detail` and `score`
    on_scores: bool = False  # whether it also applies to a scored graph that marks no circuit
