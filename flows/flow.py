"""The Prefect flow: the pipeline, with each job submitted as a task, here or on workers."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Completed, Failed
from prefect.utilities.annotations import quote

from circuitkit.flows.cluster import workers_for
from circuitkit.flows.executor import Outcome, Submit, load_first_model
from circuitkit.flows.order import Order, planned
from circuitkit.flows.study import evaluate
from circuitkit.flows.workers import Workers
from circuitkit.progress import advance
from circuitkit.steps.job import Job
from circuitkit.steps.missing import models_to_load
from circuitkit.store.records import Fields, new_run_id
from circuitkit.tasks import steps
from circuitkit.tasks.report import report


class AsTasks(Submit):
    """`quote` spares Prefect from walking a job's thousand circuits in search of futures."""

    def __init__(self, workers: Workers | None) -> None:
        self.workers = workers

    def jobs(self, jobs: list[Job]) -> Iterator[tuple[Job, Outcome]]:
        sent = [job for job in jobs if job.size and self.workers]
        for job in jobs:
            if not (job.size and self.workers):
                yield job, partial(getattr(steps, job.step), quote(job))
        if self.workers and sent:
            for number, outcome in self.workers.run([(getattr(steps, job.step), job) for job in sent]):
                yield sent[number], outcome
                advance(sent[number].size)

    def report(self, record: Fields) -> None:
        if "manifest" in record:
            report(record["study"], record["resolved"]["store"], record["run_id"], record["alerts"])


@flow(
    name="evaluate-study",
    flow_run_name=lambda: Path(flow_run.parameters["order"].study).stem,
    persist_result=False,
)
def evaluate_study(order: Order, run_id: str | None = None) -> Any:
    """A schedule gives no `run_id`, and so reads the study afresh each time."""
    run = planned(order, run_id or new_run_id())
    with ExitStack() as stack:
        workers = None
        if (order.workers or order.cluster) and models_to_load(run):
            workers = stack.enter_context(workers_for(run, order))
            workers.load(models_to_load(run)[0].loading, run.device)
            run = replace(run, n_workers=workers.count, worker_memory=workers.memory)
        else:
            load_first_model(run)
        evaluate(run, AsTasks(workers))
    counts = f"{run.log.record.get('computed', 0):,} computed, {run.log.record.get('cached', 0):,} cached"
    summary = f"Run {run.run_id}: {counts}."
    if breached := dict.fromkeys(alert["expectation"] for alert in run.log.record.get("alerts", ())):
        summary += f" Expectations not met: {'; '.join(breached)}."
    if failures := run.log.failures:
        summary += f" {len(failures)} failed; see the `failures` view."
        return Failed(message=f"{summary} First: {failures[0].cause}")
    return Completed(message=summary)
