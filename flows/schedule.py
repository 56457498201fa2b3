"""Serving a study as a Prefect deployment, until the process is stopped."""

import logging
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType

from circuitkit.devices import check_device
from circuitkit.errors import InputError, shown
from circuitkit.flows.flow import evaluate_study
from circuitkit.flows.order import Order
from circuitkit.flows.runner import ScheduledRuns, say
from circuitkit.flows.server import Server, prefect_server
from circuitkit.flows.server_start import started_server
from circuitkit.store.folder import Folder
from circuitkit.store.leases import holders
from circuitkit.study.planning import make_plan
from circuitkit.study.request import Request, open_study

LONGEST_POLL_SECONDS = 5


def serve(order: Order, cron: str, timezone: str) -> None:
    """A server of our own that dies is started again."""
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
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
        logging.getLogger(__name__).warning("Runs fail until this is mended: %s", failure.cause)
    path = str(Path(order.study).absolute()) if Path(order.study).is_file() else order.study
    order = replace(order, study=path, store=request.store, keep_going=True)
    with _stopped_by_sigterm():
        while True:
            with started_server(lasting=True) as started, prefect_server(started) as server:
                server.wait()
                print(f"Prefect: {server.url.removesuffix('/api')} (PREFECT_API_URL={server.url})")
                print(
                    f"Serving `{request.name}` at `{cron}` ({timezone}), into {request.store}. Ctrl-C stops."
                )
                _serve_on(server, request, order, schedule)
            say("Prefect's server has died, and is started again.")


def _serve_on(server: Server, request: Request, order: Order, schedule: CronSchedule) -> None:
    """Return if the server is ours, and dies. This loop retries, so Prefect's client need not."""
    pause = min(get_current_settings().runner.poll_frequency, LONGEST_POLL_SECONDS)
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 1}), get_client(sync_client=True) as client:
        runner = ScheduledRuns(
            client, _deploy(client, request.name, order, schedule), partial(_rival, request)
        )
        said = None
        try:
            runner.close_abandoned()
            while server.process is None or server.process.poll() is None:
                try:
                    condition = _condition(client, runner.deployment)
                    runner.step()
                except ObjectNotFound:
                    condition = "The deployment was deleted on the server, and is made again."
                    runner.deployment = _deploy(client, request.name, order, schedule)
                except httpx.HTTPError:
                    condition = "Prefect's server does not answer. No run starts until it does."
                if condition != said:
                    say(said := condition)
                time.sleep(pause)
        finally:
            with suppress(httpx.HTTPError, ObjectNotFound):
                runner.stop(Crashed(message="The schedule was stopped while it ran."))
                client.pause_deployment(runner.deployment)


def _condition(client: SyncPrefectClient, identifier: UUID) -> str:
    deployment = client.read_deployment(identifier)
    if deployment.paused or not any(schedule.active for schedule in deployment.schedules):
        return "The schedule is paused on the server. No run starts until it is resumed."
    return "The schedule is active."


def _deploy(client: SyncPrefectClient, study: str, order: Order, schedule: CronSchedule) -> UUID:
    """It may be there from before: paused, or with a concurrency limit whose slot is held."""
    deployment: Any = evaluate_study.to_deployment(
        name=re.sub(r"[/%&><]", "-", study),  # Prefect bans these
        schedules=[DeploymentScheduleCreate(schedule=schedule, active=True)],
        parameters={"order": asdict(order)},
        concurrency_limit=None,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    identifier: UUID = deployment.apply()
    client.request(
        "PATCH", "/deployments/{id}", path_params={"id": identifier}, json={"concurrency_limit": None}
    )
    client.resume_deployment(identifier)
    return identifier


def _rival(request: Request) -> str | None:
    """If the store cannot be read, the run starts, and fails with the cause."""
    with suppress(OSError, InputError):
        for holder in holders(Folder(request.store)):
            if holder.study == request.name:
                return str(holder)
    return None


@contextmanager
def _stopped_by_sigterm() -> Iterator[None]:
    """Stop on SIGTERM as on Ctrl-C: it is how a service manager asks."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
