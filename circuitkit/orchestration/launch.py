"""From a study's name to a finished run, starting only what the work needs."""

import os
from contextlib import ExitStack

from circuitkit.devices import check_device
from circuitkit.interrupts import interruptible
from circuitkit.planning.plan import make_plan
from circuitkit.report.report import Report
from circuitkit.stages.run import Run
from circuitkit.study.request import open_study


@interruptible()
def launch(
    study: str,
    store: str | None = None,
    device: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    keep_going: bool = False,
) -> tuple[Run, Report]:
    check_device(device)
    run = Run(make_plan(open_study(study, store), keep_going), device)
    report = Report(run.folder.root, run_id=run.record.run_id)
    if run.has_work or os.environ.get("PREFECT_API_URL"):
        _run_flow(run, report, *((workers, cluster) if run.has_work else (None, None)))
    else:
        run.run_here()
    return run, report


def _run_flow(run: Run, report: Report, n_workers: int | None, cluster: str | None) -> None:
    from circuitkit.flows.study import evaluate_study
    from circuitkit.orchestration.cluster import existing_workers, local_workers
    from circuitkit.orchestration.server import prefect_server
    from circuitkit.tasks.held import HeldHere

    with ExitStack() as stack:
        server = stack.enter_context(prefect_server())  # it starts while the model loads
        flow, workers = evaluate_study, None
        if cluster:
            server.wait()
            workers = stack.enter_context(existing_workers(cluster, run.folder.root, server.url))
        elif n_workers:
            workers = stack.enter_context(local_workers(n_workers, run.device))
        else:
            run.load_first_model()
        if workers:
            flow = flow.with_options(task_runner=workers.task_runner())
        server.wait()
        state = flow(run.plan.request.name, HeldHere((run, workers, report)), return_state=True)
        server.drain(state.state_details.flow_run_id)
        if not (state.is_completed() or run.finished):
            state.result()  # raises what stopped the flow
