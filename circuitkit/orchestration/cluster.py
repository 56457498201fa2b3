"""Dask workers: a local cluster of our own, or an existing one that has passed our checks."""

import logging
import os
import signal
import sys
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from circuitkit import __version__
from circuitkit.errors import InputError
from circuitkit.planning.setting import ENGINE_VERSION

CONNECT_SECONDS, ARRIVAL_SECONDS = 10, 600
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workers:
    address: str
    count: int
    on_gpus: bool

    def task_runner(self) -> Any:
        from prefect_dask.task_runners import DaskTaskRunner

        return DaskTaskRunner(address=self.address)

    def placement(self) -> AbstractContextManager[object]:
        """Asking for a GPU where no worker has one would wait for ever."""
        import dask

        return dask.annotate(resources={"GPU": 1}) if self.on_gpus else nullcontext()


@contextmanager
def local_workers(count: int, device: str | None) -> Iterator[Workers]:
    """One for each GPU where there are GPUs; otherwise they share the cores."""
    import dask
    from dask.system import CPU_COUNT
    from distributed import Nanny, Scheduler, SpecCluster

    gpus = _gpus(count, device)
    threads = str(max(1, CPU_COUNT // count))
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    options = {
        **local,
        "nthreads": 1,
        "memory_limit": 0,
        "silence_logs": logging.CRITICAL,
        "preload": [__name__],
    }
    specs = {
        number: {
            "cls": Nanny,
            "options": options | {"env": {"CUDA_VISIBLE_DEVICES": gpus[number] if gpus else ""}},
        }
        for number in range(count)
    }
    settings = {
        "distributed.nanny.pre-spawn-environ": {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
        "distributed.scheduler.worker-ttl": None,  # the nannies see a death at once
    }
    scheduler = {"cls": Scheduler, "options": {**local, "port": 0}}
    with (
        dask.config.set(settings),
        SpecCluster(specs, scheduler, silence_logs=logging.CRITICAL, name="circuitkit") as cluster,
    ):
        yield Workers(cluster.scheduler_address, count, on_gpus=False)


def dask_setup(worker: object) -> None:
    """Dask calls this in each local worker. Ctrl-C is for the parent, which then stops them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _gpus(count: int, device: str | None) -> list[str]:
    if device == "cpu":
        return []
    if device not in (None, "cuda"):
        raise InputError(
            f"`--workers` gives each worker its own GPU, not {device}. Set CUDA_VISIBLE_DEVICES."
        )
    import torch

    from circuitkit.models.load import resolve_device

    if resolve_device(device).type != "cuda":
        return []
    if count > (available := torch.cuda.device_count()):
        raise InputError(f"each worker takes a GPU, and there are {available}. Lower `--workers`.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",") if visible else [str(number) for number in range(available)]


@contextmanager
def existing_workers(address: str, store: Path, api_url: str) -> Iterator[Workers]:
    from distributed import Client

    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address} ({error}). Check the address.") from None
    with client:
        if not client.nthreads():
            log.warning("The cluster has no workers yet. Waiting up to %d minutes.", ARRIVAL_SECONDS // 60)
            client.wait_for_workers(1, ARRIVAL_SECONDS)
        everyone = client.scheduler_info(n_workers=-1)["workers"]
        gpus = [worker for worker, facts in everyone.items() if facts["resources"].get("GPU", 0) >= 1]
        _check(client, gpus or list(everyone), store, api_url)
    yield Workers(address, len(gpus or everyone), on_gpus=bool(gpus))


def _check(client: Any, workers: list[str], store: Path, api_url: str) -> None:
    """Through a marker file, since a folder of the same name may be on another disk."""

    def problem(marker: str, ours: tuple[object, ...]) -> str | None:  # sent by value: ours may be missing
        try:
            import httpx

            from circuitkit import __version__
            from circuitkit.planning.setting import ENGINE_VERSION
        except ImportError as error:
            return f"cannot import circuitkit ({error}). Install it there."
        if (__version__, ENGINE_VERSION, sys.version_info[:2]) != ours:
            python = sys.version.split()[0]
            return f"runs circuitkit {__version__} on Python {python}. Install the same versions."
        if not (Path(marker).exists() and os.access(Path(marker).parent, os.W_OK)):
            return f"cannot write to the store {store}. Put it on a disk that all share, at the same path."
        try:
            httpx.get(f"{api_url}/health", timeout=10)
        except httpx.HTTPError:
            return f"cannot reach Prefect at {api_url}. Set PREFECT_API_URL to a server that it can reach."
        return None

    marker = next(path for path in (store, *store.parents) if path.exists()) / f".{uuid.uuid4().hex}.tmp"
    marker.touch()
    try:
        ours = (__version__, ENGINE_VERSION, sys.version_info[:2])
        problems = client.run(problem, str(marker), ours, workers=workers)
    finally:
        marker.unlink()
    for worker, text in problems.items():
        if text:
            raise InputError(f"the worker {worker} {text}")
