"""Shi et al.'s quantile test, in rounds: does the circuit beat over nine in ten of its references?

It looks at the count of wins three times. It passes at the second look if all are wins, or at the last by
a p-value that counts the chance of that earlier pass. Each look may fail it at a third of the level.

Each reference is scored on a growing sample, as in screening, until it is known whether the circuit wins.
"""

import math
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import numpy

from circuitkit.analyses.analysis import Variant
from circuitkit.audit import intervals, sequential
from circuitkit.audit.outcomes import FAILED, LEVEL, PASSED, Decision, Estimate, Finding, Outcome, by_count
from circuitkit.audit.subject import Audited, Cost, Rounds
from circuitkit.audit.values import Values

QUANTILE = 0.9
FIRST_LOOK, SECOND_LOOK, SHI_DRAWS = 8, 36, 100  # 36 leaves room in the level for Shi et al.'s 96 of 100
TIED = 0.01  # in F: distances that differ by less are no win


class Contest(NamedTuple):
    own: Values
    references: list[Values]  # each on as many examples as it needed
    n_wins: int

    @property
    def p_value(self) -> float:
        return p_value(self.n_wins, len(self.references))

    @property
    def decision(self) -> Decision:
        return decide(self.n_wins, len(self.references))

    @property
    def mean_reference(self) -> Values:
        """Return the references' mean values, on the examples that all of them have."""
        smallest = min(self.references, key=lambda values: len(values.rows))
        each = [values.on(smallest.rows).circuit for values in self.references]
        return smallest._replace(circuit=numpy.mean(each, axis=0))

    @property
    def mean_faithfulness(self) -> float:
        return self.mean_reference.faithfulness().value

    def finding(self, detail: str | None, note: str, score: Estimate) -> Finding:
        return Finding(
            detail,
            self.decision,
            note,
            score,
            p_value=self.p_value,
            statistic=self.own.distance_to_model,
            reference=median(values.distance_to_model for values in self.references),
            n_draws=len(self.references),
            n_wins=self.n_wins,
        )


def p_value(n_wins: int, n_draws: int) -> float:
    """Return the chance of so many wins, or of having passed at the second look, at the quantile itself."""
    so_many = intervals.at_least(n_wins, n_draws, QUANTILE)
    if n_draws <= SECOND_LOOK:
        return so_many
    fewer_later = intervals.at_most(n_wins - SECOND_LOOK - 1, n_draws - SECOND_LOOK, QUANTILE)
    return min(1.0, so_many + QUANTILE**SECOND_LOOK * fewer_later)


def decide(n_wins: int, n_draws: int) -> Decision:
    return by_count(_settled, n_wins, n_draws, "draws")


def _settled(n_wins: int, n_draws: int) -> Decision | None:
    if p_value(n_wins, n_draws) <= LEVEL:
        return PASSED
    return FAILED if intervals.at_most(n_wins, n_draws, QUANTILE) <= LEVEL / 3 else None


def contest(own: Values, draw: Callable[[int], Variant], nearer: bool, most: int) -> Rounds[Contest]:
    """The circuit wins by being `nearer` the model than a reference is, or else by being further."""
    references: list[Values] = []
    for look in sorted({FIRST_LOOK, SECOND_LOOK, most}):
        drawn = [draw(number) for number in range(len(references), look)]
        references += yield from _until_settled(own, drawn, nearer)
        result = Contest(own, references, sum(_is_won(own, values, nearer) for values in references))
        if result.decision.outcome is not Outcome.INCONCLUSIVE:
            break
    return result


def _until_settled(own: Values, references: list[Variant], nearer: bool) -> Rounds[list[Values]]:
    n_examples = round(own.weights.sum())
    sizes = sequential.sizes_of_looks(min(references[0].n_examples or n_examples, n_examples))
    found, going = dict[int, Values](), list(range(len(references)))
    for size in sizes:
        asked = [references[number] for number in going]
        if size < sizes[-1]:
            asked = [variant._replace(n_examples=size) for variant in asked]
        found.update(zip(going, (yield asked), strict=True))
        if not (going := [n for n in going if not _is_settled(own, found[n], nearer, len(sizes))]):
            break
    return list(found.values())


def _bar(own: Values, reference: Values, nearer: bool) -> float:
    """Return the distance to the model that a reference must be beyond, for the circuit to win."""
    margin = TIED * own.gap
    return max(0, math.sqrt(own.on(reference.rows).distance_to_model) + (margin if nearer else -margin)) ** 2


def _is_won(own: Values, reference: Values, nearer: bool) -> bool:
    bar = _bar(own, reference, nearer)
    return reference.distance_to_model > bar if nearer else reference.distance_to_model < bar


def _is_settled(own: Values, reference: Values, nearer: bool, n_looks: int) -> bool:
    """Compare the two circuits' squared errors example by example, in units of F."""
    ours, unit = own.on(reference.rows), own.gap**2
    excess = numpy.square(reference.circuit - reference.clean) - numpy.square(ours.circuit - ours.clean)
    interval = sequential.ratio_at_look(reference, excess, numpy.full_like(excess, unit), n_looks)
    return not interval.low <= (_bar(own, reference, nearer) - ours.distance_to_model) / unit <= interval.high


def most_draws(subject: Audited, usual: int = SHI_DRAWS) -> int:
    return max(usual, subject.n_random)


def cost(subject: Audited, usual: int = SHI_DRAWS, n_examples: int | None = None) -> Cost:
    return Cost(FIRST_LOOK, most_draws(subject, usual), n_examples, stops_early=True)
