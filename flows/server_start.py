"""Starting a Prefect server of our own on localhost.

This imports no Prefect, so the two can load side by side.
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

UI_PORT, STOP_SECONDS = 4200, 10


class Started(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]


def quiet_prefect() -> None:
    """Prefect reads these when it is imported, here and in each process that we start."""
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


@contextmanager
def started_server(lasting: bool = False) -> Iterator[Started | None]:
    """None if PREFECT_API_URL names one. It cannot outlive this process.

    A `lasting` server also has the scheduler and the web interface.
    """
    quiet_prefect()
    if os.environ.get("PREFECT_API_URL"):
        yield None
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
            yield Started(url, process, output)
        finally:
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=STOP_SECONDS)  # closing its input tells it to stop
            finally:
                process.kill()


def _listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:  # the port is taken
        return socket.create_server(("127.0.0.1", 0))
