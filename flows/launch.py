"""From the command's order to a finished run, starting only what the work needs."""

from contextlib import ExitStack

from circuitkit.flows.executor import Submit, load_first_model
from circuitkit.flows.imports import paused_collector
from circuitkit.flows.order import Order, planned
from circuitkit.flows.server_start import configured_url, started_server
from circuitkit.flows.study import evaluate
from circuitkit.interrupts import interruptible
from circuitkit.steps.missing import models_to_load
from circuitkit.steps.run import Run
from circuitkit.store.records import new_run_id


@interruptible()
def launch(order: Order) -> Run:
    run = planned(order, new_run_id())
    if not (models_to_load(run) or configured_url()):
        evaluate(run, Submit())
        return run
    with ExitStack() as stack:
        started = stack.enter_context(started_server())  # it starts while Prefect and the model load
        with paused_collector():
            from circuitkit.flows.flow import evaluate_study
            from circuitkit.flows.server import prefect_server

            server = stack.enter_context(prefect_server(started))
            if not (order.workers or order.cluster):
                load_first_model(run)
        server.wait()
        state = evaluate_study(order, run.run_id, return_state=True)
        server.drain(state.state_details.flow_run_id, run.log.n_submitted + ("manifest" in run.log.record))
        if not (state.is_completed() or run.log.record):
            state.result()  # raises what stopped the flow
    return run
