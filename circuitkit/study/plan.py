"""Reading and checking everything that a study names, before any heavy work."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from circuitkit.circuits.formats import read_graph
from circuitkit.circuits.graph import Graph
from circuitkit.data.tasks import DEFAULT_EXAMPLES
from circuitkit.discovery.options import SIZES, pick_name
from circuitkit.errors import InputError, at, shown
from circuitkit.interventions import INTERVENTIONS
from circuitkit.study import finding
from circuitkit.study.circuits import find_files
from circuitkit.study.finding import Finding
from circuitkit.study.models import Model, plan_models
from circuitkit.study.request import Request
from circuitkit.study.schema import CircuitEntry, MeanSet
from circuitkit.study.setting import Setting, make_setting
from circuitkit.study.tasks import Task, plan_tasks
from circuitkit.study.wanted import Candidate, fit

log = logging.getLogger(__name__)


@dataclass
class Plan:
    request: Request
    keep_going: bool = False
    command: str = "run"
    models: list[Model] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)  # one for each model and task
    candidates: list[Candidate] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    failures: list[dict[str, str | None]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            log.warning("%s", message)

    def fail(self, cause: object, **place: str | None) -> None:
        """`place` has any of model, task, circuit and intervention."""
        self.failures.append({**place, "cause": str(cause)})

    @contextmanager
    def attempt(self, circuit: str, setting: Setting | None = None) -> Iterator[None]:
        """With `keep_going`, a bad circuit becomes a recorded failure."""
        try:
            yield
        except InputError as error:
            if not self.keep_going:
                raise
            place = {"model": setting.model.label, "task": setting.task.label} if setting else {}
            self.fail(error, circuit=circuit, **place)


def make_plan(request: Request, keep_going: bool = False) -> Plan:
    study, plan = request.study, Plan(request, keep_going)
    if not study.circuits:
        raise InputError(
            f"the study `{request.name}` has no `circuits`. List files, folders or built-in names."
        )
    if study.mean != MeanSet() and not any(INTERVENTIONS[name].means for name in study.interventions):
        plan.warn("`mean` is not used: the study has no mean intervention.")
    tasks, names = plan_tasks(request), _Names()
    plan.models = plan_models(request)
    for model in plan.models:
        for task in tasks:
            _add_settings(plan, model, task)
    for found in plan.findings[: len(plan.findings) // len(plan.settings)]:
        if not (found.entry.picks or study.curves):
            raise InputError(
                f"`discover: {found.entry.discover}` needs a size: `edges`, `nodes` or `target`."
            )
        for name in found.names:
            names.claim(name, f"`discover: {found.entry.discover}`")
    scored = bool(plan.findings)
    for name, origin, graph in _graphs(plan, names):
        scored = scored or bool(graph.scores)
        for setting in plan.settings:
            with plan.attempt(name, setting), at(f"{origin} on {setting.model.label}"):
                plan.candidates.append(fit(setting, name, graph, study.curves))
    if study.curves and not scored:
        plan.warn("`curves` is not used: no circuit of the study is a scored graph.")
    return plan


def plan_discovery(request: Request, entry: CircuitEntry, for_evaluation: bool = False) -> Plan:
    """Discovery alone, on the study's model and task. `for_evaluation` leaves examples to hold out."""
    tasks, plan = plan_tasks(request), Plan(request, command="discover", models=plan_models(request))
    if len(tasks) * len(plan.models) > 1:
        raise InputError("one file holds one graph, and this study is a grid. Name one model and one task.")
    if len(entry.picks) > 1:
        raise InputError(f"this finds one circuit. Give one of {', '.join(SIZES)}, with one value.")
    wanted = entry.n_examples or request.study.n_examples
    encoder = tasks[0].encoder(plan.models[0], wanted or DEFAULT_EXAMPLES, request.study.seed, plan.warn)
    n = _how_many(plan, wanted, len(encoder.table.rows), encoder.table.source)
    if for_evaluation:
        n = n if wanted else finding.rows_to_find_on(entry, n, n, plan.warn)
        spare = isinstance(tasks[0].prompts, str) or finding.unseen_rows(encoder, n)
        if entry.held_out and not spare:
            plan.warn("Discovery uses every example, so the circuit is evaluated on those it was found on.")
        entry = entry.model_copy(update={"n_examples": n, "held_out": entry.held_out and bool(spare)})
    plan.findings.append(finding.plan_finding(entry, plan.models[0], tasks[0], encoder, n, plan.warn))
    return plan


def _how_many(plan: Plan, wanted: int | None, available: int, source: str) -> int:
    if wanted and wanted > available:
        plan.warn(f"{source}: `n_examples` is {wanted}, and there are {available} rows: all are used.")
    return min(wanted or available, available)


def _add_settings(plan: Plan, model: Model, task: Task) -> None:
    request, study = plan.request, plan.request.study
    entries = [entry for entry in study.circuits if entry.discover]
    drawn = isinstance(task.prompts, str)
    wanted = study.n_examples or (DEFAULT_EXAMPLES if drawn else None)
    extra = max((entry.n_examples or finding.DEFAULT_EXAMPLES for entry in entries), default=0)
    encoder = task.encoder(model, (wanted or 0) + extra, study.seed, plan.warn)
    available = len(encoder.table.rows)
    evaluated = _how_many(plan, wanted, available, encoder.table.source)
    settings = {0: make_setting(request, model, task, encoder, range(evaluated), plan.warn)}
    plan.settings.append(settings[0])
    for entry in entries:
        n = finding.rows_to_find_on(entry, max(available, 2 * extra * drawn), evaluated, plan.warn)
        found = finding.plan_finding(entry, model, task, encoder, n, plan.warn)
        if (skip := n * entry.held_out) not in settings:
            rows = finding.held_out_rows(encoder, n, wanted)
            settings[skip] = make_setting(request, model, task, encoder, rows, plan.warn)
        plan.findings.append(replace(found, scored_on=settings[skip]))


class _Names(dict[str, str]):
    def claim(self, name: str, origin: str) -> None:
        if name in self:
            raise InputError(
                f"two circuits are named {shown(name)}: {self[name]} and {origin}. Rename one, or give its "
                "entry a `name`."
            )
        self[name] = origin


def _graphs(plan: Plan, names: _Names) -> Iterator[tuple[str, str, Graph]]:
    """The name, origin and graph of each circuit that comes from a file, or from Python."""
    request, seen = plan.request, set()
    for entry in request.study.circuits:
        if entry.path is None:
            continue
        paths = [Path(entry.path)]
        if entry.path not in request.graphs:
            paths = []
            with plan.attempt(entry.path):
                paths = find_files(request, entry.path, plan.warn)
        if entry.name and len(paths) > 1:
            raise InputError(
                f"`name: {entry.name}` is for one file, and {entry.path} has {len(paths)}. Remove it."
            )
        options = entry.model_dump_json(exclude={"path"})
        for path in paths:
            if (path, options) in seen:  # two globs may overlap
                continue
            seen.add((path, options))
            base = entry.name or path.stem + "-greedy" * entry.greedy
            with plan.attempt(base):
                graph = request.graphs.get(entry.path) or read_graph(path)
                if not (entry.picks or graph.marks_circuit) and request.study.curves:
                    plan.warn(f"{path} marks no circuit, so all that it scores is kept.")
                    graph = graph.top_n(len(graph.scores))
                with at(path):
                    picked = {pick_name(base, *pick): entry.select(graph, *pick) for pick in entry.picks}
                for name, circuit in (picked or {base: graph}).items():
                    names.claim(name, str(path))
                    yield name, str(path), circuit
