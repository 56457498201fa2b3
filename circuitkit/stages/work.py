"""What a plan still needs from one model, as waves of jobs. Nothing here writes or imports torch."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from circuitkit.circuits.formats import read_graph
from circuitkit.circuits.graph import Graph
from circuitkit.files import MB
from circuitkit.planning.circuits import pick_name, select
from circuitkit.planning.discovery import Discovery
from circuitkit.planning.models import Model
from circuitkit.planning.plan import Plan
from circuitkit.planning.results import Candidate, Wanted, fit, wanted_results
from circuitkit.planning.setting import Setting
from circuitkit.planning.tasks import Task
from circuitkit.stages import missing
from circuitkit.stages.jobs import Context, Job, Wave, step_name
from circuitkit.store.folder import Folder
from circuitkit.store.results import Blocks
from circuitkit.study.schema import Study

# Stage -> the kind of file that its jobs write.
_KINDS = {"discovery": "graphs", "target": "graphs", "baselines": "baselines", "means": "cache/means"}


def make_context(folder: Folder, study: Study, model: Model, task: Task, device: str | None) -> Context:
    options = (model.entry.dtype, model.entry.process_weights)
    budget = study.memory_mb and study.memory_mb * MB
    return Context(folder, model.label, task.label, model.located, *options, task.metric, device, budget)


def is_stored(job: Job) -> bool:
    return job.context.folder.has(_KINDS[job.stage], job.key)


def found_circuits(folder: Folder, found: Discovery) -> dict[str, Graph]:
    """By name, the circuits that an entry selects from its stored scores."""
    graph, entry = read_graph(folder.path("graphs", found.key)), found.entry
    circuits = {}
    for kind, amount in entry.picks:
        name = pick_name(found.name, kind, amount)
        if kind == "target":
            size = json.loads(folder.path("graphs", found.target_key(amount)).read_bytes())["size"]
            kind, amount = "edges" if graph.scores_edges else "nodes", size
        circuits[name] = select(graph, kind, amount, entry.greedy and kind == "edges")
    return circuits or {found.name: graph}


class ModelWork:
    def __init__(self, plan: Plan, model: Model, folder: Folder, stored: Blocks, device: str | None) -> None:
        self.plan, self.model, self.folder, self.stored, self.device = plan, model, folder, stored, device
        self._discoveries = [(found, setting) for found, setting in plan.discoveries if found.model is model]

    def _context(self, task: Task) -> Context:
        return make_context(self.folder, self.plan.request.study, self.model, task, self.device)

    def _finding(self, found: Discovery) -> list[Job]:
        return missing.finding_jobs(self._context(found.task), found)

    @cached_property
    def must_discover(self) -> bool:
        return not all(is_stored(job) for found, _ in self._discoveries for job in self._finding(found))

    @property
    def has_work(self) -> bool:
        return self.must_discover or bool(self.lacking)

    def candidates(self) -> Iterator[Candidate]:
        """The circuits from files, and those that discovery has found so far."""
        yield from (candidate for candidate in self.plan.candidates if candidate.setting.model is self.model)
        for found, setting in self._discoveries:
            if all(map(is_stored, self._finding(found))):
                for name, graph in found_circuits(self.folder, found).items():
                    kept = graph if graph.marks_circuit else graph.top_n(len(graph.scores))
                    yield fit(setting, name, kept, self.plan.request.study.curves, found.description)

    @cached_property
    def wanted(self) -> list[Wanted]:
        """To be read after discovery."""
        return wanted_results(self.plan.request.study, list(self.candidates()))

    @cached_property
    def lacking(self) -> list[Wanted]:
        return [result for result in self.wanted if missing.lacking(result, self.stored)]

    def waves(self, n_workers: int) -> Iterator[Wave]:
        """Each is to be run before the next is asked for. Jobs whose inputs failed are left out."""
        finding = [self._finding(found) for found, _ in self._discoveries]
        yield self._wave("discovery", [search for search, *_ in finding])
        yield self._wave(
            "target size", [job for search, *jobs in finding if is_stored(search) for job in jobs]
        )

        steps: dict[tuple[Setting, str], list[Wanted]] = {
            (r.candidate.setting, r.intervention): [] for r in self.wanted
        }
        owners: dict[str, Setting] = {}  # two tasks with the same content need a result once
        for result in self.lacking:
            if owners.setdefault(result.key, result.candidate.setting) is result.candidate.setting:
                steps[result.candidate.setting, result.intervention].append(result)
        inputs = {step: self._inputs(*step) for step in steps}
        needed = {job.key for step, results in steps.items() if results for job in inputs[step]}
        yield self._wave("baselines and means", [job for jobs in inputs.values() for job in jobs], needed)

        jobs: list[Job] = []
        cached = []
        for (setting, intervention), results in steps.items():
            if not results:
                cached.append(("scores", step_name(intervention, self.model.label, setting.task.label)))
            elif all(map(is_stored, inputs[setting, intervention])):
                jobs += missing.scoring_jobs(self._context(setting.task), results, self.stored, n_workers)
        yield Wave(f"{self.model.label}: circuits", jobs, cached)

    def _inputs(self, setting: Setting, intervention: str) -> list[Job]:
        context = self._context(setting.task)
        means = [missing.means_job(context, setting)] if intervention.startswith("mean") else []
        return [*missing.baseline_jobs(context, setting), *means]

    def _wave(self, title: str, jobs: list[Job], needed: set[str] | None = None) -> Wave:
        by_need = defaultdict(list)
        for job in {job.key: job for job in jobs}.values():
            by_need[(needed is None or job.key in needed) and not is_stored(job)].append(job)
        cached = {(j.stage, step_name(j.name, j.context.model, j.context.task)): None for j in by_need[False]}
        return Wave(f"{self.model.label}: {title}", by_need[True], list(cached))
