"""Memory as a cluster gives it: limits below the machine's, and running out."""

import random
from dataclasses import replace

import pytest
import torch

from circuitkit import InputError, machine
from circuitkit.backends.fast import trace
from circuitkit.backends.fast.components import FastMlp
from circuitkit.circuits.derived import without
from circuitkit.circuits.shape import members
from circuitkit.engine.session import Session
from circuitkit.engine.warm import BatchCache, evict
from circuitkit.files import MB
from circuitkit.metrics import functions
from circuitkit.models.memory import LIBRARIES, room_to_hold
from tests.support.circuits import random_graph
from tests.support.models import random_examples, tiny

CPU = torch.device("cpu")


@pytest.fixture
def session():
    evict()
    return Session(tiny("gpt2")[1], functions.logit_diff)


def circuits(session, count):
    rng = random.Random(0)
    return [
        random_graph(session.model.shape, "nodes", rng).fit(session.model.shape, 24) for _ in range(count)
    ]


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def limit(line, file, megabytes):
        (tmp_path / "own").write_text(f"3:cpu:/elsewhere\n{line}\n")
        (path := tmp_path / "groups" / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{megabytes * MB}\n" if megabytes else "max\n")

    monkeypatch.setattr(machine, "CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    return limit


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7/memory.max"),
        ("0::/", "memory.max"),
        ("9:memory:/slurm/uid_1/job_7/step_0", "memory/slurm/uid_1/job_7/memory.limit_in_bytes"),
    ],
)
def test_a_jobs_limit_is_what_is_planned_for(lab, cgroup, line, file):
    cgroup(line, "slurm/job_7/step_0/task_0/memory.max", None)
    cgroup(line, file, 800)
    assert room_to_hold(CPU, 0, None) == (800 * MB - LIBRARIES) // 2
    with pytest.raises(InputError, match="cpu has 800 MB"):
        lab.run()


def test_workers_share_the_limit(lab, cgroup):
    cgroup("0::/", "memory.max", 1800)
    refused = lab.cli("run", "study.yaml", "--workers", 2)
    assert (refused.status, "each of 2 workers has 900 MB" in refused.err) == (2, True)
    assert room_to_hold(CPU, 0, 900 * MB) == 150 * MB


def test_the_weights_take_from_the_room(session, cgroup):
    cgroup("0::/", "memory.max", 4600)
    assert [room_to_hold(CPU, taken * MB, None) // MB for taken in (0, 3000, 5000)] == [1150, 500, 0]
    model = tiny("gpt2")[0]
    assert session.model.n_bytes == sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("as_trials", [False, True])
def test_warm_batches_give_way_when_memory_runs_out(session, monkeypatch, as_trials):
    examples, [parent] = random_examples(), circuits(session, 1)
    trials = [without(parent, node) for node in members(parent.nodes)]
    options = {"parent": parent} if as_trials else {}
    expected, warm, real = session.score(examples, trials), BatchCache(10**8), FastMlp.output
    session.score(examples, trials, warm=warm, **options)

    def crowded(*arguments):
        if warm._kept:
            raise torch.OutOfMemoryError
        return real(*arguments)

    monkeypatch.setattr(FastMlp, "output", crowded)
    other = replace(examples[0], clean=examples[0].corrupt, corrupt=examples[0].clean)
    assert session.score([other], trials[:1]).shape == (1, 1)
    for _ in range(2):
        assert session.score(examples, trials, warm=warm, **options) == pytest.approx(expected)


def test_two_pipelines_share_one_room(session):
    first, examples = BatchCache(10**8), random_examples()
    session.score(examples, circuits(session, 1), warm=first)
    second = BatchCache(first.size * 3 // 2)
    session.score(examples, circuits(session, 1), warm=second)
    assert (first.size, second.size > 0, second.overflowed) == (0, True, False)


def test_a_warm_batch_forgets_old_circuits(session, monkeypatch):
    monkeypatch.setattr(trace, "MOST_KNOWN", 60, raising=False)
    examples, warm, many = random_examples(), BatchCache(10**8), circuits(session, 40)
    found = [session.score(examples, [circuit], warm=warm)[0] for circuit in many]
    assert found == [pytest.approx(row) for row in session.score(examples, many)]
    [(_, (_, batch))] = warm._kept.values()
    assert len(batch.shared.known) < 120
