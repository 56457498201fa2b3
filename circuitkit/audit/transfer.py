"""Robustness and generalization (Hanna et al. 2024): F on other tasks, as a share of F on this one."""

import math
from functools import partial

from circuitkit.analyses.analysis import Variant
from circuitkit.audit import intervals
from circuitkit.audit.contest import TIED
from circuitkit.audit.other_tasks import NOT_SHOWN, degenerate, with_headline
from circuitkit.audit.outcomes import LEVEL, NOT_APPLICABLE, Estimate, Finding, all_of
from circuitkit.audit.subject import Audited, AuditTest, Cost, Rounds, together
from circuitkit.audit.values import Values

KEEPS = 0.8  # of F here, or of the F of that task's own circuit
CARRIES = 0.5  # of the way from the background alone to the model. Without this, 0.1 against 0.1 would pass


def _run(test: str, subject: Audited, own: Values) -> Rounds[list[Finding]]:
    rows = yield from together([_on_task(test, subject, own, task) for task in subject.other_tasks])
    return with_headline(rows, test)


def _on_task(test: str, subject: Audited, own: Values, task: str) -> Rounds[Finding]:
    other, level = subject.other_tasks[task], LEVEL / len(subject.other_tasks)
    if why := other.unusable or other.lacks_positions:
        return Finding(task, NOT_APPLICABLE, why)
    references = {f"nothing claimed on {task}": subject.claim.floor}
    if other.own_circuit:
        references[f"the own circuit of {task}"] = other.own_circuit
    there, floor, *rivals = yield [
        Variant(test, task, subject.circuit, task=task),
        *(Variant(f"{test} reference", name, circuit, task=task) for name, circuit in references.items()),
    ]
    if subject.is_degenerate(there):
        return degenerate(task)

    f_here, f_there = own.faithfulness(level), there.faithfulness(level)
    note = f"F is {f_there.value:z.2f} on {task}, against {f_here.value:z.2f} here."
    share = _share(f_there, f_here) if own.faithfulness().low > 0 else None
    if undecided := there.too_noisy:
        return Finding(task, undecided, f"{note} {NOT_SHOWN}", share and share.value)
    carried = there.ratio(there.circuit - floor.circuit, there.clean - floor.circuit, level)
    if carried.high < CARRIES:
        note += f" It recovers only {carried.value:z.2f} of that task."
    if not rivals:
        if share is None:
            note += " That cannot be told from 0, so there is no ratio."
        kept = share.above(KEEPS) if share else f_here.above(TIED)
        return Finding(task, all_of([carried.above(CARRIES), kept]), note, share)
    [rival] = rivals
    f_rival = rival.faithfulness().value
    beside = there.ratio(there.circuit - there.corrupt, rival.circuit - there.corrupt, level)
    note += f" That task's own circuit has {f_rival:z.2f}."
    decisions = [carried.above(CARRIES)]
    if f_rival > 0:  # else there is nothing to keep a share of
        decisions.append(beside.above(KEEPS))
    return Finding(task, all_of(decisions), note, share, statistic=beside.value, reference=f_rival)


def _share(top: Estimate, bottom: Estimate) -> Estimate:
    """The two tasks have other examples, so their errors add in squares."""
    value = top.value / bottom.value
    reach = math.hypot(intervals.half_width(top), value * intervals.half_width(bottom) if value else 0)
    return intervals.around(value, reach / bottom.value, min(top.n, bottom.n))


def _costs(subject: Audited) -> list[Cost]:
    count = sum(3 if other.own_circuit else 2 for other in subject.other_tasks.values())
    return [Cost(count, count)]


def _test(name: str, rank: int, question: str, claim: str) -> AuditTest:
    return AuditTest(
        name,
        rank,
        question,
        claim,
        "F on the other task, divided by F here",
        partial(_run, name),
        _costs,
        tasks_key=name,
    )


ROBUSTNESS = _test("robustness", 8, "Does it survive rewording?", "survives rewording")
GENERALIZATION = _test("generalization", 9, "Does it carry related behaviours?", "carries related tasks")
