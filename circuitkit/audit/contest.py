"""Shi et al.'s quantile test, in rounds: does the circuit beat over nine in ten of its references?

It looks at the count of wins three times. It passes at the second look if all are wins, or at the last by
a p-value that counts the chance of that earlier pass. Each look may fail it at a third of the level.
"""

import math
from collections.abc import Callable
from statistics import fmean, median
from typing import NamedTuple

from circuitkit.analyses.analysis import Variant
from circuitkit.audit import intervals
from circuitkit.audit.outcomes import FAILED, LEVEL, PASSED, Decision, Estimate, Finding, Outcome, by_count
from circuitkit.audit.subject import Audited, Cost, Rounds
from circuitkit.audit.values import Values

QUANTILE = 0.9
FIRST_LOOK, SECOND_LOOK, SHI_DRAWS = 8, 36, 100  # 36 leaves room in the level for Shi et al.'s 96 of 100
TIED = 0.01  # in F: distances that differ by less are no win


class Contest(NamedTuple):
    own: Values  # on the references' examples
    references: list[Values]
    n_wins: int

    @property
    def p_value(self) -> float:
        return p_value(self.n_wins, len(self.references))

    @property
    def decision(self) -> Decision:
        return decide(self.n_wins, len(self.references))

    @property
    def mean_faithfulness(self) -> float:
        gains = (values.mean(values.circuit - values.corrupt) for values in self.references)
        gap = self.references[0].mean(self.references[0].clean - self.references[0].corrupt)
        return fmean(gains) / gap if gap else 0.0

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
        references += yield [draw(number) for number in range(len(references), look)]
        ours = own.on(references[0].rows)
        leads = [math.sqrt(r.distance_to_model) - math.sqrt(ours.distance_to_model) for r in references]
        result = Contest(ours, references, sum((x if nearer else -x) > TIED * own.gap for x in leads))
        if result.decision.outcome is not Outcome.INCONCLUSIVE:
            break
    return result


def most_draws(subject: Audited, usual: int = SHI_DRAWS) -> int:
    return max(usual, subject.n_random)


def cost(subject: Audited, usual: int = SHI_DRAWS, n_examples: int | None = None) -> Cost:
    return Cost(FIRST_LOOK, most_draws(subject, usual), n_examples)
