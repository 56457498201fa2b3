"""Carrying out a deployment's runs as they fall due, one at a time, with a line for each.

Prefect's own limit on concurrent runs keeps its slot in the database, and the slot's expiry in memory, so a
hard stop holds it for ever. Here a run is going only for as long as a process shows it.
"""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple
from uuid import UUID

from prefect import State
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, Pending


def say(text: str) -> None:
    print(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC  {text}", flush=True)


class _Going(NamedTuple):
    flow_run: UUID
    title: str
    process: subprocess.Popen[bytes]


@dataclass
class ScheduledRuns:
    client: SyncPrefectClient
    deployment: UUID
    rival: Callable[[], str | None]  # names any other process that is running the study
    _going: _Going | None = None

    def close_abandoned(self) -> None:
        """Runs that an earlier schedule left unfinished would show as running for ever."""
        if self.rival():
            return
        unfinished = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
        ours = FlowRunFilter.model_validate(
            {"deployment_id": {"any_": [self.deployment]}, "state": unfinished}
        )
        for run in self.client.read_flow_runs(flow_run_filter=ours):
            self._end(run.id, _title(run), Crashed(message="The schedule was stopped while it ran."))

    def step(self) -> None:
        """Of the runs that are due, the last starts, unless one is going."""
        self._watch()
        due = self.client.get_scheduled_flow_runs_for_deployments([self.deployment], datetime.now(UTC))
        due.sort(key=lambda run: run.expected_start_time or run.created or datetime.now(UTC))
        for run in due:
            if self._going:
                self._skip(run, f"the {self._going.title} is still going")
            elif run is not due[-1]:
                self._skip(run, "a later run is due too")
            elif rival := self.rival():
                self._skip(run, f"{rival} is still going")
            else:
                self._start(run)

    def stop(self, state: State[Any]) -> None:
        """End the run that is going, if there is one."""
        if going := self._going:
            going.process.kill()
            going.process.communicate()
            self._going = None
            self._end(going.flow_run, going.title, state)

    def _start(self, run: Any) -> None:
        if self.client.set_flow_run_state(run.id, Pending()).status != SetStateStatus.ACCEPT:
            say(f"{_title(run)} is skipped: another process has taken it.")
            return
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.scheduled_run", str(run.id)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the schedule, which then stops it
        )
        self._going = _Going(run.id, _title(run), process)
        say(f"{_title(run)} starts.")

    def _skip(self, run: Any, why: str) -> None:
        self.client.set_flow_run_state(run.id, Cancelled(message=f"Skipped: {why}."), force=True)
        say(f"{_title(run)} is skipped: {why}.")

    def _watch(self) -> None:
        if not (going := self._going):
            return
        if going.process.poll() is None:
            if self._is_cancelled(going.flow_run):
                self.stop(Cancelled(message="It was cancelled on the server."))
            return
        summary = going.process.communicate()[0].decode(errors="replace").strip()
        self._going = None
        if summary:
            say(f"{going.title} ends: {summary}")
        else:
            cause = f"Its process ended with status {going.process.returncode}, as it may for lack of memory."
            self._end(going.flow_run, going.title, Crashed(message=cause))

    def _is_cancelled(self, flow_run: UUID) -> bool:
        try:
            state = self.client.read_flow_run(flow_run).state
        except ObjectNotFound:
            return True
        return state is not None and (state.is_cancelling() or state.is_cancelled())

    def _end(self, flow_run: UUID, title: str, state: State[Any]) -> None:
        say(f"{title} ends: {state.name}. {state.message}")
        try:
            self.client.set_flow_run_state(flow_run, state, force=True)
        except ObjectNotFound:  # it was deleted on the server
            return


def _title(run: Any) -> str:
    return f"run due at {run.expected_start_time.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
