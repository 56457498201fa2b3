"""Telling whether the process behind a record or a lease is still at work."""

import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from circuitkit.errors import InputError
from circuitkit.files import digest

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS, SILENT_SECONDS = 10, 120


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def signs_of_life() -> dict[str, Any]:
    """Return the fields that `is_alive` reads."""
    return {"host": socket.gethostname(), "pid": os.getpid(), "pid_space": _pid_space(), "heartbeat": now()}


def _pid_space() -> str:
    """Name the set of processes whose ids this one can see. Two containers may share a host name."""
    if sys.platform != "linux":
        return digest(socket.gethostname(), round(psutil.boot_time()))
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return digest(boot, str(Path("/proc/self/ns/pid").readlink()))


@contextmanager
def beating(write: Callable[[], None], what: str) -> Iterator[None]:
    """Call `write` now, and then regularly. No call outlasts the block."""
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            try:
                write()
            except (OSError, InputError) as error:  # the server may come back, or a token be renewed
                log.warning("Cannot update %s: %s", what, error)

    write()
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def is_alive(fields: Mapping[str, Any]) -> bool:
    """If we can see the process, a death shows at once, and a pause is none. Else the heartbeat tells."""
    heartbeat = datetime.fromisoformat(fields["heartbeat"])
    silent = (datetime.now(UTC) - heartbeat).total_seconds() > SILENT_SECONDS
    if (fields["host"], fields.get("pid_space")) != (socket.gethostname(), _pid_space()):
        return not silent
    try:
        process = psutil.Process(fields["pid"])
        status, started = process.status(), process.create_time()
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return not silent
    if status == psutil.STATUS_ZOMBIE or started > heartbeat.timestamp() + HEARTBEAT_SECONDS:
        return False  # or its number has gone to a later process
    return status == psutil.STATUS_STOPPED or not silent
