"""Equivalence (Shi et al. 2024): the circuit beats the model on about half of the examples."""

import math

from circuitkit.audit import intervals
from circuitkit.audit.outcomes import FAILED, LEVEL, NOT_APPLICABLE, PASSED, Decision, Finding, by_count
from circuitkit.audit.subject import Audited, AuditTest, Rounds
from circuitkit.audit.values import Values

MARGIN = 0.1
TIED = 1e-5  # in F: rounding, which is no evidence either way


def _run(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    yield []  # it needs no other circuit
    leads, total = own.circuit - own.clean, len(own.rows)
    n, k = int((abs(leads) > TIED * own.gap).sum()), int((leads > TIED * own.gap).sum())
    if not n:  # with ties split evenly, the share is within the margin if under twice that are not ties
        decision = intervals.share(0, total).below(2 * MARGIN)
        return [Finding(None, decision, "It equals the model on every example.")]
    note = f"The circuit's value is above the model's on {k:,} of {n:,} examples"
    note += f", leaving out {total - n:,} ties." if n < total else "."
    decision = by_count(_settled, k, n, "examples")
    if subject.metric == "kl":
        decision, note = NOT_APPLICABLE, f"{note} No circuit can have a lower `kl` than the model's 0."
    elif decision.n_needed:  # of examples that are not ties
        decision = decision._replace(n_needed=math.ceil(decision.n_needed * total / n))
    return [Finding(None, decision, note, intervals.share(k, n), p_value=_p_value(k, n))]


def _settled(k: int, n: int) -> Decision | None:
    share = intervals.share(k, n)
    if share.low >= 0.5 - MARGIN and share.high <= 0.5 + MARGIN:
        return PASSED
    return FAILED if _p_value(k, n) <= LEVEL else None


def _p_value(k: int, n: int) -> float:
    """Return the chance of a count at least so far from a half, if the true share is at the margin's edge."""
    fewer, edge = min(k, n - k), 0.5 + MARGIN
    return min(1.0, intervals.at_most(fewer, n, edge) + intervals.at_least(n - fewer, n, edge))


EQUIVALENCE = AuditTest(
    "equivalence",
    4,
    "Does it behave as the model does?",
    "behaves as the model does",
    "that share of the examples, which should be near a half",
    _run,
    lambda _: [],
)
