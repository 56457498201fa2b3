"""Taking turns on a store that has no locks.

A process that changes a store first writes a lease, and then reads the others. Of two that start together,
at least one therefore sees the other. Runs, merges and compactions can work side by side. `remove` and
`clean` delete what those rely on, so they work alone: they refuse to start beside another lease, and
whatever starts after them waits.
"""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from circuitkit.errors import InputError
from circuitkit.store.folder import Folder
from circuitkit.store.heartbeat import SILENT_SECONDS, beating, is_alive, signs_of_life

log = logging.getLogger(__name__)

WAIT_SECONDS, POLL_SECONDS = 1800, 0.5


class LeaseHolder(NamedTuple):
    work: str  # such as "a merge"
    alone: bool
    study: str | None  # of a run
    host: str
    pid: int

    def __str__(self) -> str:
        return f"{self.work} (process {self.pid} on {self.host})"


class Lease:
    def __init__(self, folder: Folder, work: str, alone: bool, study: str | None) -> None:
        self.key, self._folder = uuid.uuid4().hex, folder
        self._fields = {"work": work, "alone": alone, "study": study}
        self._written, self._lapsed = time.time(), False

    def renew(self) -> None:
        began = time.time()
        self._folder.write_json("leases", self.key, self._fields | signs_of_life())
        self._lapsed = self._has_lapsed()
        self._written = began

    def confirm(self) -> None:
        """Call this before a step that would do harm if others had taken this process for dead, and gone
        ahead.
        """
        if self._has_lapsed():
            raise TimeoutError(f"{self._fields['work']} was held up so long that other work may have begun")

    def _has_lapsed(self) -> bool:
        return self._lapsed or time.time() - self._written > SILENT_SECONDS / 2


@contextmanager
def leased(folder: Folder, work: str, alone: bool = False, study: str | None = None) -> Iterator[Lease]:
    folder.create()
    lease = Lease(folder, work, alone, study)
    try:
        with beating(lease.renew, f"the lease of {work}"):
            if alone:
                refuse_beside_others(folder, lease.key)
            else:
                _wait_for_turn(folder, lease.key)
            yield lease
    finally:
        try:
            folder.delete("leases", lease.key)
        except (OSError, InputError) as error:  # which must not hide why the work ended
            log.warning("Cannot give up the lease of %s, which lapses by itself: %s", work, error)


def holders(folder: Folder, own: str | None = None) -> list[LeaseHolder]:
    """Return the leases of those at work on the store, besides `own`.

    A holder of one also clears away the dead.
    """
    found = []
    for key, fields in folder.survey("leases").items():
        if key == own:
            continue
        if is_alive(fields):
            found.append(LeaseHolder(*(fields[name] for name in LeaseHolder._fields)))
        elif own:
            folder.delete("leases", key)
    return found


def refuse_beside_others(folder: Folder, own: str | None = None) -> None:
    if others := holders(folder, own):
        raise InputError(
            f"{others[0]} is in progress, and may rely on what this deletes. Try again after it."
        )


def _wait_for_turn(folder: Folder, own: str) -> None:
    deadline, told = time.monotonic() + WAIT_SECONDS, False
    while ahead := [holder for holder in holders(folder, own) if holder.alone]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{ahead[0]} has held {folder.location} for {WAIT_SECONDS // 60} minutes")
        if not told:
            log.warning("Waiting for %s to end.", ahead[0])
            told = True
        time.sleep(POLL_SECONDS)
