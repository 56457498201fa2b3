"""Specificity: removing the circuit hurts its own task more than it hurts unrelated ones."""

from circuitkit.analyses.analysis import Variant
from circuitkit.audit import intervals
from circuitkit.audit.other_tasks import NOT_SHOWN, degenerate, with_headline
from circuitkit.audit.outcomes import LEVEL, NOT_APPLICABLE, Finding
from circuitkit.audit.subject import Audited, AuditTest, Cost, Rounds, together
from circuitkit.audit.values import Values

LEAST_LEAD = 0.05  # in F


def _run(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    rows = yield from together([_on_task(subject, task) for task in subject.other_tasks])
    return with_headline(rows, "unrelated")


def _on_task(subject: Audited, task: str) -> Rounds[Finding]:
    claim, other, level = subject.claim, subject.other_tasks[task], LEVEL / len(subject.other_tasks)
    if other.unusable:
        return Finding(task, NOT_APPLICABLE, other.unusable)
    without = claim.model_without_anywhere() if other.lacks_positions else claim.model_without(claim.parts)
    here, there = yield [
        Variant("specificity", "complement", claim.model_without(claim.parts)),
        Variant("specificity", task, without, task=task),
    ]
    if subject.is_degenerate(there):
        return degenerate(task)
    f_here, f_there = here.faithfulness(level), there.faithfulness(level)
    note = f"Without it the model has F = {f_here.value:z.2f} here, and {f_there.value:z.2f} on {task}."
    if other.lacks_positions:
        note += " That task lacks its positions, so there its parts are removed at every token."
    if undecided := there.too_noisy:
        return Finding(task, undecided, f"{note} {NOT_SHOWN}", f_there.value - f_here.value)
    lead = intervals.difference(f_there, f_here)
    return Finding(task, lead.above(LEAST_LEAD), note, lead, statistic=f_here.value, reference=f_there.value)


def _costs(subject: Audited) -> list[Cost]:
    count = len(subject.other_tasks) + bool(subject.other_tasks)
    return [Cost(count, count)]


SPECIFICITY = AuditTest(
    "specificity",
    10,
    "Does removing it spare other tasks?",
    "is specific to its task",
    "how much more of the other task survives, in F",
    _run,
    _costs,
    tasks_key="unrelated",
)
