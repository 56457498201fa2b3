"""Naming a study's circuits, and fitting each to the settings that it is scored on."""

from dataclasses import replace

from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import is_unit
from circuitkit.errors import InputError, at, choices
from circuitkit.study.circuits import GivenCircuit, with_edits
from circuitkit.study.discovery import scored_where
from circuitkit.study.planning.draft import Draft
from circuitkit.study.setting import Setting
from circuitkit.study.wanted import fit


def add_circuits(draft: Draft, given: list[GivenCircuit], settings: list[dict[str, Setting]]) -> None:
    study = draft.request.study
    for discovery in draft.discoveries[: len(draft.discoveries) // len(draft.settings)]:
        if not (discovery.entry.marks_circuit or study.curves):
            raise InputError(
                f"`discover: {discovery.entry.discover}` needs a size: `edges`, `nodes` or `target`."
            )
        if not (discovery.entry.absolute or discovery.entry.marks_circuit):
            raise InputError("`absolute` is for selecting from scores. Give a size, or remove it.")
        if discovery.direction and discovery.scored_on and discovery.direction.is_placed:
            discovery.scored_on.positions.check({discovery.direction.position})
        if study.curves and discovery.entry.method.schedule:
            draft.notes.warn(
                f"`{discovery.entry.discover}` scores only the edges that it tries, so its curves are over "
                "shares of those. Do not compare its areas with another method's."
            )
        for name in discovery.names:
            draft.take_name(name, f"`discover: {discovery.entry.discover}`")
    for circuit in given:
        with draft.notes.attempt(circuit.name):
            draft.take_name(circuit.name, circuit.origin)
            for by_name in (by_name for by_name in settings if circuit.name in by_name):
                _add_candidate(draft, circuit, by_name[circuit.name])


def add_edits(draft: Draft) -> None:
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
            draft.take_name(entry.edit_name, f"an edit of `{entry.base}`")
    if not draft.notes.keep_going:
        with_edits(study, draft.notes, draft.candidates)


def _add_candidate(draft: Draft, circuit: GivenCircuit, setting: Setting) -> None:
    with draft.notes.attempt(circuit.name, setting), at(f"{circuit.origin} on {setting.model.label}"):
        graph = setting.model.fitted(circuit.graph, draft.notes.warn)
        candidate = fit(setting, circuit.name, graph, draft.request.study.curves)
        marks = circuit.graph.found_on
        if marks:
            candidate = replace(
                candidate, found=f"found on {len(marks)} pairs, {scored_where(setting, marks)}"
            )
        draft.candidates.append(candidate)
