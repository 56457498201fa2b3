"""Run records: one JSON file for each run, kept fresh while the run lives."""

import logging
import os
import socket
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import psutil

from circuitkit.store.folder import Folder

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS, SILENT_SECONDS = 10, 120
Fields = dict[str, Any]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"


class Record:
    def __init__(self, folder: Folder, run_id: str, **fields: Any) -> None:
        self.run_id, self._folder, self._lock = run_id, folder, threading.Lock()
        self.fields = {"run_id": run_id, "started_at": _now(), "status": "running", **fields}
        self.fields |= {"host": socket.gethostname(), "pid": os.getpid()}

    def update(self, **fields: Any) -> None:
        with self._lock:
            self.fields |= {**fields, "heartbeat": _now()}
            self._folder.write_json("runs", self.run_id, self.fields)

    def end(self, status: str, **fields: Any) -> None:
        self.update(status=status, finished_at=_now(), **fields)

    @contextmanager
    def beating(self) -> Iterator[None]:
        """The views call a run `killed` once its heartbeat has stopped for `SILENT_SECONDS`."""
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(HEARTBEAT_SECONDS):
                try:
                    self.update()
                except OSError as error:
                    log.warning("Cannot update the record of the run %s: %s.", self.run_id, error)

        self.update()
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            stop.set()


def read_records(folder: Folder) -> dict[str, Fields]:
    """The sound records by run, the oldest first, without those that are being removed."""
    records = folder.survey("runs")
    for removal in folder.survey("removals"):
        for run_id in folder.read_json("removals", removal)["runs"]:
            records.pop(run_id, None)
    return dict(sorted(records.items(), key=lambda item: datetime.fromisoformat(item[1]["started_at"])))


def scored_runs(records: Mapping[str, Fields], study: str | None = None) -> list[Fields]:
    """The runs that finished with a manifest, which `discover` does not write."""
    ended = (r for r in records.values() if r["status"] in ("finished", "partial") and r.get("manifest"))
    return [record for record in ended if study in (None, record["study"])]


def has_died(record: Fields) -> bool:
    """On the run's own machine there is no need to wait for the heartbeat."""
    if record["status"] != "running":
        return False
    if (datetime.now(UTC) - datetime.fromisoformat(record["heartbeat"])).total_seconds() > SILENT_SECONDS:
        return True
    try:
        here = record["host"] == socket.gethostname()
        return here and psutil.Process(record["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def in_progress(folder: Folder) -> list[str]:
    return [run for run, r in read_records(folder).items() if r["status"] == "running" and not has_died(r)]
