"""The other tasks that the audit scores a circuit on."""

from dataclasses import replace
from typing import NamedTuple

from circuitkit.circuits.circuit import Circuit
from circuitkit.data.tasks import DEFAULT_EXAMPLES
from circuitkit.errors import InputError, at
from circuitkit.prompts.marks import unseen
from circuitkit.prompts.table import column_name
from circuitkit.study.circuits import one_graph
from circuitkit.study.models import Model
from circuitkit.study.notes import Notes
from circuitkit.study.preparing import make_setting
from circuitkit.study.request import Request
from circuitkit.study.schema import RelatedTaskEntry
from circuitkit.study.setting import Setting
from circuitkit.study.tasks import Task
from circuitkit.study.wanted import fit

MOST_DRAWN_UNRELATED = 1024  # a built-in task that the study has not named may have few distinct prompts


class RelatedTask(NamedTuple):
    setting: Setting
    own_circuit: Circuit | None


def plan_related(
    request: Request, notes: Notes, model: Model, task: Task, test: str, seen: frozenset[str]
) -> RelatedTask:
    """Plan another task, without the pairs that any circuit of the study was found on."""
    study, drawn, graph = request.study, isinstance(task.prompts, str), None
    task.require_pairs(f"the test `{test}`")
    name = task.entry.circuit if isinstance(task.entry, RelatedTaskEntry) else None
    if name:
        with at(f"`circuit: {name}` of {task.label}"):
            graph = model.fitted(one_graph(request, name, notes.warn), notes.warn)
        seen |= graph.found_on
    wanted = study.n_examples or (DEFAULT_EXAMPLES if drawn else None)
    if test == "specificity" and wanted and not study.unrelated:
        wanted = min(wanted, MOST_DRAWN_UNRELATED)
    encoder = task.encoder(model, wanted or 0, study.seed, notes.warn)
    every_row = range(len(encoder.table.rows))
    rows = unseen(encoder, every_row, seen)
    if drawn and not rows:  # a larger draw extends a smaller one
        encoder = task.encoder(model, (wanted or 0) + len(seen), study.seed, notes.warn)
        every_row = range(len(encoder.table.rows))
        rows = unseen(encoder, every_row, seen)
    if not rows:
        raise InputError(
            f"{encoder.table.source}: a circuit of the study was found on every pair here, so the test "
            f"`{test}` has none to score it on. Add other pairs, or give its entry `held_out: false`."
        )
    if len(rows) < len(every_row):
        notes.warn(
            f"{encoder.table.source}: {len(every_row) - len(rows)} of {len(every_row)} rows are pairs that a "
            "circuit was found on, and are left out."
        )
    if (
        test == "specificity"
    ):  # an unrelated task has neither the main one's mean set nor, as a rule, its groups
        has_groups = column_name(study.mean.group_by or "") in encoder.table.columns
        mean = study.mean.model_copy(update={"path": None} | ({} if has_groups else {"group_by": None}))
        request = replace(request, study=study.model_copy(update={"mean": mean}))
    setting = make_setting(request, model, task, encoder, rows[:wanted], notes.warn)
    for warning in encoder.warnings():
        notes.warn(warning)
    with at(f"`circuit: {name}` of {task.label} on {model.label}"):
        return RelatedTask(setting, fit(setting, "", graph).circuit if graph else None)
