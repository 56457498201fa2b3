"""From the command's order to a finished run, starting only what the work needs."""

import os

from circuitkit.flows.executor import Submit, load_first_model
from circuitkit.flows.order import Order, planned
from circuitkit.flows.study import evaluate
from circuitkit.interrupts import interruptible
from circuitkit.steps.run import Run
from circuitkit.store.records import new_run_id


def quiet_prefect() -> None:
    """Prefect reads these when it is imported, here and in each process that we start."""
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


@interruptible()
def launch(order: Order) -> Run:
    run = planned(order, new_run_id())
    if not (any(map(run.has_work, run.plan.models)) or os.environ.get("PREFECT_API_URL")):
        evaluate(run, Submit())
        return run
    quiet_prefect()
    from circuitkit.flows.flow import evaluate_study
    from circuitkit.flows.server import prefect_server

    with prefect_server() as server:  # it starts while the model loads
        if not (order.workers or order.cluster):
            load_first_model(run)
        server.wait()
        state = evaluate_study(order, run.run_id, return_state=True)
        server.drain(state.state_details.flow_run_id, run.n_jobs + ("manifest" in run.record))
        if not (state.is_completed() or run.record):
            state.result()  # raises what stopped the flow
    return run
