"""A Prefect task for each stage that needs the model. The store is their cache, so Prefect's is off."""

from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed

from circuitkit.stages.jobs import STAGES, Job, step_name
from circuitkit.stages.progress import Advance, no_progress
from circuitkit.tasks.held import Held


@task(cache_policy=NO_CACHE, persist_result=False)
def _compute(job: Held[Job] | None, advance: Advance = no_progress) -> Any:
    if job is None:
        return Completed(name="Cached", message="The store has this already.")
    from circuitkit.stages.compute import compute

    return compute(job.value, advance)


_TASKS = {stage: _compute.with_options(name=stage) for stage in STAGES}


def task_for(job: Job) -> Task[..., Any]:
    return _named(job.stage, step_name(job.name, job.context.model, job.context.task))


def mark_cached(stage: str, name: str) -> None:
    _named(stage, name)(None)


def _named(stage: str, name: str) -> Task[..., Any]:
    # Prefect formats the name, and a user's braces must stay text.
    return _TASKS[stage].with_options(task_run_name=name.replace("{", "{{").replace("}", "}}"))
