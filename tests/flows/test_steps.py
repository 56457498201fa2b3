"""Jobs are plain data, resume in parts, and are tried again after a fault that can pass."""

import errno

import pytest
from pydantic import TypeAdapter

from circuitkit import progress
from circuitkit.engine import baselines as engine_baselines
from circuitkit.engine.means import MeanSums
from circuitkit.engine.session import Session
from circuitkit.flows.executor import Submit
from circuitkit.flows.study import evaluate
from circuitkit.steps import baselines, means
from circuitkit.steps.run import new_run
from circuitkit.store.places import Disk
from circuitkit.tasks import steps


def test_every_job_survives_json(lab, telling_rows):
    seen = set()

    class ThroughJson(Submit):
        def jobs(self, jobs):
            for job in jobs:
                # A circuit's units are arrays, which these have none of.
                adapter = TypeAdapter(list[type(job)], config={"arbitrary_types_allowed": True})
                seen.add(job.step)
                yield job, adapter.validate_json(adapter.dump_json([job]))[0].perform

    lab.write("prompts.csv", telling_rows[:12])
    lab.run(interventions="zero")
    lab.write("prompts.csv", telling_rows[:16])
    plan = lab.plan(
        circuits=["circuits", {"discover": "eap-ig", "target": 0.5}], interventions=["zero", "mean"]
    )
    evaluate(new_run(plan), ThroughJson(), quiet=True)
    assert seen == {"discover", "baselines", "means", "ablate"}
    sent = lab.values()
    lab.run(fresh=True)
    assert lab.values() == pytest.approx(sent, abs=1e-5)


@pytest.mark.parametrize(
    ("owner", "method"), [(engine_baselines, "predict"), (MeanSums, "add"), (Session, "attributions")]
)
def test_a_stopped_step_resumes_from_its_last_part(lab, telling_rows, monkeypatch, owner, method):
    lab.write("prompts.csv", telling_rows)
    keys = {"circuits": [{"discover": "eap", "edges": 50, "held_out": False}], "interventions": "mean"}
    lab.run(**keys)
    expected, sizes, real = lab.values(), [], getattr(owner, method)
    lab.store.rename("undisturbed")

    def counted(self, examples, *others):
        sizes.append(len(examples))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return real(self, examples, *others)

    monkeypatch.setattr(owner, method, counted)
    for step in (baselines, means):
        monkeypatch.setattr(step, "SAVE_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        lab.run()
    lab.run()
    assert sum(sizes) == 128 + sizes[1]
    assert lab.values() == expected


@pytest.mark.parametrize(("code", "attempts"), [(errno.EIO, 2), (errno.EACCES, 1)])
def test_a_task_is_tried_again_if_its_fault_can_pass(lab, monkeypatch, code, attempts):
    write, tried = Disk.write, []

    def faulty(self, name, content):
        if name.startswith("results/") and tried.append(name) is None and len(tried) == 1:
            raise OSError(code, "a fault of the disk")
        write(self, name, content)

    monkeypatch.setattr(Disk, "write", faulty)
    monkeypatch.setattr(steps.ablate, "retry_delay_seconds", 0)
    assert lab.cli("run", lab.study(interventions="zero")).status == 2 - attempts
    assert len(tried) == attempts


def test_a_log_gets_lines_with_the_time_left(monkeypatch, capsys):
    from tests.processes.conftest import eventually

    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    with progress.progress_bar("gpt2: circuits", 4):
        progress.advance(1)
        assert eventually(lambda: "25% done, about 0:00:0" in capsys.readouterr().err, 10)
