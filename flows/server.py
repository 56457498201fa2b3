"""The Prefect server: the configured one, or one of our own on localhost that cannot outlive this process."""

import os
import socket
import subprocess
import sys
import tempfile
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

START_SECONDS, DRAIN_SECONDS = 300, 10
UI_PORT = 4200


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
            time.sleep(0.1)
        self.output.seek(0)
        said = self.output.read().decode(errors="replace").strip().splitlines()[-1:]
        raise RuntimeError(f"Prefect's server did not start: {''.join(said)} Try another PREFECT_HOME.")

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
                time.sleep(0.1)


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
def prefect_server(lasting: bool = False) -> Iterator[Server]:
    """A `lasting` server also has the scheduler and the web interface."""
    if url := get_current_settings().api.url:
        _check(url)
        yield Server(url)
        return
    with _listener(UI_PORT if lasting else 0) as listener, tempfile.TemporaryFile() as output:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        settings = {"PREFECT_SERVER_UI_API_URL": url, "PREFECT_SERVER_UI_ENABLED": str(lasting)}
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.server_process",
                str(listener.fileno()),
                str(int(lasting)),
            ],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            env=os.environ | settings,
            start_new_session=True,  # Ctrl-C must leave it time to record the interruption
        )
        listener.close()
        try:
            with _pointing_at(url):
                try:
                    yield Server(url, process, output)
                finally:  # what is left unsent would be retried at exit, for over a minute
                    EventsWorker.drain_all(timeout=DRAIN_SECONDS)
                    APILogWorker.drain_all(timeout=DRAIN_SECONDS)
        finally:
            try:
                process.communicate(timeout=DRAIN_SECONDS)  # closing its input tells it to stop
            finally:
                process.kill()


def _listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:  # the port is taken
        return socket.create_server(("127.0.0.1", 0))


@contextmanager
def _pointing_at(url: str) -> Iterator[None]:
    """For this process and those it starts, which would each start a server of their own."""
    os.environ["PREFECT_API_URL"] = url
    os.environ["no_proxy"] = ",".join(
        filter(None, [os.getenv("no_proxy", os.getenv("NO_PROXY")), "127.0.0.1"])
    )
    try:
        with temporary_settings({PREFECT_API_URL: url}):
            yield
    finally:
        del os.environ["PREFECT_API_URL"]
