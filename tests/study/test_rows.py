"""Which rows a score rests on: aligned pairs, held-out rows, and other tasks."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from circuitkit import Graph, InputError, Pipeline, Report
from tests.support.lab import HEADS, PROMPTS, read_csv
from tests.support.statistics import picked

FIRST_ROWS, HELD_OUT = {"shuffle": False}, set(range(12, 24))


def scored_rows(lab, circuit="%"):
    return {row["example"] for row in lab.sql("FROM examples WHERE circuit LIKE ?", circuit)}


@pytest.fixture
def unequal(lab, telling):
    rows = [row | {"corrupt": "So " * (n % 3 == 0) + row["corrupt"]} for n, row in enumerate(telling)]
    lab.write("prompts.csv", rows)
    return rows


def test_aligned_pairs_are_patched_and_discovered_on(lab, unequal, caplog):
    keys = {"circuits": ["circuits/heads.json", {"discover": "eap", "nodes": 5}], "interventions": "patching"}
    keys |= {"controls": {"random": 0}, "split": {"shuffle": False}}
    lab.run(**keys, task={"path": "prompts.csv", "align": False})
    assert "differ in token length, so with `task.align: false`" in caplog.text
    equal = {row["example"]: row["y_circuit"] for row in lab.sql("FROM examples WHERE circuit = 'heads'")}
    caplog.clear()
    lab.run(**keys)
    assert "differ in token length" not in caplog.text
    assert [picked(row, "n_examples") for row in lab.sql("FROM scores")] == [(24,), (12,)]
    assert "(12 pairs)" in lab.sql("FROM scores")[1]["found"]
    assert {n: value for n, value in enumerate(lab.values("circuit = 'heads'")) if n % 3} == equal
    for row in lab.sql("FROM controls"):
        assert picked(row, "empty_score", "full_score") == pytest.approx((0, 1), abs=1e-4)


def test_a_verdict_rests_on_the_same_examples_on_both_sides(lab, unequal):
    lab.write("most.json", {"removed": ["a2.h0"]})
    keys = {"circuits": "most.json", "interventions": ["patching", "zero"]}
    lab.run(**keys, task={"path": "prompts.csv", "align": False})
    [mixed], said = lab.sql("FROM pillars"), repr(Report(lab.store))
    assert lab.scores("n_examples") == {("most", "patching"): 16, ("most", "zero"): 24}
    lab.write("prompts.csv", [row for n, row in enumerate(unequal) if n % 3])
    lab.run()
    assert lab.sql("FROM pillars") == [pytest.approx(mixed, abs=1e-5)]
    assert re.search(rf"most +zero +{mixed['patching_score']:.2f} +{mixed['ablation_score']:.2f} +16 ", said)


def test_positional_means_over_mixed_lengths(lab, telling):
    longer = [
        row | {side: "Then, " * (n % 2) + row[side] for side in ("clean", "corrupt")}
        for n, row in enumerate(telling)
    ]
    lab.write("prompts.csv", longer)
    values = []
    for mean in ({}, {"align": "start"}, {"group_by": "side"}):
        assert lab.run(interventions="mean-positional", mean=mean) == (2, 0)
        values.append(lab.values())
    assert values[0] != pytest.approx(values[1], abs=1e-3)
    by_length = {"group_by": "side", "align": "start"}  # each group has one length
    assert lab.run(interventions="mean-positional", mean=by_length) == (0, 2)
    assert "`mean.align` is not used" in str(lab.plan(interventions="mean", mean={"align": "end"}).warnings)


def test_a_graph_keeps_its_rows_out_through_operators(lab, telling):
    pipe, other = Pipeline(lab.model, "prompts.csv", quiet=True, split=FIRST_ROWS), Graph(**HEADS)
    found = pipe.discover("eap", nodes=6)
    pipe.discover("eap", nodes=3, n_examples=4)
    for graph in (found, found | other, other | found, other & found, other - found, found.top_n(2)):
        pipe.circuit = graph
        pipe.evaluate("patching")
        assert scored_rows(lab) == HELD_OUT
        pipe.score([other, graph])
        assert scored_rows(lab) == HELD_OUT
    pipe.score(other)
    assert scored_rows(lab) == set(range(24))


def test_a_graph_keeps_its_rows_out_through_files_and_the_store(lab, telling):
    pipe = Pipeline(lab.model, "prompts.csv", quiet=True, split=FIRST_ROWS)
    pipe.discover("eap", edges=40).to_json("ours.json")
    pipe.evaluate("patching")
    Graph.from_json("ours.json").to_json("theirs.json", format="eap-ig")
    assert lab.cli("export", "eap-40", "--store", "results", "--out", "stored.json").status == 0
    assert "Tom" not in (lab.folder / "ours.json").read_text()
    assert lab.cli("remove", "pipeline", "--yes").status == 0

    lab.write("prompts.csv", telling[::-1])
    files = ["ours.json", "theirs.json", "stored.json"]
    lab.run(
        circuits=[*files, "circuits/heads.json", {"path": "ours.json", "name": "all", "held_out": False}],
        interventions="patching",
    )
    assert [scored_rows(lab, name) for name in ("ours", "theirs", "stored")] == [set(range(12))] * 3
    assert scored_rows(lab, "heads") == scored_rows(lab, "all") == set(range(24))
    assert lab.scores("found")["ours", "patching"] == "found on 12 pairs, scored on other examples"
    assert lab.scores("found")["all", "patching"].endswith("examples that include those")
    assert (
        Pipeline(lab.model, "prompts.csv", "ours.json")
        .evaluate("patching", beside={"heads": "circuits/heads.json"})
        .edits["heads"]["patching"]["n_examples"]
        == 12
    )

    lab.write("prompts.csv", telling[:12])
    with pytest.raises(
        InputError, match=r"ours.json: the circuit was found on every pair .* `held_out: false`"
    ):
        lab.plan(circuits="ours.json")
    pipe.discover("eap", edges=40, n_examples=12)
    with pytest.raises(InputError, match="found on every pair"):
        pipe.evaluate()
    pipe.discover("eap", edges=40, held_out=False)
    assert pipe.evaluate("patching").scores["patching"]["n_examples"] == 12


def test_a_built_in_task_draws_other_rows(lab):
    study = lab.study(task="ioi", n_examples=6, circuits="found.json", interventions="patching")
    assert lab.cli("discover", study, "--method", "eap", "--nodes", 4, "--out", "found.json").status == 0
    lab.run()
    assert scored_rows(lab) == set(range(6, 12))


def test_a_search_has_seen_the_rows_of_its_start(lab, telling):
    start = Pipeline(lab.model, "prompts.csv", split=FIRST_ROWS).discover("eap", nodes=15, n_examples=16)
    start.to_json("start.json")
    plan = lab.plan(
        circuits={"discover": "shrink", "start": "start.json", "target": 0.5, "n_examples": 4},
        split=FIRST_ROWS,
    )
    assert [example.row for example in plan.discoveries[0].scored_on.examples] == list(range(16, 24))


def test_another_task_leaves_out_what_discovery_saw(lab, telling):
    keys = {"circuits": {"discover": "eap", "nodes": 14}, "interventions": "patching"}
    lab.write("seen.csv", telling[:12])
    with pytest.raises(InputError, match=r"seen.csv: a circuit of the study was found on every pair"):
        lab.plan(**keys, robustness="seen.csv", split=FIRST_ROWS)
    lab.run(**keys, robustness={"path": "prompts.csv", "name": "copy"})
    rows = {row["detail"]: row for row in lab.sql("FROM audit")}
    assert rows["copy"]["score"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("test", ["robustness", "generalization"])
def test_other_tasks_take_the_main_tasks_settings(lab, test):
    rows = [
        {"text": "é " + row["clean"], "corrupt": row["corrupt"]}
        | {side: row[side].strip() for side in ("correct", "incorrect")}
        for row in read_csv(PROMPTS)
    ]
    for name in ("prompts.csv", "copy.csv"):
        lab.write(name, lab.write(name, rows).read_text().encode("utf-16"))
    task = {"path": "prompts.csv", "literal_answers": True, "align": True, "metric": "answer_logprob_diff"}
    task |= {"encoding": "utf-16", "columns": {"clean": "text"}}
    lab.run(task=task, interventions="patching", **{test: "copy.csv"})
    assert [row["faithfulness"] for row in lab.sql("FROM variants WHERE role = ?", test)] == list(
        lab.scores().values()
    )
    plan = lab.plan(task=task, **{test: [{"path": "copy.csv", "literal_answers": False}, "greater-than"]})
    [[(own, _), (built_in, _)]] = (tests[test] for tests in plan.related.values())
    assert own.examples[0].correct != plan.settings[0].examples[0].correct
    assert (own.task.metric.name, built_in.task.metric.name) == ("answer_logprob_diff", "greater_than")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: {"n": len(rows), "pairs": rows},
        lambda rows: {"templates": [{"text": "a"}], "names": ["Tom"], "data": rows},
        lambda rows: {str(700 + n): row for n, row in enumerate(rows)},
        lambda rows: {"version": 1, "rows": {str(700 + n): row for n, row in enumerate(rows)}},
        lambda rows: {"data": {column: [row[column] for row in rows] for column in rows[0]}},
    ],
)
@pytest.mark.parametrize("count", [1, 8])
def test_json_as_people_save_it(lab, wrap, count):
    expected = lab.plan(n_examples=count, interventions="zero").settings[0].examples
    lab.write("rows.json", json.dumps(wrap(read_csv(PROMPTS)[:count]), indent=1))
    assert lab.plan(task="rows.json", interventions="zero").settings[0].examples == expected


def test_json_that_is_ambiguous_or_wrong_names_the_place(lab):
    rows = read_csv(PROMPTS)
    lab.write("rows.json", {"train": rows, "test": rows})
    with pytest.raises(InputError, match="rows under 'train' and 'test'"):
        lab.plan(task="rows.json")
    lab.write("rows.json", {"700": rows[0], "701": rows[1] | {"clean": ""}})
    with pytest.raises(InputError, match=r"example 1, id '701': `clean` is empty"):
        lab.plan()


def test_an_entry_can_rank_by_signed_scores(lab, telling):
    lab.write("graph.json", {"scores": {"m0": -3, "m1": 2, "m2": 1}})
    entries = [{"path": "graph.json", size: 1, "absolute": False} for size in ("nodes", "threshold")]
    found = [
        {"discover": "eap", "level": "node", "target": 0.5, "absolute": x, "name": str(x)}
        for x in (True, False)
    ]
    lab.run(circuits=[*entries, *found], interventions="patching")
    kept = {row["circuit"]: set(row["nodes"]) for row in lab.sql("FROM circuits")}
    assert (kept["graph-1"], kept["graph-threshold-1"]) == ({"m1"}, {"m1", "m2"})
    signed = [
        row["name"] for row in lab.sql("FROM attributions WHERE circuit LIKE 'False%' ORDER BY score DESC")
    ]
    assert kept["False-target-0.5"] == set(signed[: len(kept["False-target-0.5"])])
    assert sum('"size"' in path.read_text() for path in (lab.store / "graphs").iterdir()) == 2
    for entry in ({"path": "graph.json"}, {"discover": "acdc", "threshold": 1}):
        with pytest.raises(InputError, match="`absolute`"):
            lab.plan(circuits=[entry | {"absolute": False}])


def test_two_checkpoints_with_the_same_weights(lab):
    for name, factor in (("copy", 1), ("later", 1.01)):
        path = shutil.copytree(lab.model, lab.folder / name) / "model.safetensors"
        save_file({key: x * factor for key, x in load_file(path).items()}, path, {"step": name})
    lab.run(model=[str(lab.model), "copy", "later"], interventions="zero")
    [warning] = [text for text in lab.record["warnings"] if "weights are identical" in text]
    assert warning.startswith(f"{lab.model} and copy make the same predictions")
