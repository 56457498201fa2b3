"""Using a Prefect server: the configured one, or the one that we have started."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from circuitkit.errors import InputError
from circuitkit.flows.server_start import StartedServer

START_SECONDS, DRAIN_SECONDS = 300, 10


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes] | None = None  # None if the server is not ours
    output: IO[bytes] | None = None

    def wait(self) -> None:
        if not (self.process and self.output):
            return
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                httpx.get(f"{self.url}/health", timeout=1, trust_env=False).raise_for_status()
                return
            time.sleep(0.03)
        self.output.seek(0)
        said = self.output.read().decode(errors="replace").strip().splitlines()[-1:]
        raise RuntimeError(f"Prefect's server did not start: {''.join(said)}")

    def drain(self, flow_run: UUID | None, n_tasks: int) -> None:
        """Our server stores task records from a queue, which stopping it would drop."""
        if self.process is None or flow_run is None:
            return
        ours, deadline = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run])), time.monotonic() + DRAIN_SECONDS
        with get_client(sync_client=True) as client:
            while time.monotonic() < deadline:
                latest = client.read_task_runs(flow_run_filter=ours, offset=max(n_tasks - 100, 0))
                if sum(bool(task.state and task.state.is_final()) for task in latest) >= min(n_tasks, 100):
                    return
                time.sleep(0.03)


def _check(url: str) -> None:
    """The health check asks for no credentials, so something is read too."""
    with get_client(sync_client=True) as client:
        try:
            if error := client.api_healthcheck():
                raise error
            client.read_flow_runs(limit=1)
        except httpx.HTTPError as error:
            if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
                fix = "refuses these credentials. Correct PREFECT_API_AUTH_STRING or PREFECT_API_KEY."
            else:
                fix = (
                    f"does not answer ({type(error).__name__}). Start it, or unset PREFECT_API_URL for a "
                    "built-in one."
                )
            raise InputError(f"the Prefect server {httpx.URL(url).copy_with(userinfo=b'')} {fix}") from None


@contextmanager
def prefect_server(started: StartedServer | None) -> Iterator[Server]:
    """Give the server that we have started, or else the one in Prefect's settings."""
    if started is None:
        url = get_current_settings().api.url
        assert url
        _check(url)
        yield Server(url)
        return
    with _pointing_at(started.url):
        try:
            yield Server(*started)
        finally:  # what is left unsent would be retried at exit, for over a minute
            EventsWorker.drain_all(timeout=DRAIN_SECONDS)
            APILogWorker.drain_all(timeout=DRAIN_SECONDS)


@contextmanager
def _pointing_at(url: str) -> Iterator[None]:
    """Point this process and those it starts at the server, since each would otherwise start its own."""
    os.environ["PREFECT_API_URL"] = url
    os.environ["no_proxy"] = ",".join(
        filter(None, [os.getenv("no_proxy", os.getenv("NO_PROXY")), "127.0.0.1"])
    )
    try:
        with temporary_settings({PREFECT_API_URL: url}):
            yield
    finally:
        del os.environ["PREFECT_API_URL"]
