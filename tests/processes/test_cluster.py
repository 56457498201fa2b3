"""An existing Dask cluster, and a schedule."""

import json
import re
from pathlib import Path

import httpx
from distributed import Client

from circuitkit.flows import cluster
from tests.processes.conftest import eventually

LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def test_model_work_goes_to_the_worker_with_a_gpu_resource(lab, start, gated, prefect_url, monkeypatch):
    scheduler = start("scheduler", *LOCAL, "--port", 0, "--scheduler-file", "dask.json", program="dask")
    scheduler.until(lambda: Path("dask.json").exists() and Path("dask.json").read_text().endswith("}"))
    address = json.loads(Path("dask.json").read_text())["address"]
    worker = ("worker", address, *LOCAL, "--no-nanny", "--nthreads", 1)
    start(*worker, program="dask", server=False)
    with_gpu = start(*worker, "--resources", "GPU=1", program="dask", server=False)
    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, 120)

    run = start("run", "study.yaml", "--cluster", address)
    assert run.held().pid == with_gpu.process.pid
    Path("gate").unlink()
    assert run.wait() == 0, run.err
    assert lab.sql("FROM examples") == gated

    monkeypatch.setattr(cluster, "ENGINE_VERSION", -1)
    refused = lab.cli("run", "study.yaml", "--fresh", "--cluster", address)
    assert refused.status == 2
    assert "Install the same versions" in refused.err


def test_a_schedule_computes_what_is_new_and_survives_a_broken_file(lab, start):
    lab.run(interventions="zero")
    every_few_seconds = ("--cron", "* * * * * */5")
    served = start(
        "schedule", "study.yaml", *every_few_seconds, server=False, PREFECT_RUNNER_POLL_FREQUENCY="2"
    )
    api = served.until(lambda: re.search(r"PREFECT_API_URL=(\S+)\)", served.out))[1]
    lab.write("circuits/broken.json", "{")
    lab.write("circuits/new.txt", "m0 m1")

    served.until(lambda: lab.sql("FROM scores WHERE circuit = 'new'"))
    assert [row["circuit"] for row in lab.sql("FROM failures")] == ["broken"]
    assert lab.sql("SELECT sum(computed)::INT AS n FROM runs") == [{"n": 3}]

    def states():
        flows = httpx.post(f"{api}/flow_runs/filter", trust_env=False).json()
        return {flow["state_name"] for flow in flows if flow["deployment_id"]}

    served.until(lambda: "Failed" in states())
    assert (
        lab.sql("FROM runs a, runs b WHERE a.started_at < b.started_at AND b.started_at < a.finished_at")
        == []
    )
    served.interrupt()
    served.wait()
    assert "Traceback" not in served.err
    eventually(lambda: not lab.sql("FROM runs WHERE status = 'running'"))


def test_a_bad_schedule_is_refused(lab):
    outcome = lab.cli("schedule", "study.yaml", "--cron", "nightly")
    assert outcome.status == 2
    assert "five fields" in outcome.err
