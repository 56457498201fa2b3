"""Searching by trial: sweeps over a circuit's edges, from the last reader to the first."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from circuitkit.circuits.circuit import Circuit, Edge, pruned
from circuitkit.circuits.derived import without_edge
from circuitkit.circuits.shape import Shape, node_of

# A round ends with a node, once it has made so many trials. Each starts from the circuit alone, with no
# memory of the rounds before, so a search that resumes between two rounds does the same arithmetic.
ROUND_TRIALS = 64
MOST_AHEAD = 8
# Given a parent and parts of it, each one's mean metric, signed so that higher is better.
Measure = Callable[[Circuit, Sequence[Circuit]], Sequence[float]]


MEASURES = "how much worse {metric} got when the search last tried to drop it"


class Rule(NamedTuple):
    """A sweep drops an edge if that costs less than `tolerance` and leaves the metric at `floor` or above."""

    tolerance: float
    floor: float = -math.inf


@dataclass
class SearchState:
    """All that a search knows between two rounds."""

    circuit: Circuit
    sizes: list[int]  # the number of edges at the start of each sweep
    done_from: int  # the sweep has tried the edges into this node and all later ones
    costs: dict[str, float] = field(default_factory=dict)  # each edge's, at its last trial
    n_trials: int = 0

    @classmethod
    def starting(cls, circuit: Circuit) -> "SearchState":
        edges = pruned(circuit.shape, circuit.inputs())
        return cls(edges, [edges.n_edges], circuit.shape.logits + 1)

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {"circuit": [(r, hex(mask)) for r, mask in self.circuit.inputs().items()]}

    @classmethod
    def from_data(cls, data: dict[str, Any], shape: Shape) -> "SearchState":
        circuit = pruned(shape, {reader: int(mask, 16) for reader, mask in data["circuit"]})
        return cls(circuit, *(data[key] for key in ("sizes", "done_from", "costs", "n_trials")))


class Goal(NamedTuple):
    amount: float  # the threshold or the target
    clean: float  # the baselines' means, signed as the measure is
    corrupt: float
    start: float  # the first circuit's


# Gives the rule of the sweep that is under way, or None when the search is over.
Schedule = Callable[[Goal, Sequence[int]], Rule | None]


def rounds(progress: SearchState, schedule: Schedule, goal: Goal, measure: Measure) -> Iterator[None]:
    """Carry a search to its end. It yields where `progress` can be saved."""
    while rule := schedule(goal, progress.sizes):
        _round(progress, rule, measure)
        if not progress.done_from:
            progress.sizes.append(progress.circuit.n_edges)
            progress.done_from = progress.circuit.shape.logits + 1
        yield


def _round(progress: SearchState, rule: Rule, measure: Measure) -> None:
    parent, enough, name = (
        progress.circuit,
        progress.n_trials + ROUND_TRIALS,
        progress.circuit.shape.edge_name,
    )
    # An edge that cost more than this sweep allows would most likely do so again.
    waiting = [
        edge
        for edge in sorted(parent.edge_list(), key=lambda edge: edge[::-1], reverse=True)
        if node_of(edge[1]) < progress.done_from
        and progress.costs.get(name(*edge), -math.inf) < rule.tolerance
    ]
    value = measure(parent, [parent])[0] if waiting else 0.0
    for node, edges in groupby(waiting, key=lambda edge: node_of(edge[1])):
        value = _try(progress, list(edges), value, rule, lambda circuits: measure(parent, circuits))
        if progress.n_trials >= enough:
            progress.done_from = node
            return
    progress.done_from = 0


def _try(
    progress: SearchState,
    edges: list[Edge],
    value: float,
    rule: Rule,
    measure: Callable[[Sequence[Circuit]], Sequence[float]],
) -> float:
    """Try edges in turn, starting from a circuit that scores `value`. Returns what it scores after them.

    Each verdict bears on the next trial. So that trials can share a batch, each is made as if those before it
    will go as the last one did; those after a wrong guess are made again.
    """
    ahead, guess = 2, True
    edges = [(source, reader) for source, reader in edges if progress.circuit.sources(reader) >> source & 1]
    while edges:
        trials = [progress.circuit]
        for edge in edges[:ahead]:
            trials.append(without_edge(trials[-1 if guess else 0], *edge))
        ahead = min(2 * ahead, MOST_AHEAD)
        for trial, after in zip(trials[1:], measure(trials[1:]), strict=True):
            progress.costs[trial.shape.edge_name(*edges.pop(0))] = value - after
            progress.n_trials += 1
            if dropped := value - after < rule.tolerance and after >= rule.floor:
                progress.circuit, value = trial, after
            if dropped != guess:
                ahead, guess = 1, dropped
                break
    return value
