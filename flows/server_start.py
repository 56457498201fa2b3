"""Starting a Prefect server of our own on localhost.

This imports no Prefect, so the two can load side by side.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

STOP_SECONDS = 10


class StartedServer(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]


def quiet_prefect() -> None:
    """Prefect reads these when it is imported, here and in each process that we start."""
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


def may_have_server() -> bool:
    """Say whether Prefect's settings could name a server. To be sure takes importing Prefect, which is
    slow.
    """
    if os.environ.get("PREFECT_API_URL"):
        return True
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH") or home / "profiles.toml")
    clues = {profiles: b"api_url", Path(".env"): b"prefect_", Path("pyproject.toml"): b"tool.prefect"}
    if Path("prefect.toml").is_file():
        return True
    return any(path.is_file() and clue in path.read_bytes().lower() for path, clue in clues.items())


def configured_url() -> str | None:
    """Return the URL of the server in the environment, a profile or any other of Prefect's sources of
    settings.
    """
    if not may_have_server():
        return None
    quiet_prefect()
    from prefect.settings import get_current_settings

    return os.environ.get("PREFECT_API_URL") or get_current_settings().api.url


@contextmanager
def started_server(lasting: bool = False) -> Iterator[StartedServer | None]:
    """Yield None if Prefect's settings name one. It cannot outlive this process.

    A `lasting` server also has the scheduler and the web interface, and keeps its records.
    """
    quiet_prefect()
    if configured_url():
        yield None
        return
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.server_process",
                "lasting" if lasting else "temporary",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,  # Ctrl-C must leave it time to record the interruption
        )
        try:
            assert process.stdout
            url = process.stdout.readline().decode().strip()  # it says so before its slow imports
            yield StartedServer(url, process, output)
        finally:
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=STOP_SECONDS)  # closing its input tells it to stop
            finally:
                process.kill()
