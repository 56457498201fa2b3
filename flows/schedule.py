"""Serving a study as a Prefect deployment."""

import re
from dataclasses import asdict, replace
from pathlib import Path

from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.schedules import CronSchedule
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from circuitkit.devices import check_device
from circuitkit.errors import InputError, shown
from circuitkit.flows.flow import evaluate_study
from circuitkit.flows.order import Order
from circuitkit.flows.server import prefect_server
from circuitkit.flows.server_start import started_server
from circuitkit.store.folder import Folder
from circuitkit.study.plan import make_plan
from circuitkit.study.request import open_study


def serve(order: Order, cron: str, timezone: str) -> None:
    """Until the process is stopped. A run that falls due while another is going is cancelled."""
    try:
        CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise InputError(
            f"{shown(cron)} in the time zone {shown(timezone)} is no schedule. Give five fields in quotes, "
            'such as "0 2 * * *", and a zone such as UTC or Europe/Paris.'
        ) from None
    check_device(order.device)
    request = open_study(order.study, order.store)
    Folder(request.store).check_writable()
    plan = make_plan(request, keep_going=True)
    for failure in plan.failures:
        plan.warn(f"Runs fail until this is mended: {failure['cause']}")
    path = str(Path(order.study).absolute()) if Path(order.study).is_file() else order.study
    with started_server(lasting=True) as started, prefect_server(started) as server:
        server.wait()
        print(f"Prefect: {server.url.removesuffix('/api')} (PREFECT_API_URL={server.url})")
        print(
            f"Serving `{request.name}` at `{cron}` ({timezone}), into {request.store}. Ctrl-C stops.",
            flush=True,
        )
        evaluate_study.serve(
            name=re.sub(r"[/%&><]", "-", request.name),  # Prefect bans these
            schedule=Cron(cron, timezone=timezone),
            parameters={"order": asdict(replace(order, study=path, store=request.store, keep_going=True))},
            limit=1,
            global_limit=ConcurrencyLimitConfig(
                limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
            ),
            entrypoint_type=EntrypointType.MODULE_PATH,
            print_starting_message=False,
        )
