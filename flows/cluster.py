"""Getting Dask workers: a local cluster of our own, or an existing one that has passed our checks."""

import logging
import os
import signal
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from prefect.settings import get_current_settings

from circuitkit import __version__
from circuitkit.engine import ENGINE_VERSION
from circuitkit.errors import InputError
from circuitkit.files import MB
from circuitkit.flows.imports import paused_collector
from circuitkit.flows.order import Order
from circuitkit.flows.workers import Workers, eligible
from circuitkit.machine import memory_limit
from circuitkit.models.memory import check_main_memory
from circuitkit.steps.missing import memory_needed, models_to_load
from circuitkit.steps.run import Run

CONNECT_SECONDS = 10
PAUSE_SHARE = 0.8  # of its memory limit, at which Dask pauses a worker
log = logging.getLogger(__name__)


@contextmanager
def workers_for(run: Run, order: Order) -> Iterator[Workers]:
    with paused_collector():
        from prefect_dask.client import PrefectDaskClient

    with ExitStack() as stack:
        address = order.cluster or stack.enter_context(_local(run, order.workers or 1))
        try:
            client = stack.enter_context(
                PrefectDaskClient(address, timeout=CONNECT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"no Dask scheduler answers at {address} ({error}). Check the address."
            ) from None
        if not client.nthreads():
            log.warning("The cluster has no workers yet. Waiting up to %d s.", order.worker_wait)
            client.wait_for_workers(1, order.worker_wait)
        on_gpus = bool(eligible(client, on_gpus=True))
        workers = eligible(client, on_gpus)
        if order.cluster:
            _check_memory(run, workers, on_gpus)
            _check(client, list(workers), run)
            limits = [facts["memory_limit"] for facts in workers.values() if facts["memory_limit"]]
            memory = int(PAUSE_SHARE * min(limits)) if limits else None
        else:
            memory = memory_limit() // (order.workers or 1)
        yield Workers(client, len(workers), on_gpus, order.worker_wait, memory)


@contextmanager
def _local(run: Run, count: int) -> Iterator[str]:
    """Start a worker for each GPU where there are GPUs; otherwise the workers share the cores."""
    import dask
    from dask.system import CPU_COUNT
    from distributed import Nanny, Scheduler, SpecCluster

    gpus = _gpus(count, run.device, any(model.entry.limits is not None for model in run.plan.models))
    for model in models_to_load(run):
        check_main_memory(model.label, memory_needed(run, model), bool(gpus), count)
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
    # A job runs in a thread, whose own arena would keep giving its memory back and asking for it again.
    environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "MALLOC_ARENA_MAX": "1"}
    settings = {
        "distributed.nanny.pre-spawn-environ": environment,
        "distributed.worker.profile.enabled": False,  # it would interrupt each job 100 times a second
        "distributed.scheduler.worker-ttl": None,  # the nannies see a death at once
    }
    scheduler = {"cls": Scheduler, "options": {**local, "port": 0}}
    with (
        dask.config.set(settings),
        SpecCluster(specs, scheduler, silence_logs=logging.CRITICAL, name="circuitkit") as cluster,
    ):
        yield cluster.scheduler_address


def dask_setup(worker: object) -> None:
    """Dask calls this in each local worker. Ctrl-C is for the parent, which then stops them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _gpus(count: int, device: str | None, is_spread: bool) -> list[str]:
    """Return each worker's CUDA_VISIBLE_DEVICES. For a model that `is_spread`, they share out all GPUs."""
    if device == "cpu":
        return []
    if device not in (None, "cuda"):
        raise InputError(
            f"`--workers` gives each worker its own GPU, not {device}. Set CUDA_VISIBLE_DEVICES."
        )
    with paused_collector():
        import torch

        from circuitkit.models.load import resolve_device

    if resolve_device(device).type != "cuda":
        return []
    if count > (available := torch.cuda.device_count()):
        raise InputError(f"each worker takes a GPU, and there are {available}. Lower `--workers`.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names, each = (
        visible.split(",") if visible else list(map(str, range(available))),
        available // count if is_spread else 1,
    )
    return [",".join(names[number * each : (number + 1) * each]) for number in range(count)]


def _check_memory(run: Run, workers: dict[str, dict[str, Any]], on_gpus: bool) -> None:
    """A loaded model never gives its memory back, so a worker that it pauses stays paused."""
    for model in models_to_load(run):
        need = memory_needed(run, model).main_memory(on_gpus)
        for worker, facts in workers.items():
            if 0 < PAUSE_SHARE * (facts["memory_limit"] or 0) < need:
                raise InputError(
                    f"the worker {worker} pauses at 80% of its {facts['memory_limit'] // MB:,} MB, and "
                    f"{model.label} needs about {need // MB:,} MB. Raise the workers' `--memory-limit`."
                )


def _check(client: Any, workers: list[str], run: Run) -> None:
    """Check that the workers see the store, through a marker file, since a folder of the same name may be on
    another disk.
    """

    def problem(store: str, marker: str, api: str, ours: object) -> str | None:  # sent by value
        try:
            import httpx

            from circuitkit import __version__
            from circuitkit.engine import ENGINE_VERSION
            from circuitkit.store.places import place_at
        except ImportError as error:
            return f"cannot import circuitkit ({error}). Install it there."
        if (__version__, ENGINE_VERSION, sys.version_info[:2]) != ours:
            return (
                f"runs circuitkit {__version__} on Python {sys.version.split()[0]}. Install the same "
                "versions."
            )
        try:
            place_at(store).entry(marker)
            place_at(store).write(marker, b"")
        except (OSError, ValueError):
            return f"cannot write to the store {store}. It needs the same path, or the bucket's settings."
        try:
            httpx.get(f"{api}/health", timeout=10)
        except httpx.HTTPError:
            return "cannot reach Prefect. Set PREFECT_API_URL to a server that it can reach."
        return None

    run.folder.place.write(marker := f".{uuid.uuid4().hex}.tmp", b"")
    try:
        given = (get_current_settings().api.url, (__version__, ENGINE_VERSION, sys.version_info[:2]))
        problems = client.run(problem, run.folder.location, marker, *given, workers=workers)
    finally:
        run.folder.place.delete(marker)
    for worker, text in problems.items():
        if text:
            raise InputError(f"the worker {worker} {text}")
