"""Planning discovery alone, as `circuitkit discover` and `Pipeline.discover` ask for it."""

from collections.abc import Sequence

from circuitkit.data.tasks import DEFAULT_EXAMPLES
from circuitkit.discovery.options import SIZES
from circuitkit.errors import InputError
from circuitkit.prompts.encode import Encoder
from circuitkit.study import split
from circuitkit.study.discovery import plan_entry, with_other_circuit
from circuitkit.study.models import Model, plan_models
from circuitkit.study.notes import Notes
from circuitkit.study.plan import Plan
from circuitkit.study.request import Request
from circuitkit.study.schema import CircuitEntry, Study
from circuitkit.study.tasks import Task, Warn, plan_tasks, read_tasks


def plan_discovery(request: Request, entry: CircuitEntry, for_evaluation: bool = False) -> Plan:
    """Plan one entry on the study's model and task. With `for_evaluation`, some examples are held out."""
    notes = Notes(keep_going=False)
    read, models = read_tasks(request, request.study.task), plan_models(request)
    tasks = plan_tasks(read, models)
    _check_is_one_circuit(request.study, entry, len(tasks) * len(models))
    [task], [model] = tasks, models
    encoder, found_on = _rows_to_find_on(request.study, entry, model, task, for_evaluation, notes.warn)
    if for_evaluation:
        entry = entry.model_copy(update={"n_examples": len(found_on)})
    discovery = plan_entry(request, entry, model, task, encoder, found_on, notes.warn)
    discovery = with_other_circuit(discovery, [], [], request, notes.warn)
    for warning in encoder.warnings():
        notes.warn(warning)
    return Plan(request, "discover", models, [discovery], notes.warnings)


def _check_is_one_circuit(study: Study, entry: CircuitEntry, n_settings: int) -> None:
    if n_settings > 1:
        raise InputError("one file holds one graph, and this study is a grid. Name one model and one task.")
    if len(entry.picks) > 1:
        raise InputError(f"this finds one circuit. Give one of {', '.join(SIZES)}, with one value.")
    if study.held_out and entry.n_examples and not study.split.column:
        raise InputError(
            "with `held_out: true`, the study decides which rows are for discovery. Use `split.n_examples`."
        )


def _rows_to_find_on(
    study: Study, entry: CircuitEntry, model: Model, task: Task, for_evaluation: bool, warn: Warn
) -> tuple[Encoder, Sequence[int]]:
    drawn = isinstance(task.prompts, str)
    study_splits = (for_evaluation and entry.held_out) or study.held_out or bool(study.split.column)
    count = entry.n_examples or (None if study_splits else study.n_examples)
    usual = count or task.spared_for_discovery(model, entry.method.n_examples, study.seed)
    n_drawn = count or study.split.n_examples or max(DEFAULT_EXAMPLES, usual)
    encoder = task.encoder(model, n_drawn, study.seed, warn)
    rows, n_rows = split.RowChooser(study, encoder, drawn, warn), len(encoder.table.rows)
    if study_splits or entry.n_examples:
        found_on = rows.to_find_on(count, usual)
    elif drawn or not entry.held_out:
        found_on = rows.to_find_on(count or n_rows, usual)
    else:  # some of a file's rows are left to score the circuit on
        found_on = rows.to_find_on(count if count and count < n_rows else None, most=n_rows)
    return encoder, found_on
