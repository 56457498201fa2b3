"""The flow of a study. For each model: discovery, baselines and means, then circuits; at last the report."""

from functools import partial
from typing import Any

from prefect import flow
from prefect.futures import as_completed
from prefect.states import Failed

from circuitkit.orchestration.cluster import Workers
from circuitkit.stages.jobs import Wave
from circuitkit.stages.progress import Advance
from circuitkit.stages.run import Run
from circuitkit.tasks.compute import mark_cached, task_for
from circuitkit.tasks.held import Held
from circuitkit.tasks.report import publish_report


@flow(name="evaluate-study", flow_run_name="{study}", validate_parameters=False, persist_result=False)
def evaluate_study(study: str, prepared: Any) -> Any:
    """`prepared` holds the Run, its Workers (None for this process), and the Report to publish."""
    run, workers, report = prepared.value
    with run.recorded():
        for wave in run.waves(workers.count if workers else 1):
            for stage, name in wave.cached:
                mark_cached(stage, name)
            with run.watching(wave) as advance:
                if workers:
                    _on_workers(run, wave, workers, advance)
                else:
                    for job in wave.jobs:
                        run.collect(job, partial(task_for(job), Held(job), advance))
    publish_report(study, Held(report))
    if failures := run.plan.failures:
        return Failed(
            message=f"{len(failures)} failed; see the `failures` view. First: {failures[0]['cause']}"
        )
    return None


def _on_workers(run: Run, wave: Wave, workers: Workers, advance: Advance) -> None:
    with workers.placement():
        submitted = {task_for(job).submit(Held(job)): job for job in wave.jobs}
    for future in as_completed(list(submitted)):
        run.collect(submitted[future], future.result)
        advance(submitted[future].size)
