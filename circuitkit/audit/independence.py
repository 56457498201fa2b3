"""Independence (Shi et al. 2024): without the circuit, the model no longer tracks itself across examples.

A corrupt prompt shares its template with the clean one, so even the corrupt run may track the model. Only
tracking beyond that counts against the circuit.
"""

import math

import numpy

from circuitkit.analyses.analysis import Variant
from circuitkit.audit import intervals
from circuitkit.audit.hsic import features, hsic, shared_width
from circuitkit.audit.outcomes import (
    FAILED,
    LEVEL,
    NONE_FOUND,
    NOT_APPLICABLE,
    Decision,
    Estimate,
    Finding,
    Outcome,
    undecided,
)
from circuitkit.audit.subject import Audited, AuditTest, Cost, Rounds
from circuitkit.audit.values import Values
from circuitkit.engine import Floats

N_PERMUTATIONS, N_RESAMPLES = 999, 400
FEWEST_EXAMPLES = 30  # fewer would often miss a correlation of 0.5
FLAT = 1e-5  # in F
FOR_POWER = 1.96 + 0.84  # standard errors, from which a test at the level finds an effect four times in five


def _run(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    [rest] = yield [Variant("independence", "complement", subject.claim.model_without(subject.claim.parts))]
    n, too_few = len(rest.rows), Decision(Outcome.INCONCLUSIVE, FEWEST_EXAMPLES)
    if rest.clean.std() <= FLAT * own.gap:
        return [
            Finding(
                None, NOT_APPLICABLE, "The model has one value on every example, so nothing can track it."
            )
        ]
    if rest.circuit.std() <= FLAT * own.gap:
        decision = NONE_FOUND if n >= FEWEST_EXAMPLES else too_few
        return [Finding(None, decision, "Without it the model has one value on every example.")]

    width, seed = shared_width(rest.clean, rest.circuit), subject.rng("independence").getrandbits(64)
    model, without, corrupt = (features(x, width) for x in (rest.clean, rest.circuit, rest.corrupt))
    statistic, reference = hsic(without, model), hsic(corrupt, model)
    p_value, corrupt_p_value = _p_value(without, model, seed), _p_value(corrupt, model, seed)
    correlation = _correlation(rest.circuit, rest.clean)
    note = (
        f"Without the circuit, the model has a correlation of {correlation.value:z.2f} with the whole "
        "model, and an "
        f"HSIC (a measure of any dependence) of {statistic:.2g}. The corrupt run has {reference:.2g} (p = "
        f"{corrupt_p_value:.2g})."
    )
    least_excess = _least_excess(without, corrupt, model, seed) if p_value <= LEVEL else 0.0
    if least_excess > 0:
        decision = FAILED
    elif p_value <= LEVEL < corrupt_p_value and statistic > reference:
        decision = undecided(n, statistic - reference - least_excess, statistic - reference, False)
    elif n < FEWEST_EXAMPLES:
        decision = too_few
    else:
        decision = NONE_FOUND
        note += " It tracks the model no more than that does." if p_value <= LEVEL else ""
        visible = math.tanh(FOR_POWER / math.sqrt(n - 3))
        note += f" {n:,} examples would show a correlation from about {visible:.2f}."
    return [
        Finding(None, decision, note, correlation, p_value=p_value, statistic=statistic, reference=reference)
    ]


def _p_value(first: Floats, second: Floats, seed: int) -> float:
    rng, observed = numpy.random.default_rng(seed), hsic(first, second) * (1 - 1e-9)
    n_as_large = sum(hsic(rng.permutation(first), second) >= observed for _ in range(N_PERMUTATIONS))
    return (1 + n_as_large) / (1 + N_PERMUTATIONS)


def _least_excess(without: Floats, corrupt: Floats, model: Floats, seed: int) -> float:
    """Return the bootstrap's lower bound for the HSIC without the circuit, less the corrupt run's."""
    resamples = numpy.random.default_rng(seed).integers(len(model), size=(N_RESAMPLES, len(model)))
    excesses = [hsic(without[rows], model[rows]) - hsic(corrupt[rows], model[rows]) for rows in resamples]
    rounding = 1e-3 * hsic(without, model)
    return float(numpy.quantile(excesses, LEVEL)) - rounding


def _correlation(x: Floats, y: Floats) -> Estimate:
    """Return Pearson's correlation, with Fisher's interval."""
    r, n = float(numpy.corrcoef(x, y)[0, 1]), len(x)
    reach = intervals.t_point(math.inf, LEVEL) / math.sqrt(n - 3) if n > 3 else math.inf
    z = math.atanh(r * (1 - 1e-12))
    return Estimate(r, math.tanh(z - reach), math.tanh(z + reach), n, reach)


INDEPENDENCE = AuditTest(
    "independence",
    5,
    "Is the rest of the model unrelated to the behaviour?",
    "leaves no trace when it is removed",
    "that correlation",
    _run,
    lambda _: [Cost(1, 1)],
)
