"""The executor: it submits a step's jobs, shows their progress, and notes how each ended."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from circuitkit.engine.warm import BatchCache
from circuitkit.errors import cause_of
from circuitkit.files import MB
from circuitkit.interrupts import interruptible
from circuitkit.models.memory import check_fits
from circuitkit.progress import progress_bar, stderr
from circuitkit.steps.ablate import Ablate
from circuitkit.steps.job import Done, Job
from circuitkit.steps.log import Log
from circuitkit.steps.missing import memory_needed, models_to_load
from circuitkit.steps.run import Run
from circuitkit.store.records import Fields
from circuitkit.study.models import Model

Outcome = Callable[[], Done]  # or it raises what stopped the job


class Submit:
    """A way to submit jobs. This one calls them here, and imports no Prefect."""

    def jobs(self, jobs: list[Job]) -> Iterator[tuple[Job, Outcome]]:
        return ((job, job.perform) for job in jobs)

    def report(self, record: Fields) -> None:
        """The caller reads the report from the store."""


class KeepingWarm(Submit):
    """Calls them here, and keeps the batches that circuits are scored on for the caller's next run."""

    def __init__(self) -> None:
        self._warm = BatchCache()

    def jobs(self, jobs: list[Job]) -> Iterator[tuple[Job, Outcome]]:
        for job in jobs:
            yield job, partial(job.perform_warm, self._warm) if isinstance(job, Ablate) else job.perform


@dataclass(frozen=True)
class Executor:
    log: Log
    submit: Submit
    quiet: bool

    def say(self, text: str) -> None:
        if text and not self.quiet:
            stderr.print(text, soft_wrap=True)

    def __call__(self, title: str, planned: Iterable[Job]) -> None:
        """With `keep_going`, only an OSError stops the run."""
        jobs = list(planned)
        if not jobs:
            return
        total = sum(job.size for job in jobs)
        with progress_bar(f"{jobs[0].context.model}: {title}", total, self.quiet or not total):
            for job, outcome in self.submit.jobs(jobs):
                self.log.n_submitted += 1
                try:
                    with interruptible():
                        done = outcome()
                    if job.size:
                        self.log.note_done(job, done)
                except Exception as error:
                    if not self.log.keep_going or isinstance(error, OSError):
                        raise
                    cause = f"{job.name} failed: {cause_of(error)}"
                    self.log.fail(cause, model=job.context.model, task=job.context.task)


def load_first_model(run: Run, quiet: bool = False) -> None:
    """Load it for work in this process, so that a model which is refused is refused before anything is
    written.
    """
    models = models_to_load(run)
    for model in models:
        if model.entry.name not in run.plan.request.models:  # one that the caller holds fits already
            _check_memory(run, model)
    others_go_on = run.plan.keep_going and len(run.plan.models) > 1  # its refusal is then a recorded failure
    if not models or others_go_on:
        return
    from circuitkit.models.resident import is_resident, resident

    first = models[0]
    if not is_resident(first.loading, run.device):
        with progress_bar(f"{first.label}: loading", None, quiet):
            resident(first.loading, run.device)


def _check_memory(run: Run, model: Model) -> None:
    need = memory_needed(run, model)
    check_fits(model.label, need, run.device)
    if run.study.memory_mb and need.one_prompt > need.budget:
        run.log.warn(
            f"{model.label}: one prompt's gradients or the means take {need.one_prompt // MB:,} MB, over "
            "`memory_mb`."
        )
