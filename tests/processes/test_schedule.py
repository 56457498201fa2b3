"""A real schedule, with its own server, and all that can happen to it."""

import re
import signal
from pathlib import Path

import httpx
import pytest

from tests.processes.conftest import GATED, eventually

# What a released schedule leaves when it is killed during a run.
HELD_SLOT = """
import sqlite3, sys
with sqlite3.connect(sys.argv[1]) as database:
    assert database.execute("UPDATE concurrency_limit_v2 SET active_slots = 1").rowcount
"""


@pytest.fixture
def schedule(lab, start):
    def schedule():
        env = {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "PREFECT_HOME": str(lab.folder / "prefect")}
        return start("schedule", "study.yaml", "--cron", "* * * * * */3", server=False, **env)

    return schedule


def ask(served, method, path, json=None):
    """Prefect answers 503 while its database is busy, and its own client then asks again too."""
    url = re.findall(r"PREFECT_API_URL=(\S+)\)", served.out)[-1] + path

    def answered():
        response = httpx.request(method, url, json=json, timeout=60, trust_env=False)
        return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response

    return eventually(answered).raise_for_status()


def states(served):
    flows = ask(served, "POST", "/flow_runs/filter").json()
    return {flow["state_name"] for flow in flows if flow["deployment_id"]}


def forget_waiting():
    for path in Path().glob("*.waiting"):
        path.unlink()


def test_a_schedule_survives_kills_and_says_what_it_does(lab, schedule, start):
    lab.write("gated.py", GATED)
    keys = {"task": {"path": "prompts.csv", "metric": "gated:margin"}, "interventions": "zero"}
    lab.run(**keys, expect=[{"name": "high", "min_faithfulness": 1000, "circuit": "heads"}])
    lab.write("circuits/new.txt", "m0 m1")
    Path("gate").touch()

    first = schedule()
    first.held()
    first.until(
        lambda: re.search(r"UTC  run due at .* is skipped: the run due at .* is still going", first.out)
    )
    assert len(re.findall(r"UTC  run due at [-\d]+ [:\d]+ starts\.", first.out)) == 1
    [deployment] = ask(first, "POST", "/deployments/filter").json()
    limit = {"concurrency_limit": 1, "concurrency_options": {"collision_strategy": "CANCEL_NEW"}}
    ask(first, "PATCH", f"/deployments/{deployment['id']}", limit)
    first.family()
    first.process.send_signal(signal.SIGHUP)
    assert first.wait() == -signal.SIGHUP  # and so have its run and its server
    assert start("-c", HELD_SLOT, "prefect/prefect.db", program="python").wait() == 0
    forget_waiting()

    second = schedule()
    second.held().kill()
    assert "ends: Crashed. The schedule was stopped while it ran." in second.out
    lab.write("circuits/broken.json", "{")
    Path("gate").unlink()
    second.until(lambda: "ends: Crashed. Its process ended with status -9" in second.out)
    [server] = [one for one in second.family() if "server_process" in " ".join(one.cmdline())]
    server.kill()
    second.until(lambda: "server has died" in second.out)
    second.until(lambda: re.search(r"ends: Failed\. Run \S+: .* not met: high\. 1 failed", second.out))

    assert lab.sql("FROM scores WHERE circuit = 'new'")
    assert [row["circuit"] for row in lab.sql("FROM failures")] == ["broken"]
    assert lab.sql("SELECT sum(computed)::INT AS n FROM runs") == [{"n": 3}]
    overlapping = "FROM runs a, runs b WHERE a.started_at < b.started_at AND b.started_at < a.finished_at"
    assert lab.sql(overlapping) == []
    assert {"Failed", "Crashed", "Cancelled"} <= states(second)
    ask(second, "DELETE", f"/deployments/{deployment['id']}")
    second.until(lambda: re.search(r"(?s)is made again.*is active", second.out))
    second.family()
    second.process.terminate()
    second.wait()
    assert "Traceback" not in second.err
    eventually(lambda: not lab.sql("FROM runs WHERE status = 'running'"))


def test_a_bad_schedule_is_refused(lab):
    outcome = lab.cli("schedule", "study.yaml", "--cron", "nightly")
    assert outcome.status == 2
    assert "five fields" in outcome.err
