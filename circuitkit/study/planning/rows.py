"""Which rows of a task each circuit is found on, and which it is scored on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from circuitkit.data.tasks import DEFAULT_EXAMPLES
from circuitkit.discovery.method import Method
from circuitkit.errors import at
from circuitkit.prompts.encode import Encoder
from circuitkit.study import split
from circuitkit.study.circuits import GivenCircuit
from circuitkit.study.discovery import plan_entry, with_other_circuit
from circuitkit.study.models import Model
from circuitkit.study.other_prompts import with_side_effects
from circuitkit.study.planning.draft import Draft
from circuitkit.study.preparing import make_setting
from circuitkit.study.request import Request
from circuitkit.study.schema import CircuitEntry, Study
from circuitkit.study.setting import Setting
from circuitkit.study.tasks import Task, Warn


class DiscoverySize(NamedTuple):
    asked: int | None  # the entry's `n_examples`
    usual: int  # what it takes if it does not ask


def add_settings(draft: Draft, model: Model, task: Task, given: Sequence[GivenCircuit]) -> dict[str, Setting]:
    """Add the study's own setting and its discoveries. Return each given circuit's setting, by its name."""
    request, study, warn = draft.request, draft.request.study, draft.notes.warn
    is_drawn = isinstance(task.prompts, str)
    n_wanted = study.n_examples or (DEFAULT_EXAMPLES if is_drawn else None)
    entries = [entry for entry in study.circuits if entry.discover]
    sizes, seen = _discovery_sizes(study, entries, model, task), _pairs_seen(request, entries, given)
    n_for_discovery = max((size.asked or study.split.n_examples or size.usual for size in sizes), default=0)
    encoder = task.encoder(model, (n_wanted or 0) + max(n_for_discovery, len(seen)), study.seed, warn)
    rows, first_rows = split.RowChooser(study, encoder, is_drawn, warn), _first_rows(encoder, n_wanted, warn)

    @cache
    def setting_on(numbers: tuple[int, ...]) -> Setting:
        return with_side_effects(request, make_setting(request, model, task, encoder, numbers, warn), warn)

    usual = rows.avoiding(first_rows, request.seen, n_wanted)
    if study.held_out:
        usual = rows.held_out(max((rows.to_find_on(*size) for size in sizes), key=len), n_wanted, seen)
    draft.settings.append(own := setting_on(tuple(usual)))

    for entry, size in zip(entries, sizes, strict=False):
        found_on = rows.to_find_on(*size) if entry.held_out or entry.n_examples else first_rows
        discovery = plan_entry(request, entry, model, task, encoder, found_on, warn)
        discovery = with_other_circuit(discovery, draft.discoveries, given, request, warn)
        holds_out = entry.held_out and not study.held_out
        scored = rows.held_out(found_on, n_wanted, discovery.seen | request.seen) if holds_out else usual
        draft.discoveries.append(replace(discovery, scored_on=setting_on(tuple(scored))))

    avoiding, of_given = cache(lambda marks: setting_on(tuple(rows.avoiding(usual, marks, n_wanted)))), {}
    for circuit in given:
        with draft.notes.attempt(circuit.name, own), at(circuit.origin):
            of_given[circuit.name] = avoiding(circuit.avoids)
    for warning in encoder.warnings():
        warn(warning)
    return of_given


def _discovery_sizes(
    study: Study, entries: Sequence[CircuitEntry], model: Model, task: Task
) -> list[DiscoverySize]:
    """Return a size for each entry. A study that holds out rows and has no entry gets one all the same."""
    spared = cache(lambda usual: task.spared_for_discovery(model, usual, study.seed))
    if study.held_out and not entries:
        return [DiscoverySize(None, spared(Method.n_examples))]
    return [DiscoverySize(x.n_examples, x.n_examples or spared(x.method.n_examples)) for x in entries]


def _pairs_seen(
    request: Request, entries: Sequence[CircuitEntry], given: Sequence[GivenCircuit]
) -> frozenset[str]:
    """Return the marks of the pairs on which some circuit was found before this run."""
    others = {entry.other_circuit for entry in entries}
    starts = [graph.found_on for name, graph in request.graphs.items() if name in others]
    return request.seen.union(*{circuit.avoids for circuit in given}, *starts)


def _first_rows(encoder: Encoder, n_wanted: int | None, warn: Warn) -> range:
    source, n_rows = encoder.table.source, len(encoder.table.rows)
    if n_wanted and n_wanted > n_rows:
        warn(f"{source}: `n_examples` is {n_wanted}, and there are {n_rows} rows: all are used.")
    return range(min(n_wanted or n_rows, n_rows))
