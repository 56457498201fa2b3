"""The store on a real S3 server."""

import os
import re
from pathlib import Path

import psutil
import pytest

from benchmarks import bucket_server
from circuitkit.store.places import place_at
from tests.support.lab import query

pytestmark = [
    pytest.mark.xdist_group("bucket"),
    pytest.mark.skipif(
        not (bucket_server.program() or os.getenv("CI")), reason="`make s3-server` needs conda or mamba"
    ),
]
# A metric that holds its process still, once a first result is stored, for as long as `gate` exists.
GATED = """
import os, time
from pathlib import Path
from circuitkit.store.places import place_at

HERE = Path(__file__).parent

def margin(logits, clean, lengths, labels):
    while (HERE / "gate").exists() and place_at(os.environ["GATED_STORE"]).list("results"):
        (HERE / f"{os.getpid()}.waiting").touch()
        time.sleep(0.05)
    return -logits[:, -1].gather(1, labels).diff()[:, 0]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (server := bucket_server.BucketServer(tmp_path_factory.mktemp("s3"))).start()
    yield server
    server.stop()


@pytest.fixture
def bucket(lab, server, monkeypatch, request):
    """Puts the lab's study on the server. Gives the rows of the same study on disk."""
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    lab.write("gated.py", GATED)
    lab.run(task={"path": "prompts.csv", "metric": "gated:margin"})
    rows = lab.sql("FROM examples")
    lab.store = f"s3://lab/{request.node.name}"
    monkeypatch.setenv("GATED_STORE", lab.store)
    lab.study(task={"path": "prompts.csv", "metric": "gated:margin"}, store=lab.store)
    return [pytest.approx(row, abs=1e-5) for row in rows]


def test_every_command_works_and_no_secret_shows(lab, bucket, start):
    run = start("run", "study.yaml", "--workers", 1, CIRCUITKIT_CACHE=str(lab.folder / "another machine"))
    assert run.wait() == 0, run.err
    assert lab.run() == (0, 8)
    said = run.out + run.err
    commands = [
        ["compact"],
        ["clean"],
        ["report", "--html", "page.html"],
        ["diff", "study"],
        ["merge", "results"],
    ]
    for command in commands:
        outcome = lab.cli(*command, "--store", lab.store)
        assert outcome.status == 0, outcome.err
        said += outcome.out + outcome.err
    assert lab.sql("FROM examples") == bucket
    assert len(place_at(lab.store).list("results")) == 1
    assert lab.cli("merge", lab.store, "--store", "copy").status == 0
    assert query("copy", "FROM examples") == bucket
    written = b"".join(path.read_bytes() for path in [*Path("copy").rglob("*.*"), Path("page.html")])
    assert not re.search(f"{bucket_server.KEY}|{bucket_server.SECRET}".encode(), written + said.encode())
    assert lab.cli("remove", "study.yaml", "--yes").status == 0
    assert lab.sql("FROM runs") == [] == list(place_at(lab.store).list("results"))


def test_a_kill_two_writers_and_an_outage(lab, bucket, start, server):
    Path("gate").touch()
    killed = start("run", "study.yaml")
    killed.held().kill()
    killed.wait()
    assert lab.sql("SELECT status FROM runs") == [{"status": "killed"}]
    next(Path().glob("*.waiting")).unlink()
    slow = start("run", "study.yaml")
    slow.held().suspend()
    Path("gate").unlink()
    assert lab.run() == (6, 2)
    server.stop()
    psutil.Process(slow.process.pid).resume()
    slow.until(lambda: "Trying again" in slow.err)
    server.start()
    assert slow.wait() == 0, slow.err
    assert lab.sql("FROM examples") == bucket
    assert {row["n_examples"] for row in lab.sql("FROM history")} == {8}


def test_refusals(lab, bucket, monkeypatch):
    assert "there is no bucket `nosuch`" in lab.cli("run", "study.yaml", "--store", "s3://nosuch/x").err
    leaked = lab.cli("run", "study.yaml", "--store", f"s3://key:{bucket_server.SECRET}@lab/x")
    assert (leaked.status, bucket_server.SECRET in leaked.err) == (2, False)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    denied = lab.cli("run", "study.yaml")
    assert (denied.status, "access is denied" in denied.err) == (2, True)
