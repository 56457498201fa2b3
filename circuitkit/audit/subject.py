"""What a test of the audit declares, and what it is given."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from circuitkit.analyses.analysis import Subject, Variant
from circuitkit.audit.outcomes import NOT_APPLICABLE, Finding, Outcome
from circuitkit.audit.values import Values
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.graph import Graph
from circuitkit.interventions import PATCHING

SEARCH_EXAMPLES, GREEDY_RUNS = 32, 1
NO_BEHAVIOUR = "The gap between the clean and the corrupt prompts cannot be told from 0."
T = TypeVar("T")
# Work in rounds. It yields the circuits that it wants scored, and is sent their values.
Rounds = Generator[list[Variant], list[Values], T]


class OtherTask(NamedTuple):
    unusable: str | None = None  # why
    lacks_positions: str | None = None  # which
    own_circuit: Circuit | None = None


class Folds(NamedTuple):
    """The circuits that discovery selects on disjoint shares of its examples."""

    graphs: Sequence[Graph] = ()
    n_examples: int = 0  # in all


@dataclass(frozen=True)
class Audited(Subject):
    """The circuit under test, with what the study offers the tests."""

    n_examples: int
    metric: str
    degenerate_below: float
    n_search_examples: int = SEARCH_EXAMPLES
    n_greedy_runs: int = GREEDY_RUNS
    other_tasks: Mapping[str, OtherTask] = field(default_factory=dict)  # of the test at hand, by name
    folds: Folds = field(default_factory=Folds)
    norms: Sequence[float] = ()  # of each head's and MLP's weights
    intervention: str = PATCHING.name

    def is_degenerate(self, values: Values) -> bool:
        return values.gap < self.degenerate_below or not values.gap


class Cost(NamedTuple):
    """How many circuits a test may ask for."""

    fewest: int
    most: int
    n_examples: int | None = None  # if not all
    stops_early: bool = False  # whether a circuit may need only the first look's examples


@dataclass(frozen=True)
class AuditTest:
    name: str
    rank: int  # in the report
    question: str
    claim: str  # what a pass supports, to follow "the circuit"
    measures: str  # what its `score` is
    run: Callable[[Audited, Values], Rounds[list[Finding]]]  # it is given the circuit's own values
    costs: Callable[[Audited], list[Cost]]
    needs: tuple[str, ...] = ()  # of `Audited`: "norms" or "folds"
    tasks_key: str | None = None  # the study key that lists its other tasks, and also asks for the test
    of_directions: bool = False  # whether it tests a swap of directions, by the metric and not by F

    def findings(self, subject: Audited, score: Callable[[list[Variant]], list[Values]]) -> list[Finding]:
        """Run the test by itself, and return what it finds.

        A run takes all of its tests through their `rounds` side by side.
        """
        rounds = self.rounds(subject)
        asked = next(rounds)
        while True:
            values = score(asked)
            try:
                asked = rounds.send(values)
            except StopIteration as end:
                return list(end.value)

    def rounds(self, subject: Audited) -> Rounds[list[Finding]]:
        """Run the whole test, beginning by asking for the circuit's own values."""
        [own] = yield [Variant("circuit", None, subject.circuit)]
        if self.of_directions:
            return (yield from self.run(subject, own))
        if subject.is_degenerate(own):
            return [
                Finding(
                    None,
                    NOT_APPLICABLE,
                    "The clean and the corrupt prompts score the same, so there is no F to test.",
                )
            ]
        findings = yield from self.run(subject, own)
        if not (undecided := own.too_noisy):
            return findings
        return [
            finding
            if finding.decision.outcome is Outcome.NOT_APPLICABLE
            else replace(finding, decision=undecided, note=f"{NO_BEHAVIOUR} {finding.note}")
            for finding in findings
        ]


def together(searches: Sequence[Rounds[T]]) -> Rounds[list[T]]:
    """Run their rounds at the same time, since each round has a fixed cost."""
    results: dict[int, T] = {}
    answers: dict[int, list[Values] | None] = dict.fromkeys(range(len(searches)))
    while answers:
        asked = {}
        for number, answer in answers.items():
            try:
                asked[number] = next(searches[number]) if answer is None else searches[number].send(answer)
            except StopIteration as end:
                results[number] = end.value
        values = iter((yield [variant for variants in asked.values() for variant in variants]))
        answers = {number: [next(values) for _ in variants] for number, variants in asked.items()}
    return [results[number] for number in range(len(searches))]
