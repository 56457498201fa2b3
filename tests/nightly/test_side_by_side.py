"""Two pieces of work on one store: the first is paused at a file operation while the second runs."""

import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

import psutil

from circuitkit import InputError, Store
from circuitkit.flows.executor import Submit
from circuitkit.flows.study import evaluate
from circuitkit.steps.run import new_run
from circuitkit.store import heartbeat, leases, merging, removal
from circuitkit.store.folder import Folder
from circuitkit.study.planning import make_plan
from circuitkit.study.request import open_study
from tests.support.actors import Actor, finish, take_turns
from tests.support.lab import query

SCORES = "SELECT circuit, intervention, round(y_circuit, 4) AS y FROM scores WHERE study = ? ORDER BY ALL"
KEYS = {"interventions": "zero"}


def run(store):
    evaluate(new_run(make_plan(open_study("study.yaml", store))), Submit(), quiet=True)


def remove(store, study="a"):
    removal.remove(Folder(store), removal.plan_removal(Folder(store), study))


def merge(store, source="laptop"):
    merging.merge(Folder(str(Path(source).absolute())), Folder(store, repair=True))


def at_each_operation(lab, monkeypatch, first, second=None, step=1):
    """Yields a copy of the store after each interleaving. With no `second`, the first is killed."""
    take_turns(monkeypatch)
    for moment in count(0, step):
        store = str(shutil.copytree(lab.store, lab.folder / f"copy-{moment}"))
        actors = [Actor(lambda store=store: first(store)).advance(moment)]
        if actors[0].done:
            assert moment > 5 and not actors[0].error
            return
        if second:
            actors.append(Actor(lambda store=store: second(store)).advance())
        else:
            actors[0].kill()
        finish(*actors)
        for actor in actors:
            if actor.error and not (
                isinstance(actor.error, InputError) and "in progress" in str(actor.error)
            ):
                assert "changed meanwhile" in str(actor.error), actor.error
        yield store


def test_a_run_that_starts_during_a_removal(lab, monkeypatch):
    lab.run(name="a", **KEYS)
    expected = lab.sql(SCORES, "a")
    lab.study(name="b", **KEYS)
    for store in at_each_operation(lab, monkeypatch, remove, run, step=3):
        assert query(store, SCORES, "b") == expected
        assert len(query(store, "FROM predictions WHERE study = 'b'")) == 8


def test_a_removal_during_a_merge(lab, monkeypatch):
    lab.run(name="b", store="laptop", **KEYS)
    lab.run(name="a", **KEYS)
    for store in at_each_operation(lab, monkeypatch, merge, remove, step=3):
        assert query(store, SCORES, "b") == query("laptop", SCORES, "b")


def test_a_removal_from_the_source_of_a_merge(lab, monkeypatch):
    lab.run(name="a", **KEYS)
    expected = lab.sql(SCORES, "a")
    for store in at_each_operation(
        lab, monkeypatch, lambda store: merge(f"{store}-merged", store), remove, 4
    ):
        runs, scores = query(f"{store}-merged", "FROM runs"), query(f"{store}-merged", SCORES, "a")
        assert scores == (expected if runs else [])


def test_a_query_during_a_removal(lab, monkeypatch):
    lab.run(name="a", **KEYS)
    seen, joined = [], "SELECT count(*) AS n FROM examples FULL JOIN prompts USING (example)"
    list(at_each_operation(lab, monkeypatch, lambda store: seen.append(query(store, joined)[0]["n"]), remove))
    assert set(seen) == {0, 16}


def test_a_compaction_while_a_run_reuses_rows(lab, telling, monkeypatch):
    lab.run(n_examples=8, interventions=["zero", "patching"])
    lab.run(n_examples=12, store="empty", **KEYS)
    for store in at_each_operation(lab, monkeypatch, run, lambda store: Store(store).compact(), step=5):
        assert query(store, SCORES, "study") == query("empty", SCORES, "study")
        assert query(store, "FROM runs")[-1]["examples_computed"] == 2 * 4


def test_a_study_that_is_merged_back_after_a_killed_removal(lab, monkeypatch):
    lab.run(name="a", **KEYS)
    lab.run()
    shutil.copytree(lab.store, "laptop")
    for store in at_each_operation(lab, monkeypatch, remove, step=2):
        assert len(query(store, "FROM runs")) in (0, 2)
        merge(store)
        assert query(store, "FROM history") == query("laptop", "FROM history")
        remove(store)
        assert query(store, "FROM runs") == [] == list(Folder(store).entries("results"))


def test_a_removal_that_was_held_up_deletes_no_more(lab, monkeypatch):
    """From another machine it looks dead after two minutes, and a run may have gone ahead."""
    lab.run(name="a", **KEYS)
    take_turns(monkeypatch)
    paused = Actor(lambda: remove(str(lab.store)))
    while list((lab.store / "runs").iterdir()):
        paused.advance(1)
    monkeypatch.setattr(leases.time, "time", lambda: time.time() + 61)
    assert "held up so long" in str(paused.advance().error)
    assert list((lab.store / "results").iterdir())


def test_a_run_does_not_wait_for_ever(lab, monkeypatch):
    monkeypatch.setattr(leases, "WAIT_SECONDS", 0)
    with leases.leased(Folder(str(lab.store)), "a clean-up", alone=True):
        outcome = lab.cli("run", "study.yaml")
    assert (outcome.status, "a clean-up (process" in outcome.err) == (1, True)


def test_who_is_alive():
    def alive(pid, seconds_ago, host=None):
        heard = (datetime.now(UTC) - timedelta(seconds=seconds_ago)).isoformat()
        return heartbeat.is_alive(heartbeat.signs_of_life() | {"pid": pid, "heartbeat": heard} | (host or {}))

    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        assert alive(process.pid, 0)
        assert not alive(process.pid, 60)  # it started after that heartbeat, so it is another process
        psutil.Process(process.pid).kill()
    assert not alive(process.pid, 0)
    assert [alive(process.pid, seconds, {"host": "another"}) for seconds in (100, 140)] == [True, False]
    container = {"pid_space": "another"}  # it has our host's name, and we cannot see its processes
    assert [alive(process.pid, seconds, container) for seconds in (100, 140)] == [True, False]


def test_clean_does_not_start_beside_a_run_in_another_container(lab):
    lab.run()
    elsewhere = heartbeat.signs_of_life() | {"pid": 2**22 + 1, "pid_space": "another"}
    Folder(str(lab.store)).write_json(
        "leases", "a" * 32, {"work": "a run", "alone": False, "study": "x"} | elsewhere
    )
    outcome = lab.cli("clean", "--store", "results")
    assert (outcome.status, "is in progress" in outcome.err) == (2, True)
