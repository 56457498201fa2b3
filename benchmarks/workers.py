"""Two workers beside two separate runs, and the driver before 64 simulated workers."""

import argparse
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import dask
import numpy
from distributed import LocalCluster

from benchmarks import gpt2
from benchmarks.command import run_study
from benchmarks.measure import print_machine, print_table
from benchmarks.scale import small_circuits
from circuitkit import Store
from circuitkit.engine import Floats
from circuitkit.flows import workers
from circuitkit.steps import ablate

N_CIRCUITS = 10_000
N_SIMULATED, N_SIMULATED_CIRCUITS, SECONDS_A_CIRCUIT = 64, 100_000, 0.04


def two_workers(folder: Path) -> None:
    circuits = small_circuits(N_CIRCUITS)
    parts = {"all": circuits, "first": circuits[: N_CIRCUITS // 2], "second": circuits[N_CIRCUITS // 2 :]}
    studies = {
        name: gpt2.study(
            circuits=gpt2.write_circuits(folder / f"{name}-circuits", part), interventions="patching"
        )
        for name, part in parts.items()
    }
    with ThreadPoolExecutor() as threads:
        halves = [
            threads.submit(run_study, folder, x, studies[x], OMP_NUM_THREADS="1") for x in ("first", "second")
        ]
        apart = max(half.result().seconds for half in halves)
    together = run_study(folder, "all", studies["all"], "--workers", 2).seconds
    header = ["seconds of two runs", "of two workers", "share of the speed"]
    print_table(f"{N_CIRCUITS:,} circuits on 64 pairs", header, [[apart, together, apart / together]])

    query = "SELECT y_circuit FROM examples ORDER BY circuit, example"
    whole, *each = (Store(folder / name).sql(query).fetchnumpy()["y_circuit"] for name in parts)
    if not numpy.allclose(whole, numpy.concatenate(each), atol=1e-4):
        raise SystemExit("The workers disagree with the separate runs.")


def simulated_workers(folder: Path) -> None:
    """All is real but the forward passes, in whose place a worker sleeps. The workers share this process."""
    naps = []

    def sleep(scorer: object, examples: Sequence[object], keys: Sequence[str], seconds: float) -> Floats:
        naps.append((time.time(), length := SECONDS_A_CIRCUIT * len(keys)))
        time.sleep(length)
        return numpy.zeros((len(keys), len(examples)))

    files = gpt2.write_circuits(folder / "many", small_circuits(N_SIMULATED_CIRCUITS))
    study = gpt2.study(circuits=files, interventions="patching", n_examples=16)
    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    with (
        mock.patch.object(ablate._Scorer, "first_values", sleep),
        mock.patch.object(workers, "_load", lambda *given: None),  # the baselines load it once, for all
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(
            n_workers=N_SIMULATED, threads_per_worker=1, processes=False, memory_limit=0, **local
        ) as cluster,
    ):
        began = time.time()
        cost = run_study(folder, "simulated", study, "--cluster", cluster.scheduler_address)
        ended = time.time()
    first, last = min(start for start, _ in naps), max(start + length for start, length in naps)
    busy = sum(length for _, length in naps) / N_SIMULATED / (last - first)
    header = ["seconds before scoring", "scoring", "after", "jobs", "busy while scoring", "driver's peak MB"]
    row = [first - began, last - first, ended - last, len(naps), busy, cost.peak_mb]
    print_table(f"{N_SIMULATED_CIRCUITS:,} circuits on {N_SIMULATED} simulated workers", header, [row])


def main() -> None:
    parts = {"two": two_workers, "simulated": simulated_workers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    print_machine()
    for part in parser.parse_args().parts:
        with TemporaryDirectory() as folder:
            parts[part](Path(folder))


if __name__ == "__main__":
    main()
