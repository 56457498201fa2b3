"""From a request to a plan. All bad input is refused here, before any heavy work."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import median

from circuitkit.circuits.circuit import ONLY_CHANGED
from circuitkit.errors import InputError
from circuitkit.interventions import FOR_DIRECTIONS, is_splice
from circuitkit.interventions.steering import steering_name
from circuitkit.study.circuits import GivenCircuit, given_graphs
from circuitkit.study.expectations import check_expectations
from circuitkit.study.maps import check_maps
from circuitkit.study.models import Model, plan_models
from circuitkit.study.notes import Notes
from circuitkit.study.plan import Plan, Related
from circuitkit.study.planning.circuits import add_circuits, add_edits
from circuitkit.study.planning.draft import Draft
from circuitkit.study.planning.rows import add_settings
from circuitkit.study.planning.unused import check_analyses_have_circuits, warn_of_unused_keys
from circuitkit.study.related import plan_related
from circuitkit.study.request import Request
from circuitkit.study.schema import USUAL_CONTROLS, Controls, Study
from circuitkit.study.tasks import Task, plan_tasks, read_tasks, related_tasks


def make_plan(request: Request, keep_going: bool = False) -> Plan:
    study, notes = request.study, Notes(keep_going)
    check_analyses_have_circuits(study)
    read, models = read_tasks(request, study.task), plan_models(request)
    tasks = plan_tasks(read, models)
    other_tasks = {task: related_tasks(request, task, models) for task in tasks}
    given = list(given_graphs(request, notes))
    request = _with_defaults_for_graphs(_with_defaults_for_directions(request, given), given)
    warn_of_unused_keys(request.study, given, notes)
    for task, user in product(tasks, [*["`curves`"] * study.curves, *["the audit"] * bool(study.tests)]):
        task.require_pairs(user)
    if study.screen:
        _check_screening(request.study, tasks)
    if request.together:
        request = replace(request, seen=request.seen.union(*(circuit.avoids for circuit in given)))

    draft = Draft(request, notes, models)
    settings = [add_settings(draft, model, task, given) for model in models for task in tasks]
    related = _plan_other_tasks(draft, given, other_tasks)
    for setting in draft.settings:
        check_maps(study, setting, notes.warn)
    add_circuits(draft, given, settings)
    add_edits(draft)
    return _finished(draft, related)


def _check_screening(study: Study, tasks: Sequence[Task]) -> None:
    if all(map(is_splice, study.interventions)):
        raise InputError("`screen` goes by the F of a circuit that is kept. Add patching or an ablation.")
    for task in tasks:
        task.require_pairs("`screen`")
        if task.metric.decoding:
            raise InputError(f"{task.label} generates texts, which cannot be screened. Remove `screen`.")


def _with_defaults_for_directions(request: Request, given: Sequence[GivenCircuit]) -> Request:
    """A direction can be changed, but not kept. One that is discovered is set beside random ones."""
    study = request.study
    found = [entry.method.finds_direction for entry in study.circuits if entry.discover]
    are_directions = [*found, *(circuit.graph.directions is not None for circuit in given)]
    if any(found) and "controls" not in study.model_fields_set:
        study = study.model_copy(update={"controls": Controls(random=USUAL_CONTROLS)})
    if any(are_directions) and all(are_directions):
        names = [name for name in study.interventions if is_splice(name) or request.asks_for(name)]
        study = study.model_copy(update={"interventions": names or list(FOR_DIRECTIONS)})
        request = request if names else replace(request, chosen=FOR_DIRECTIONS)
    if any(found) and (kept := [name for name in study.interventions if not is_splice(name)]):
        raise InputError(ONLY_CHANGED.format(kept[0]))
    return replace(request, study=study)


def _with_defaults_for_graphs(request: Request, given: Sequence[GivenCircuit]) -> Request:
    """An attribution graph is set beside random features, and its supernodes are steered both ways."""
    study, traced = request.study, [circuit.graph.traced for circuit in given if circuit.graph.traced]
    if traced and "controls" not in study.model_fields_set:
        study = study.model_copy(update={"controls": Controls(random=USUAL_CONTROLS)})
    activations = [abs(one.activation or 1) for one in traced if one.supernodes]
    if activations and "interventions" not in study.model_fields_set:
        strength = float(f"{median(activations):.1g}")
        names = [*study.interventions, steering_name(-strength), steering_name(strength)]
        study, request = study.model_copy(update={"interventions": names}), replace(request, chosen=names)
    return replace(request, study=study)


def _plan_other_tasks(
    draft: Draft, given: Sequence[GivenCircuit], other_tasks: Mapping[Task, Mapping[str, Sequence[Task]]]
) -> dict[tuple[Model, Task], Related]:
    """Plan the tasks on which the audit scores the circuits too, on rows that none was found on."""
    seen = draft.request.seen.union(
        *(circuit.avoids for circuit in given),
        *(discovery.seen for discovery in draft.discoveries if discovery.entry.held_out),
    )
    return {
        (model, task): {
            test: [plan_related(draft.request, draft.notes, model, other, test, seen) for other in others]
            for test, others in by_test.items()
        }
        for model in draft.models
        for task, by_test in other_tasks.items()
    }


def _finished(draft: Draft, related: Mapping[tuple[Model, Task], Related]) -> Plan:
    study, notes = draft.request.study, draft.notes
    plan = Plan(
        draft.request,
        "run",
        draft.models,
        draft.discoveries,
        notes.warnings,
        settings=draft.settings,
        related=related,
        candidates=draft.candidates,
        names=list(draft.origins),
        keep_going=notes.keep_going,
        failures=notes.failures,
    )
    if study.curves and not plan.has_scored_graphs:
        notes.warn("`curves` is not used: no circuit of the study is a scored graph.")
    if study.expect:
        check_expectations(study, plan.score_names, plan.has_scored_graphs)
    return replace(plan, warnings=list(notes.warnings))
