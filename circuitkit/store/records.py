"""Run records: one JSON file for each run, kept fresh while the run lives."""

import threading
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any

from circuitkit.store.folder import Folder
from circuitkit.store.heartbeat import beating, is_alive, now, signs_of_life

Fields = dict[str, Any]


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"


class Record:
    def __init__(self, folder: Folder, run_id: str, **fields: Any) -> None:
        self.run_id, self._folder, self._lock = run_id, folder, threading.Lock()
        self.fields = {"run_id": run_id, "started_at": now(), "status": "running", **fields}

    def update(self, **fields: Any) -> None:
        with self._lock:
            self.fields |= fields | signs_of_life()
            self._folder.write_json("runs", self.run_id, self.fields)

    def end(self, status: str, **fields: Any) -> None:
        self.update(status=status, finished_at=now(), **fields)

    def beating(self) -> AbstractContextManager[None]:
        """The views call a run `killed` once its heartbeat has stopped for `SILENT_SECONDS`."""
        return beating(self.update, f"the record of the run {self.run_id}")


def removal_notes(folder: Folder) -> dict[str, Fields]:
    """Return by key the notes of the removals that are under way or were killed."""
    notes = {key: folder.find("removals", key, folder.read_json) for key in folder.entries("removals")}
    return {key: note for key, note in notes.items() if note}


def read_records(folder: Folder) -> dict[str, Fields]:
    """Return the sound records by run, the oldest first, without those that are being removed.

    A record that was merged back after a removal was killed lists that removal under `outlives`.
    """
    while True:  # a removal that ends meanwhile would leave some of its runs showing
        listed = folder.survey("runs")
        shown = still_shown(folder, listed)
        if shown is not None:
            return dict(sorted(shown.items(), key=lambda item: datetime.fromisoformat(item[1]["started_at"])))


def still_shown(folder: Folder, records: Mapping[str, Fields]) -> dict[str, Fields] | None:
    """Return the records that no removal has hidden, or None if one has been deleted."""
    shown, notes = dict(records), removal_notes(folder)
    if not records.keys() <= folder.entries("runs").keys():
        return None
    for key, note in notes.items():
        for run_id in note["runs"]:
            if run_id in shown and key not in shown[run_id].get("outlives", ()):
                del shown[run_id]
    return shown


def scored_runs(records: Mapping[str, Fields], study: str | None = None) -> list[Fields]:
    """Return the runs that finished with a manifest, which `discover` does not write."""
    ended = (r for r in records.values() if r["status"] in ("finished", "partial") and r.get("manifest"))
    return [record for record in ended if study in (None, record["study"])]


def has_died(record: Fields) -> bool:
    return record["status"] == "running" and not is_alive(record)
