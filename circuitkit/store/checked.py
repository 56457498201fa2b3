"""What this machine has learnt by checking a store's files, so that it reads each only once."""

import json
import threading
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from circuitkit.files import MB, write_bytes
from circuitkit.store.places import FileEntry

FileFacts = dict[str, Any]  # what a check says of a sound file
# Saving takes longer the more files there are, so it waits until checking again would take longer still.
UNSAVED_FILES, UNSAVED_BYTES = 16, MB


class Checked:
    """This is what has been checked of one kind of file in one store.

    It is kept in memory, and in the user's cache folder.
    """

    def __init__(self, memo: Path) -> None:
        self._memo, self._lock = memo, threading.Lock()
        self._known: dict[str, tuple[str, FileFacts]] = {}  # by key: the file's stamp, and its facts
        self._unsaved_files = self._unsaved_bytes = 0
        with suppress(OSError, ValueError):  # the files are then checked again
            self._known = json.loads(memo.read_bytes())

    def facts(self, key: str, entry: FileEntry) -> FileFacts | None:
        """Return None if the file is new, or has changed."""
        stamp, facts = self._known.get(key, ("", None))
        return facts if stamp == entry.stamp else None

    def note(self, key: str, entry: FileEntry, facts: FileFacts) -> None:
        with self._lock:
            self._known[key] = entry.stamp, facts
            self._unsaved_files += 1
            self._unsaved_bytes += entry.size

    def forget(self, key: str) -> None:
        with self._lock:
            self._known.pop(key, None)

    def save(self, listed: Collection[str]) -> None:
        """`listed` has the key of every file that the store still has."""
        with self._lock:
            if self._unsaved_files < UNSAVED_FILES and self._unsaved_bytes < UNSAVED_BYTES:
                return
            self._known = {key: known for key, known in self._known.items() if key in listed}
            self._unsaved_files = self._unsaved_bytes = 0
            with suppress(OSError):
                write_bytes(self._memo, json.dumps(self._known).encode(), durable=False)


@lru_cache(maxsize=64)
def checked_files(memo: Path) -> Checked:
    return Checked(memo)
