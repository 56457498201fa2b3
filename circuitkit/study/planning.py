"""From a request to a plan. All bad input is refused here, before any heavy work."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import is_unit
from circuitkit.data.tasks import DEFAULT_EXAMPLES
from circuitkit.discovery.method import Method
from circuitkit.discovery.options import SIZES
from circuitkit.errors import InputError, at, choices, shown
from circuitkit.interventions import INTERVENTIONS
from circuitkit.study import split
from circuitkit.study.circuits import Given, given_graphs, with_edits
from circuitkit.study.discovery import Discovery, plan_entry, scored_where, with_other_circuit
from circuitkit.study.expectations import check_expectations
from circuitkit.study.maps import check_maps
from circuitkit.study.models import Model, plan_models
from circuitkit.study.notes import Notes
from circuitkit.study.plan import Plan
from circuitkit.study.related import plan_related
from circuitkit.study.request import Request
from circuitkit.study.schema import CircuitEntry, MeanSet, Split, Study
from circuitkit.study.setting import Setting, make_setting
from circuitkit.study.tasks import Task, plan_tasks, read_tasks, related_tasks
from circuitkit.study.wanted import Candidate, fit


@dataclass
class _Draft:
    """What has been planned so far."""

    request: Request
    notes: Notes
    models: list[Model]
    settings: list[Setting] = field(default_factory=list)
    discoveries: list[Discovery] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)  # of each circuit, by its name

    def claim(self, name: str, origin: str) -> None:
        if name in self.origins:
            raise InputError(
                f"two circuits are named {shown(name)}: {self.origins[name]} and {origin}. Rename one, or "
                "give its entry a `name`."
            )
        self.origins[name] = origin


def make_plan(request: Request, keep_going: bool = False) -> Plan:
    study, notes = request.study, Notes(keep_going)
    _check_analyses_have_circuits(study)
    read, models = read_tasks(request, study.task), plan_models(request)
    tasks = plan_tasks(read, models)
    other_tasks = {task: related_tasks(request, task, models) for task in tasks}
    given = list(given_graphs(request, notes))
    _check_keys_are_used(study, given, notes)
    if request.together:
        request = replace(request, seen=request.seen.union(*(circuit.avoids for circuit in given)))
    draft = _Draft(request, notes, models)
    settings = {(model, task): _add_settings(draft, model, task, given) for model in models for task in tasks}
    avoided = frozenset[str]().union(
        request.seen,
        *(circuit.avoids for circuit in given),
        *(discovery.seen for discovery in draft.discoveries if discovery.entry.held_out),
    )
    related = {}
    for model, task in settings:
        related[model, task] = {
            test: [plan_related(request, notes, model, other, test, avoided) for other in others]
            for test, others in other_tasks[task].items()
        }
    for setting in draft.settings:
        check_maps(study, setting, notes.warn)
    _add_circuits(draft, given, list(settings.values()))
    _add_edits(draft)
    plan = Plan(
        request,
        "run",
        models,
        draft.discoveries,
        notes.warnings,
        settings=draft.settings,
        related=related,
        candidates=draft.candidates,
        names=list(draft.origins),
        keep_going=keep_going,
        failures=notes.failures,
    )
    if study.curves and not plan.has_scored_graphs:
        notes.warn("`curves` is not used: no circuit of the study is a scored graph.")
    if study.expect:
        check_expectations(study, plan.score_names, plan.has_scored_graphs)
    return replace(plan, warnings=list(notes.warnings))


def _check_keys_are_used(study: Study, given: Sequence[Given], notes: Notes) -> None:
    interventions = [INTERVENTIONS[name] for name in study.interventions]
    interventions += [INTERVENTIONS[entry.intervention] for entry in study.circuits if entry.intervention]
    unused = MeanSet(path=study.mean.path if any(how.trained for how in interventions) else None)
    if study.mean.model_dump() != unused.model_dump() and not any(how.uses_mean_set for how in interventions):
        notes.warn("`mean` is not used: the study has no mean intervention.")
    elif "align" in study.mean.model_fields_set and not any(how.positional for how in interventions):
        notes.warn("`mean.align` is not used: the study has no positional mean.")
    elif "draws" in study.mean.model_fields_set and not any(how.donors for how in interventions):
        notes.warn("`mean.draws` is not used: the study has no `resample`.")
    holds_out = study.held_out or any(entry.discover and entry.held_out for entry in study.circuits)
    if study.split != Split() and not (holds_out or any(circuit.avoids for circuit in given)):
        notes.warn("`split` is not used in a run: nothing is held out. Set `held_out: true`.")


def _check_analyses_have_circuits(study: Study) -> None:
    if (asked := study.analyses + study.tests + ["attention"] * study.attention) and not study.circuits:
        raise InputError(f"`{asked[0]}` tests circuits, and the study has no `circuits`. List some.")


def plan_discovery(request: Request, entry: CircuitEntry, for_evaluation: bool = False) -> Plan:
    """Discovery alone, on the study's model and task. `for_evaluation` leaves examples to hold out."""
    study, notes = request.study, Notes(keep_going=False)
    read, models = read_tasks(request, study.task), plan_models(request)
    tasks = plan_tasks(read, models)
    if len(tasks) * len(models) > 1:
        raise InputError("one file holds one graph, and this study is a grid. Name one model and one task.")
    if len(entry.picks) > 1:
        raise InputError(f"this finds one circuit. Give one of {', '.join(SIZES)}, with one value.")
    if study.held_out and entry.n_examples and not study.split.column:
        raise InputError(
            "with `held_out: true`, the study decides which rows are for discovery. Use `split.n_examples`."
        )
    [task], [model] = tasks, models
    drawn = isinstance(task.prompts, str)
    study_splits = (for_evaluation and entry.held_out) or study.held_out or bool(study.split.column)
    count = entry.n_examples or (None if study_splits else study.n_examples)
    usual = count or task.spared_for_discovery(model, entry.method.n_examples, study.seed)
    n_drawn = count or study.split.n_examples or max(DEFAULT_EXAMPLES, usual)
    encoder = task.encoder(model, n_drawn, study.seed, notes.warn)
    rows, n_rows = split.RowChooser(study, encoder, drawn, notes.warn), len(encoder.table.rows)
    if study_splits or entry.n_examples:
        found_on = rows.to_find_on(count, usual)
    elif drawn or not entry.held_out:
        found_on = rows.to_find_on(count or n_rows, usual)
    else:  # some of a file's rows are left to score the circuit on
        found_on = rows.to_find_on(count if count and count < n_rows else None, most=n_rows)
    if for_evaluation:
        entry = entry.model_copy(update={"n_examples": len(found_on)})
    discovery = plan_entry(request, entry, model, task, encoder, found_on, notes.warn)
    discovery = with_other_circuit(discovery, [], [], request, notes.warn)
    for warning in encoder.warnings():
        notes.warn(warning)
    return Plan(request, "discover", models, [discovery], notes.warnings)


def _first_rows(draft: _Draft, wanted: int | None, available: int, source: str) -> range:
    if wanted and wanted > available:
        draft.notes.warn(f"{source}: `n_examples` is {wanted}, and there are {available} rows: all are used.")
    return range(min(wanted or available, available))


def _add_settings(draft: _Draft, model: Model, task: Task, given: Sequence[Given]) -> dict[str, Setting]:
    """Returns the setting that each given circuit is scored on, by its name."""
    request, study, drawn = draft.request, draft.request.study, isinstance(task.prompts, str)
    entries = [entry for entry in study.circuits if entry.discover]
    spared = cache(lambda usual: task.spared_for_discovery(model, usual, study.seed))
    # What each asks for, and what it takes if it does not ask.
    sizes = [(entry.n_examples, entry.n_examples or spared(entry.method.n_examples)) for entry in entries]
    if study.held_out and not entries:
        sizes = [(None, spared(Method.n_examples))]
    avoided, others = {circuit.avoids for circuit in given}, {entry.other_circuit for entry in entries}
    wanted = study.n_examples or (DEFAULT_EXAMPLES if drawn else None)
    starts = [graph.found_on for name, graph in request.graphs.items() if name in others]
    seen = request.seen.union(*avoided, *starts)
    extra = max((size or study.split.n_examples or usual for size, usual in sizes), default=0)
    encoder = task.encoder(model, (wanted or 0) + max(extra, len(seen)), study.seed, draft.notes.warn)
    rows, settings = (
        split.RowChooser(study, encoder, drawn, draft.notes.warn),
        dict[tuple[int, ...], Setting](),
    )

    def setting(numbers: Sequence[int]) -> Setting:
        if (key := tuple(numbers)) not in settings:
            settings[key] = make_setting(request, model, task, encoder, numbers, draft.notes.warn)
        return settings[key]

    first_rows = _first_rows(draft, wanted, len(encoder.table.rows), encoder.table.source)
    usual = rows.avoiding(first_rows, request.seen, wanted)
    if study.held_out:
        usual = rows.held_out(max((rows.to_find_on(*size) for size in sizes), key=len), wanted, seen)
    draft.settings.append(setting(usual))
    for entry, size in zip(entries, sizes, strict=False):
        found_on = rows.to_find_on(*size) if entry.held_out or entry.n_examples else first_rows
        discovery = plan_entry(request, entry, model, task, encoder, found_on, draft.notes.warn)
        discovery = with_other_circuit(discovery, draft.discoveries, given, request, draft.notes.warn)
        held_out = entry.held_out and not study.held_out
        scored = rows.held_out(found_on, wanted, discovery.seen | request.seen) if held_out else usual
        draft.discoveries.append(replace(discovery, scored_on=setting(scored)))
    avoiding = cache(lambda marks: setting(rows.avoiding(usual, marks, wanted)))
    of_given = {}
    for circuit in given:
        with draft.notes.attempt(circuit.name, setting(usual)), at(circuit.origin):
            of_given[circuit.name] = avoiding(circuit.avoids)
    for warning in encoder.warnings():
        draft.notes.warn(warning)
    return of_given


def _add_circuits(draft: _Draft, given: list[Given], settings: list[dict[str, Setting]]) -> None:
    study = draft.request.study
    for discovery in draft.discoveries[: len(draft.discoveries) // len(draft.settings)]:
        if not (discovery.entry.marks_circuit or study.curves):
            raise InputError(
                f"`discover: {discovery.entry.discover}` needs a size: `edges`, `nodes` or `target`."
            )
        if not (discovery.entry.absolute or discovery.entry.marks_circuit):
            raise InputError("`absolute` is for selecting from scores. Give a size, or remove it.")
        if study.curves and discovery.entry.method.schedule:
            draft.notes.warn(
                f"`{discovery.entry.discover}` scores only the edges that it tries, so its curves are over "
                "shares of those. Do not compare its areas with another method's."
            )
        for name in discovery.names:
            draft.claim(name, f"`discover: {discovery.entry.discover}`")
    for circuit in given:
        with draft.notes.attempt(circuit.name):
            draft.claim(circuit.name, circuit.origin)
            for by_name in (by_name for by_name in settings if circuit.name in by_name):
                _add_candidate(draft, circuit, by_name[circuit.name])


def _add_edits(draft: _Draft) -> None:
    """They are only checked here: an edit of a discovered circuit cannot be made yet."""
    study = draft.request.study
    for entry in (entry for entry in study.circuits if entry.base):
        with draft.notes.attempt(entry.edit_name):
            if entry.base not in draft.origins:
                raise InputError(
                    f"`base: {entry.base}` is no circuit of the study. "
                    f"{choices(entry.base or '', draft.origins)}"
                )
            for model in draft.models:
                with at(f"the edit `{entry.edit_name}` on {model.label}"):
                    for name in (*entry.remove, *entry.add):
                        if not any(map(is_unit, (alone := Graph.listing([name])).nodes or ())):
                            alone.fit(model.card.shape, model.card.d_model)
            draft.claim(entry.edit_name, f"an edit of `{entry.base}`")
    if not draft.notes.keep_going:
        with_edits(study, draft.notes, draft.candidates)


def _add_candidate(draft: _Draft, circuit: Given, setting: Setting) -> None:
    with draft.notes.attempt(circuit.name, setting), at(f"{circuit.origin} on {setting.model.label}"):
        graph = setting.model.fitted(circuit.graph, draft.notes.warn)
        candidate = fit(setting, circuit.name, graph, draft.request.study.curves)
        marks = circuit.graph.found_on
        if marks:
            candidate = replace(
                candidate, found=f"found on {len(marks)} pairs, {scored_where(setting, marks)}"
            )
        draft.candidates.append(candidate)
