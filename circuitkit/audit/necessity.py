"""Necessity (Shi et al. 2024): the model without the circuit, beside the model without others."""

from collections.abc import Sequence
from dataclasses import replace

from circuitkit.analyses.analysis import Variant
from circuitkit.audit import contest
from circuitkit.audit.outcomes import NOT_APPLICABLE, Finding, all_of
from circuitkit.audit.subject import Audited, AuditTest, Cost, Rounds, together
from circuitkit.audit.values import Values
from circuitkit.circuits.claims import NodeClaim, Placed


def _run(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    claim = subject.claim
    [rest] = yield [Variant("necessity", "complement", claim.model_without(claim.parts))]
    n_outside = len(claim.drawn(subject.rng(0), apart=True))
    if not claim.parts or 2 * n_outside < len(claim.parts):
        why = "Too little of the model is left to remove in its place." if claim.parts else "It is empty."
        return [Finding(None, NOT_APPLICABLE, f"{_without_it(rest)} {why}", rest.faithfulness())]
    contests = [_against(subject, rest, apart=True)]
    if claim.circuit.kind == "edges":
        contests.append(_against(subject, rest, apart=False))
    headline, *overlapping = yield from together(contests)
    if n_outside < len(claim.parts):
        headline = replace(
            headline,
            note=f"{headline.note} Only {n_outside:,} parts lie outside the circuit, so the random ones are "
            "smaller.",
        )
    elif isinstance(claim, NodeClaim) and 2 * _n_mlps(claim.parts, claim) > _n_mlps(claim.possible, claim):
        aside = (
            "The circuit has most of the MLPs, so the random ones take heads instead. Consider a "
            "`background`."
        )
        headline = replace(headline, note=f"{headline.note} {aside}")
    return [headline, *overlapping]


def _against(subject: Audited, rest: Values, apart: bool) -> Rounds[Finding]:
    """`rest` is the model without the circuit. With `apart`, the references have none of its parts."""
    claim, role, name = subject.claim, "necessity", "random"
    if not apart:
        role, name = "necessity reference", "overlapping"

    def draw(number: int) -> Variant:
        return Variant(
            role, f"{name}-{number}", claim.model_without(claim.drawn(subject.rng(number), apart=apart))
        )

    found = yield from contest.contest(rest, draw, nearer=False, most=contest.most_draws(subject))
    note = (
        f"{_without_it(rest)} That is a larger change than for {found.n_wins} of {len(found.references)} "
        f"random circuits of its size {'outside it' if apart else 'that may share its edges'}. Without "
        "one of "
        f"those, the model has F = {found.mean_faithfulness:z.2f} on average."
    )
    left = rest.faithfulness()
    decision = all_of([found.decision, left.below(1)])  # distance has no sign, and a removal may help
    return replace(found.finding(None if apart else name, note, left), decision=decision)


def _without_it(rest: Values) -> str:
    return f"Without the circuit, the model has F = {rest.faithfulness().value:z.2f}."


def _n_mlps(parts: Sequence[Placed], claim: NodeClaim) -> int:
    return sum(not claim.shape.is_head(part.node) for part in parts)


def _costs(subject: Audited) -> list[Cost]:
    return [Cost(1, 1), *[contest.cost(subject)] * (2 if subject.circuit.kind == "edges" else 1)]


NECESSITY = AuditTest(
    "necessity",
    1,
    "Does removing it hurt more than removing others?",
    "is needed",
    "F of the model without the circuit",
    _run,
    _costs,
)
