"""One run of a study: its plan, its store as it found it, and its log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from circuitkit.devices import check_device
from circuitkit.files import MB
from circuitkit.steps.job import Context
from circuitkit.steps.log import Log
from circuitkit.store import results
from circuitkit.store.folder import Folder
from circuitkit.store.records import Fields, new_run_id, read_records, scored_runs
from circuitkit.study.models import Model
from circuitkit.study.plan import Plan
from circuitkit.study.request import check_name_is_free
from circuitkit.study.schema import Study
from circuitkit.study.tasks import Task


class CallerMemory(NamedTuple):
    """What a caller that runs again and again remembers, to spare each run from reading it."""

    last_record: Fields | None = None  # it stands in for the study's history, which takes ever longer to read
    warnings: Sequence[str] | None = None  # of a review of the same baselines


@dataclass(frozen=True, eq=False)
class Run:
    plan: Plan
    run_id: str
    device: str | None
    folder: Folder
    log: Log
    recalled: CallerMemory
    earlier: Sequence[Fields]  # the study's finished runs, the oldest first
    stored: results.Stored  # before it wrote anything
    n_workers: int = 1
    worker_memory: int | None = None  # bytes for each, if they have a limit

    @property
    def study(self) -> Study:
        return self.plan.request.study

    @property
    def fresh(self) -> bool:
        return self.plan.request.renewal is not None

    def has(self, kind: str, key: str) -> bool:
        """Say whether this file is there to be used. A fresh run uses only its own."""
        return key in self.log.written or (not self.fresh and self.folder.has(kind, key))

    def generation(self, key: str) -> str:
        """Return a result's generation: the newest that is stored, or the next if that one is not to be
        used.
        """
        if not key:
            return key
        newest = self.stored.newest(key)
        if self.fresh or self.stored.is_broken(newest):
            return self.stored.next_generation(key, self.run_id)
        return newest

    def context(self, model: Model, task: Task) -> Context:
        return Context(
            store=self.folder.location,
            run_id=self.run_id,
            model=model.label,
            task=task.label,
            loading=model.loading,
            process_weights=model.entry.process_weights,
            metric=task.metric,
            device=self.device,
            budget=self.study.memory_mb * MB if self.study.memory_mb else None,
            fresh=self.fresh,
            main_memory=self.worker_memory,
        )


def new_run(
    plan: Plan,
    device: str | None = None,
    run_id: str | None = None,
    repair: bool = True,
    recalled: CallerMemory | None = None,
) -> Run:
    check_device(device)
    folder = Folder(plan.request.store, repair)
    folder.check_writable()
    run = Run(
        plan,
        run_id or new_run_id(),
        device,
        folder,
        Log(plan),
        recalled or CallerMemory(),
        [],
        results.Stored([]),
    )
    run = as_store_is_now(run)
    if run.earlier and plan.command == "run":
        check_name_is_free(plan.request, run.earlier[-1].get("source"))
    return run


def as_store_is_now(run: Run) -> Run:
    """Read the store once to plan, and again under the run's lease: until then, a removal may take what it
    has seen.
    """
    last, stored = run.recalled.last_record, results.stored_results(run.folder)
    if last and run.folder.has("runs", last["run_id"]):
        return replace(run, earlier=[last], stored=stored)
    earlier = scored_runs(read_records(run.folder), run.plan.request.name)
    return replace(run, earlier=earlier, stored=stored, recalled=run.recalled._replace(last_record=None))
