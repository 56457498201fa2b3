"""What the tests on other tasks share."""

import math
from collections.abc import Sequence
from dataclasses import replace

from circuitkit.audit.outcomes import NOT_APPLICABLE, Estimate, Finding, all_of

NOT_SHOWN = "There, the gap between the clean and the corrupt prompts cannot be told from 0."


def degenerate(task: str) -> Finding:
    return Finding(task, NOT_APPLICABLE, f"On {task} the baselines are degenerate.")


def with_headline(rows: Sequence[Finding], key: str) -> list[Finding]:
    """It has the lowest score, and passes if every task does."""
    judged = [row for row in rows if row.decision != NOT_APPLICABLE]
    if not judged:
        why = f"No task under the study key `{key}` could score this circuit."
        return [Finding(None, NOT_APPLICABLE, why), *rows]
    lowest, decision = min(judged, key=_score), all_of([row.decision for row in judged])
    deciding = lowest if lowest.decision == decision else next(x for x in judged if x.decision == decision)
    note = lowest.note if deciding is lowest else f"{lowest.note} {deciding.note}"
    return [replace(lowest, detail=None, decision=decision, note=note), *rows]


def _score(row: Finding) -> float:
    return (
        row.score.value if isinstance(row.score, Estimate) else math.inf if row.score is None else row.score
    )
