"""How evidence becomes an outcome, and the row of `audit` that states it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from circuitkit.facts import Facts

LEVEL = 0.05
MOST_NEEDED = 1_000_000  # stands for any larger number too


class Outcome(StrEnum):
    PASS = "pass"
    NONE_FOUND = "none found"  # the best outcome of a test that looks for a fault
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    NOT_APPLICABLE = "not applicable"


class Decision(NamedTuple):
    outcome: Outcome
    n_needed: int | None = None  # in all, to decide what is inconclusive
    unit: str = "examples"  # or draws
    leans_to_pass: bool = True


PASSED, FAILED = Decision(Outcome.PASS), Decision(Outcome.FAIL)
NONE_FOUND, NOT_APPLICABLE = Decision(Outcome.NONE_FOUND), Decision(Outcome.NOT_APPLICABLE)


def undecided(n: int, reach: float, distance: float, leans_to_pass: bool) -> Decision:
    """An interval's `reach` shrinks as the root of n, and must get below the `distance` to the bar."""
    if math.isinf(reach):  # one example has no spread
        needed = n + 1.0
    else:
        needed = n * (reach / distance) ** 2 if distance > reach / MOST_NEEDED else MOST_NEEDED
    return Decision(
        Outcome.INCONCLUSIVE, max(n + 1, min(math.ceil(needed), MOST_NEEDED)), "examples", leans_to_pass
    )


def by_count(decide: Callable[[int, int], Decision | None], k: int, n: int, unit: str) -> Decision:
    """Decide on k successes of n. If `decide` cannot, n grows at the same share of successes until it can."""
    if decision := decide(k, n):
        return decision
    needed = n
    while decision is None and needed < MOST_NEEDED:
        needed = min(math.ceil(1.05 * needed), MOST_NEEDED)
        decision = decide(round(needed * k / n), needed)
    return Decision(Outcome.INCONCLUSIVE, needed, unit, leans_to_pass=decision != FAILED)


def opposite(decision: Decision) -> Decision:
    if decision.outcome is Outcome.INCONCLUSIVE:
        return decision._replace(leans_to_pass=not decision.leans_to_pass)
    return {PASSED: FAILED, FAILED: PASSED}[decision]


def all_of(decisions: Sequence[Decision]) -> Decision:
    """One failure decides it, so what is needed is the least that would show one, or else enough for all."""
    if FAILED in decisions:
        return FAILED
    open_ones = [decision for decision in decisions if decision.outcome is Outcome.INCONCLUSIVE]
    if failing := [decision for decision in open_ones if not decision.leans_to_pass]:
        return min(failing, key=lambda decision: decision.n_needed or 0)
    if open_ones:
        return max(open_ones, key=lambda decision: decision.n_needed or 0)
    return next((decision for decision in decisions if decision != NOT_APPLICABLE), NOT_APPLICABLE)


def any_of(decisions: Sequence[Decision]) -> Decision:
    return opposite(all_of([opposite(decision) for decision in decisions]))


class Estimate(NamedTuple):
    """An estimate comes with its interval."""

    value: float
    low: float
    high: float
    n: int
    reach: float  # half the interval's width, by an approximation that is finite from two examples on

    def above(self, bar: float) -> Decision:
        if self.low >= bar:
            return PASSED
        if self.high < bar:
            return FAILED
        return undecided(self.n, self.reach, abs(self.value - bar), self.value >= bar)

    def below(self, bar: float) -> Decision:
        return opposite(self.above(bar))

    def size(self) -> "Estimate":
        """Return the estimate of its absolute value."""
        low, high = max(0.0, self.low, -self.high), max(self.high, -self.low)
        return Estimate(abs(self.value), low, high, self.n, self.reach)


@dataclass(frozen=True)
class AuditRow(Facts):
    """These are the columns of the view `audit` that a manifest keeps."""

    outcome: str
    note: str
    score: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    p_value: float | None = None
    statistic: float | None = None
    reference: float | None = None
    n_draws: int | None = None
    n_wins: int | None = None
    n_needed: int | None = None
    needs: str | None = None  # examples, or draws
    earlier_rules: bool | None = None  # set only by the store's migration


@dataclass(frozen=True)
class Finding:
    """A row of `audit`. A test's headline has no `detail`."""

    detail: str | None
    decision: Decision
    note: str
    score: Estimate | float | None = None
    p_value: float | None = field(default=None, kw_only=True)
    statistic: float | None = field(default=None, kw_only=True)  # the paper's, where `score` is not that
    reference: float | None = field(default=None, kw_only=True)  # what that is set against
    n_draws: int | None = field(default=None, kw_only=True)
    n_wins: int | None = field(default=None, kw_only=True)

    @property
    def row(self) -> AuditRow:
        note, (outcome, n_needed, unit, _) = self.note, self.decision
        if n_needed:
            note += (
                f" {'Over' if n_needed >= MOST_NEEDED else 'About'} {n_needed:,} "
                f"{'random draws' if unit == 'draws' else unit} would decide it."
            )
        score, low, high = self.score[:3] if isinstance(self.score, Estimate) else (self.score, None, None)
        return AuditRow(
            outcome.value,
            note,
            score,
            low,
            high,
            p_value=self.p_value,
            statistic=self.statistic,
            reference=self.reference,
            n_draws=self.n_draws,
            n_wins=self.n_wins,
            n_needed=n_needed,
            needs=unit if n_needed else None,
        )
