"""The illusion of Makelov et al. 2023 (arXiv:2311.17030): a direction that works through a dormant path.

Swapping a direction can change the answer although swapping all of its site does not. The direction then has
one part that tells the prompts apart and is never read, and another that is read and is never used.
"""

from dataclasses import replace

from circuitkit.analyses.analysis import Variant
from circuitkit.audit.outcomes import LEVEL, NONE_FOUND, NOT_APPLICABLE, PASSED, Finding, all_of
from circuitkit.audit.subject import Audited, AuditTest, Cost, Rounds
from circuitkit.audit.values import Values
from circuitkit.interventions import DENOISING

HALF = 0.5
_STAND_INS = {"whole site": "all of its site", "read part": "its part that the model reads"}


def _run(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    circuit, directions = subject.circuit, subject.graph.directions
    assert circuit.units
    in_stream = any(site.directions and site.name.startswith("r") for site in circuit.units.listed)
    names = list(_STAND_INS)[: 1 if in_stream else None]  # the model reads all of the stream
    values = yield [
        Variant("illusion", name, circuit.with_directions(replace(directions, standing_for=name)))
        for name in names
    ]
    before = own.corrupt if subject.intervention == DENOISING.name else own.clean
    effect, details, shares = own.circuit - before, [], []
    if not own.mean(effect):
        return [Finding(None, NOT_APPLICABLE, "Swapping the direction changes nothing.")]
    for name, other in zip(names, values, strict=True):
        share = own.ratio(other.circuit - before, effect, LEVEL / len(names))
        shares.append(share)
        note = f"Swapping {_STAND_INS[name]} changes the metric by {own.mean(other.circuit - before):+z.2f}."
        details.append(Finding(name, share.above(HALF), note, share, statistic=own.mean(other.circuit)))
    decision = all_of([detail.decision for detail in details])
    note = " ".join(
        [
            f"Swapping the direction changes the metric by {own.mean(effect):+z.2f}.",
            *(x.note for x in details),
        ]
    )
    least = min(shares, key=lambda share: share.value)
    headline = Finding(None, NONE_FOUND if decision == PASSED else decision, note, least)
    return [headline, *details]


ILLUSION = AuditTest(
    "illusion",
    99,
    "Do the whole site, and the direction's part that the model reads, each have half of its effect?",
    "is a direction that the model itself uses",
    "the share of the direction's effect that the weaker stand-in has",
    _run,
    lambda subject: [Cost(1, len(_STAND_INS))],
    of_directions=True,
)
