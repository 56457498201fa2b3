"""Dask workers at work: submitting tasks to them, and giving up when none is left to do any."""

import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any

from circuitkit.flows.executor import Outcome
from circuitkit.flows.imports import paused_collector
from circuitkit.models.placement import Loading
from circuitkit.steps.job import Done, Job

POLL_SECONDS = 1.0  # between checks that some worker is left


class Parcel:
    """A job on its way to a worker.

    As bytes, its thousand circuits are not walked by Prefect and Dask in search of futures, nor unpacked by
    the scheduler.
    """

    def __init__(self, job: Job) -> None:
        self.title, self.size, self._pickled = job.title, job.size, pickle.dumps(job)

    def perform(self) -> Done:
        job: Job = pickle.loads(self._pickled)
        return job.perform()


@dataclass(frozen=True)
class Workers:
    client: Any  # a PrefectDaskClient
    count: int
    on_gpus: bool  # asking for a GPU where no worker has one would wait for ever
    patience: int  # seconds
    memory: int | None  # bytes of main memory for each

    def load(self, loading: Loading, device: str | None) -> None:
        """Have all workers load a model at once, and not each when its first job comes.

        If that fails, so will the first job, which reports it.
        """
        from distributed import fire_and_forget

        for name in eligible(self.client, self.on_gpus):
            near = {"workers": [name], "allow_other_workers": True, "resources": self._resources}
            fire_and_forget(self.client.submit(_load, loading, device, pure=False, **near))

    @property
    def _resources(self) -> dict[str, int] | None:
        return {"GPU": 1} if self.on_gpus else None

    def run(self, calls: list[tuple[Any, Job]]) -> Iterator[tuple[int, Outcome]]:
        """Yield each (task, job)'s number and outcome, as it ends.

        Dask gives a lost worker's task to another.
        """
        waiting, ended = {}, SimpleQueue[Any]()
        for number, (task, job) in enumerate(calls):
            given = {"job": Parcel(job)}
            future = self.client.submit(task, parameters=given, resources=self._resources, pure=False)
            waiting[future] = number
            future.add_done_callback(ended.put)
        last_seen = time.monotonic()
        while waiting:
            try:
                future = ended.get(timeout=POLL_SECONDS)
            except Empty:
                if not (cause := self._stalled()):
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > self.patience:
                    raise ChildProcessError(f"{cause}, for {self.patience} s (`--worker-wait`)") from None
            else:
                yield waiting.pop(future), partial(_outcome, future)
                last_seen = time.monotonic()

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


def _load(loading: Loading, device: str | None) -> None:
    with paused_collector():
        for module in ("circuitkit.tasks.steps", "circuitkit.engine.session"):
            import_module(module)
        from circuitkit.models.resident import resident
    resident(loading, device)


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
