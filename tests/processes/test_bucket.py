"""The store on a real S3 server."""

import re
from pathlib import Path

import psutil
import pytest

from benchmarks import bucket_server
from circuitkit import InputError, Store
from circuitkit.store import heartbeat
from circuitkit.store.places import bucket as buckets
from circuitkit.store.places import place_at
from tests.processes.conftest import eventually
from tests.support.buckets import Gateway, on_s3
from tests.support.lab import query

pytestmark = on_s3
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


@pytest.fixture
def bucket(lab, s3, monkeypatch, request):
    """Puts the lab's study on the server. Gives the rows of the same study on disk."""
    lab.write("gated.py", GATED)
    monkeypatch.setenv("GATED_STORE", f"s3://lab/{request.node.name}")
    lab.run(task={"path": "prompts.csv", "metric": "gated:margin"})
    rows = lab.sql("FROM examples")
    lab.store = f"s3://lab/{request.node.name}"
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
    assert lab.cli("run", "study.yaml", "--store", "copy").status == 0
    written = b"".join(path.read_bytes() for path in [*Path("copy").rglob("*.*"), Path("page.html")])
    assert not re.search(f"{bucket_server.KEY}|{bucket_server.SECRET}".encode(), written + said.encode())
    assert lab.cli("remove", "study.yaml", "--yes").status == 0
    assert lab.sql("FROM runs") == [] == list(place_at(lab.store).list("results"))


def test_a_kill_two_writers_and_an_outage(lab, bucket, start, s3):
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
    s3.stop()
    psutil.Process(slow.process.pid).resume()
    slow.until(lambda: "Trying again" in slow.err)
    s3.start()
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


@pytest.fixture
def gateway(lab, s3, monkeypatch, request):
    lab.store = f"s3://lab/team/{re.sub(r'[^a-zA-Z0-9]', '-', request.node.name)}"
    lab.study(store=lab.store, interventions="zero")
    monkeypatch.setattr(buckets, "FIRST_PAUSE", 0.01)
    with Gateway(s3.endpoint, lab.store.removeprefix("s3://lab/") + "/") as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.endpoint)
        yield gateway


def test_a_policy_for_one_folder_is_enough(lab, gateway):
    assert [lab.run(), lab.run(interventions="mean", store=lab.store)] == [(2, 0), (2, 0)]
    for command in (["compact"], ["clean"], ["diff", "study"], ["remove", "study", "--yes"]):
        assert lab.cli(*command, "--store", lab.store).status == 0
    assert gateway.denied == []


@pytest.mark.parametrize("fault", [(500, "InternalError"), (503, "SlowDown")])
def test_a_first_fault_of_the_server_is_not_final(lab, gateway, fault):
    gateway.faults += [fault, fault]
    assert lab.run() == (2, 0)
    assert gateway.faults == []


@pytest.mark.parametrize("fault", [(400, "InvalidArgument"), (501, "NotImplemented")])
def test_a_request_that_can_never_succeed_is_not_tried_again(lab, gateway, fault):
    lab.run()
    gateway.faults += [fault, fault]
    with pytest.raises(ConnectionError, match=fault[1]):
        lab.sql("FROM scores")
    assert gateway.faults == [fault]


def test_a_timeout_is_tried_again(lab, gateway):
    lab.run()
    gateway.faults.append((400, "RequestTimeout"))
    assert len(lab.sql("FROM scores")) == 2


def test_a_token_that_expires_is_read_again(lab, gateway):
    lab.run()
    gateway.faults.append((400, "ExpiredToken"))
    assert len(lab.sql("FROM scores")) == 2
    gateway.faults += [(400, "ExpiredToken")] * 2
    with pytest.raises(InputError, match=r"access is denied \(ExpiredToken\)"):
        lab.sql("FROM scores")


def test_the_heartbeat_outlives_an_expired_token(lab, gateway, monkeypatch, caplog):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_SECONDS", 0.01)
    place, beats = place_at(lab.store), []
    with heartbeat.beating(lambda: beats.append(place.write("beat", b"")), "the record"):
        gateway.faults += [(400, "ExpiredToken")] * 2
        eventually(lambda: "Cannot update the record" in caplog.text, 20)
        before = len(beats)
        assert eventually(lambda: len(beats) > before, 20)


def test_a_new_machine_fetches_files_side_by_side(lab, gateway, monkeypatch):
    lab.run(store=lab.store)
    monkeypatch.setenv("CIRCUITKIT_CACHE", str(lab.folder / "another machine"))
    gateway.gather("/results/", 4)
    assert len(lab.sql("FROM scores")) == 8
    assert gateway.gathered


def test_a_listing_of_several_pages(lab, gateway, monkeypatch):
    place, page = place_at(lab.store), buckets.Bucket._page
    for number in range(5):
        place.write(f"runs/{number}.json", b"{}")
    monkeypatch.setattr(buckets.Bucket, "_page", lambda *given, **named: page(*given, **named, MaxKeys=2))
    assert sorted(place.list("runs")) == [f"{number}.json" for number in range(5)]


@pytest.mark.parametrize("prefix", ["a//b", "/a", "a/./b", "a/../b"])
def test_a_prefix_that_servers_read_differently_is_refused(prefix):
    with pytest.raises(InputError, match="among its folders"):
        Store(f"s3://lab/{prefix}")
