"""One run of a schedule, in a process of its own. It ends when its input closes, as when the schedule dies.

Its one line of output says how the run went.
"""

import os
import sys
import threading
from uuid import UUID


def _end_with_schedule() -> None:
    """End at once: a store loses nothing by a kill, and a run that lingered would hold up the next."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(flow_run_id: UUID) -> None:
    threading.Thread(target=_end_with_schedule, daemon=True).start()
    summary = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a user's metric may print
    from prefect.flow_engine import load_flow_run, run_flow

    from circuitkit.flows.flow import evaluate_study

    flow_run = load_flow_run(flow_run_id)
    run_flow(evaluate_study, flow_run, return_type="state")
    state = load_flow_run(flow_run_id).state
    assert state
    print(f"{state.name}. {' '.join((state.message or '').split())[:1000]}", file=summary, flush=True)


if __name__ == "__main__":
    main(UUID(sys.argv[1]))
