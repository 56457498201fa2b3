"""`diff`, and what a changed task costs."""

import json
import random

import numpy
import pytest
from scipy import stats

from benchmarks.synthetic import write_store
from circuitkit import Report
from circuitkit.engine.scoring import Scoring
from circuitkit.steps import record
from circuitkit.store import manifests
from tests.support.lab import HEADS, query
from tests.support.models import gpt2_tokenizer, save_model

BOTH = {"interventions": ["patching", "mean"]}


def diff(lab, *arguments):
    outcome = lab.cli("diff", *(arguments or ["study.yaml"]), "--format", "json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def causes(lab, **keys):
    lab.run(**BOTH | keys)
    return {(row["circuit"], row["intervention"]): row["cause"] or row["kind"] for row in diff(lab)}


def test_each_cause(lab, telling, monkeypatch):
    def everywhere(cause, mean=None):
        return {
            (c, how): mean if how == "mean" and mean else cause
            for c in ("edges", "heads")
            for how in BOTH["interventions"]
        }

    lab.run(**BOTH)
    first = lab.record["run_id"]
    assert "one finished run" in lab.cli("diff", "study").err
    assert causes(lab) == {}
    lab.write("circuits/heads.json", {"nodes": HEADS["nodes"][1:]})
    assert causes(lab) == {("heads", "patching"): "circuit", ("heads", "mean"): "circuit"}
    assert {row["cause"] for row in diff(lab, "study", first, lab.record["run_id"])} == {"circuit"}
    keys = {"mean": {"over": "corrupt"}}
    assert causes(lab, **keys) == {("edges", "mean"): "mean", ("heads", "mean"): "mean"}
    keys["n_examples"] = 20
    assert causes(lab, **keys) == everywhere("prompts", mean="prompts, mean")
    assert {row["ci_low"] for row in diff(lab)} == {None}
    keys["task"] = {"path": "prompts.csv", "metric": "kl"}
    assert set(causes(lab, **keys).values()) == {"metric"}
    keys["model"] = str(save_model(lab.folder / "other", seed=3, tokenizer=gpt2_tokenizer()))
    assert causes(lab, **keys) == everywhere("model")
    monkeypatch.setattr("circuitkit.study.keys.ENGINE_VERSION", 99)
    monkeypatch.setitem(record._versions(), "engine", "99")
    monkeypatch.setattr(Scoring, "values", lambda self, real=Scoring.values: real(self) * 1.01)
    assert causes(lab, **keys) == everywhere("engine")
    (lab.folder / "circuits/edges.json").rename(lab.folder / "circuits/new.json")
    assert causes(lab, **keys) == {
        (c, how): k for c, k in [("new", "added"), ("edges", "removed")] for how in BOTH["interventions"]
    }


def test_the_interval_of_a_change_covers_it(tmp_path):
    """With other baselines on the same examples, as after a change of model."""
    rng, shape, runs = numpy.random.default_rng(0), (1000, 128), []
    gaps, noise = rng.gamma(4, 0.75, shape), rng.normal(size=shape)
    for night, share in enumerate((0.7, 0.6)):
        corrupt, gap = rng.normal(size=shape), gaps * (1 + night) + rng.normal(0, 0.5, shape)
        circuit = corrupt + share * gap + noise + rng.normal(0, 0.5, shape)
        runs.append(
            write_store(
                tmp_path, [{"key": f"{night}-{n}"} for n in range(1000)], corrupt + gap, corrupt, circuit
            )
        )
    from circuitkit.store.store import read, rows

    found = read(str(tmp_path), lambda database: rows(database, "FROM _diff($1, $2)", *runs), runs)
    covered = sum(row["ci_low"] <= -0.1 <= row["ci_high"] for row in found)
    assert len(found) == 1000
    assert stats.binomtest(covered, 1000, 0.95).pvalue > 0.01


def test_a_changed_task_computes_only_its_new_rows(lab, telling_rows, monkeypatch):
    scored, real = [], Scoring.__init__

    def counted(self, model, metric, work):
        scored.append(len(work.examples) * len(work.circuits))
        real(self, model, metric, work)

    monkeypatch.setattr(Scoring, "__init__", counted)
    lab.write("fixed.csv", telling_rows[:9])
    lab.write("circuits/heads.json", {"nodes": [*HEADS["nodes"], "a0.h0@S1"]})

    def cost(rows, **keys):
        """For one circuit and intervention. The values must be those of a run from nothing."""
        lab.write("prompts.csv", rows)
        scored.clear()
        lab.run(**{"mean": {"path": "fixed.csv"}} | keys)
        counted, values = lab.sql("FROM runs")[-1]["examples_computed"], lab.values()
        assert counted <= sum(scored) <= counted * 3 / 2  # the empty circuit is scored too
        lab.run(fresh=True, **{"mean": {"path": "fixed.csv"}, "store": "check"} | keys)
        assert values == pytest.approx(
            [row["y_circuit"] for row in query("check", "FROM examples")], abs=1e-5
        )
        return counted / 8

    assert cost(telling_rows, n_examples=64) == 64
    assert cost(telling_rows) == 64
    shuffled = random.Random(0).sample(telling_rows, 70)
    assert cost([*shuffled, shuffled[0]]) == 0
    assert cost([shuffled[0] | {"pos_S1": 2}, *shuffled[1:]]) == 0.5
    assert cost(shuffled[:20], mean={"over": "clean"}) == 10


def test_a_new_group_leaves_the_other_groups_means_as_they_were(lab, telling):
    for n in (16, 24):
        lab.write("prompts.csv", [row | {"side": i // 8} for i, row in enumerate(telling[:n])])
        lab.run(mean={"group_by": "side"}, interventions="mean-positional")
    assert lab.record["examples_computed"] == 2 * 8


def test_a_manifest_stores_what_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(manifests, "MAX_SOURCES", 3)
    rng, values = numpy.random.default_rng(0), numpy.zeros((40, 2))
    results = [{"key": f"{n}", "circuit": f"c{n}"} for n in range(40)]
    expected = {}
    for night in range(8):
        for at in rng.choice(40, 2, replace=False):
            results.pop(at)
            results.insert(rng.integers(40), {"key": f"{night}-{at}", "circuit": f"n{night}-{at}"})
        expected[write_store(tmp_path, results, 1.0, 0.0, values)] = [row["circuit"] for row in results]
    history = query(tmp_path, "FROM history")
    assert {run: [row["circuit"] for row in history if row["run_id"] == run] for run in expected} == expected
    [written] = query(tmp_path, f"SELECT count(key) AS n FROM '{tmp_path}/manifests/*.parquet'")
    assert written["n"] < 40 + 7 * 5


def test_a_chat_template_and_a_means_grouping_are_causes(lab, telling):
    model = save_model(lab.folder / "chat", tokenizer=gpt2_tokenizer())
    lab.write("means.csv", telling)
    keys = {"model": {"name": "chat", "chat": True}, "mean": {"path": "means.csv", "group_by": "side"}}
    (model / "chat_template.jinja").write_text("Q: {{ messages[0].content }}\\nA:")
    lab.run(**BOTH | keys)
    (model / "chat_template.jinja").write_text("Question: {{ messages[0].content }}\\nA:")
    assert list(causes(lab, **keys).values()) == ["template"] * 4
    lab.write("prompts.csv", [row | {"side": "a"} for row in telling])
    assert causes(lab, **keys) == {("edges", "mean"): "mean", ("heads", "mean"): "mean"}
    assert set(causes(lab, **keys, degenerate_below=100).values()) == {"degenerate_below"}


def test_a_change_in_the_tests_alone_is_listed(lab, telling):
    keys = {"circuits": "circuits/heads.json", "interventions": "patching"}
    lab.run(**keys)
    keys |= {"audit": "necessity", "controls": {"random": 3}}
    lab.run(**keys)
    [before] = lab.sql("FROM audit")
    assert {(row["kind"], row["test"]) for row in diff(lab)} == {
        ("added", "necessity"),
        ("added", "controls"),
    }
    assert diff(lab)[0]["outcome_after"] == before["outcome"]
    lab.run()
    assert diff(lab) == []
    means = [lab.sql("FROM controls")[0]["random_mean"]]
    lab.run(**keys, seed=1)
    means.append(lab.sql("FROM controls")[0]["random_mean"])
    [row] = [row for row in diff(lab) if row["detail"] == "random_mean"]
    assert (row["before"], row["after"], row["cause"]) == (*means, "seed")

    keys |= {"audit": "robustness", "robustness": "other.csv"}
    lab.write("circuits/heads.json", {"removed": ["a2.h0"]})
    for rows in (telling[:12], telling[12:]):
        lab.write("other.csv", rows)
        lab.run(**keys)
    assert {(row["test"], row["cause"]) for row in diff(lab)} == {("robustness", "prompts")}
    Report(lab.store).save_html("page.html")
    assert "<span>robustness</span>" in (lab.folder / "page.html").read_text()
