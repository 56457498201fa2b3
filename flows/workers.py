"""Dask workers at work: submitting tasks to them, and giving up when none is left to do any."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from circuitkit.flows.executor import Outcome
from circuitkit.steps.job import Done

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Workers:
    client: Any  # a PrefectDaskClient
    count: int
    on_gpus: bool  # asking for a GPU where no worker has one would wait for ever
    patience: int  # seconds
    memory: int | None  # bytes of main memory for each

    def run(self, calls: list[tuple[Any, Any]]) -> Iterator[tuple[int, Outcome]]:
        """Yield each (task, job)'s number and outcome, as it ends.

        Dask gives a lost worker's task to another.
        """
        resources = {"GPU": 1} if self.on_gpus else None
        waiting = {
            self.client.submit(task, parameters={"job": job}, resources=resources, pure=False): number
            for number, (task, job) in enumerate(calls)
        }
        last_seen = time.monotonic()
        while waiting:
            time.sleep(POLL_SECONDS)
            for future in [future for future in waiting if future.done()]:
                yield waiting.pop(future), partial(_outcome, future)
            if not (cause := waiting and self._stalled()):
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > self.patience:
                raise ChildProcessError(f"{cause}, for {self.patience} s (`--worker-wait`)")

    def _stalled(self) -> str | None:
        workers = eligible(self.client, self.on_gpus).values()
        if not workers:
            return "every worker has been gone, as after a SLURM time limit"
        if all(worker["status"] == "paused" for worker in workers):
            return "every worker has been paused by Dask's memory limit; raise `--memory-limit`"
        return None


def eligible(client: Any, on_gpus: bool) -> dict[str, dict[str, Any]]:
    everyone = client.scheduler_info(n_workers=-1)["workers"]
    return {name: facts for name, facts in everyone.items() if facts["resources"].get("GPU", 0) >= on_gpus}


def _outcome(future: Any) -> Done:
    import distributed

    try:
        done: Done = future.result()
    except distributed.KilledWorker:
        raise ChildProcessError(
            "a job killed each worker that took it, most likely for lack of memory"
        ) from None
    except distributed.client.FutureCancelledError:
        raise ChildProcessError("the Dask scheduler has gone") from None
    return done
