"""Run records: one JSON file for each run, kept fresh while the run lives."""

import json
import logging
import os
import socket
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import psutil

from circuitkit.files import write_text
from circuitkit.store.folder import Folder

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


class Record:
    def __init__(self, folder: Folder, **fields: Any) -> None:
        self.run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
        self._path, self._lock = folder.path("runs", self.run_id), threading.Lock()
        self._fields = {"run_id": self.run_id, "started_at": _now(), "status": "running", **fields}
        self._fields |= {"host": socket.gethostname(), "pid": os.getpid()}

    def update(self, **fields: Any) -> None:
        with self._lock:
            self._fields |= {**fields, "heartbeat": _now()}
            write_text(self._path, json.dumps(self._fields, indent=1))

    def end(self, status: str, **fields: Any) -> None:
        self.update(status=status, finished_at=_now(), **fields)

    @contextmanager
    def beating(self) -> Iterator[None]:
        """The views call a run `killed` once its heartbeat has stopped for two minutes."""
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(HEARTBEAT_SECONDS):
                try:
                    self.update()
                except OSError as error:
                    log.warning("Cannot update %s: %s.", self._path, error.strerror)

        self.update()
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            stop.set()


def read_records(folder: Folder) -> dict[str, dict[str, Any]]:
    """The whole records, by file name, the oldest first."""
    records: dict[str, Any] = {path.stem: folder.open(path) for path in folder.files("runs")}
    whole = [(name, record) for name, record in records.items() if record]
    return dict(sorted(whole, key=lambda item: item[1]["started_at"]))


def has_died(record: dict[str, Any]) -> bool:
    """On the run's own machine there is no need to wait for the heartbeat."""
    if record["status"] != "running" or record["host"] != socket.gethostname():
        return False
    try:
        return psutil.Process(record["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
