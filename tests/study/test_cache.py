"""A result is computed once, and never returned for other content."""

import shutil

import pytest

from tests.support.lab import EDGES, HEADS, PROMPTS, read_csv
from tests.support.models import save_model


def test_a_second_run_computes_nothing(lab):
    assert lab.run() == (8, 0)
    first = lab.sql("FROM examples")
    assert lab.run() == (0, 8)
    assert lab.sql("FROM examples") == first
    assert len(first) == 64
    assert len(lab.sql("FROM history")) == 16


def test_only_what_is_new_is_computed(lab):
    assert lab.run(interventions="patching") == (2, 0)
    baselines = {path: path.stat().st_mtime_ns for path in (lab.store / "baselines").iterdir()}
    lab.write("circuits/more.txt", "m0 m1")
    assert lab.run() == (1, 2)
    assert lab.run(interventions=["zero", "patching"]) == (3, 3)
    assert {path: path.stat().st_mtime_ns for path in (lab.store / "baselines").iterdir()} == baselines


def test_names_order_and_spelling_are_not_content(lab, tmp_path):
    lab.run()
    values = lab.values("circuit = 'heads'")
    lab.write("other/z.txt", "m2, L2H0, 1.3@end, (1, 2), MLP 0, A0.1")
    lab.write("other/a.json", {"edges": EDGES["edges"][-2::-1]})  # the edge left out is pruned anyway
    shutil.copytree(lab.model, tmp_path / "moved")
    (tmp_path / "prompts.csv").rename(tmp_path / "renamed.csv")
    assert lab.run(model="moved", task="renamed.csv", circuits="other") == (0, 8)
    assert lab.values("circuit = 'z'") == values


@pytest.mark.parametrize(
    ("column", "value"),
    [("clean", "When Anna and Mark went to the park, Anna gave a ball to"), ("incorrect", " Tom")],
)
def test_an_edited_prompt_is_computed_again(lab, column, value):
    lab.run()
    before, rows = lab.values("example = 0"), read_csv(PROMPTS)
    rows[0][column] = value
    lab.write("prompts.csv", rows)
    assert lab.run() == (8, 0)
    assert lab.values("example = 0") != before


def test_an_edited_circuit_or_position_is_computed_again(lab):
    lab.run()
    before = lab.values("circuit = 'heads'")
    lab.write("circuits/heads.json", {"nodes": [*HEADS["nodes"], "a0.h0@S1"]})
    assert lab.run() == (4, 4)
    assert lab.values("circuit = 'heads'") != before
    lab.write("prompts.csv", [row | {"pos_S1": 2} for row in read_csv(PROMPTS)])
    assert lab.run() == (4, 4)


@pytest.mark.parametrize(
    ("model", "keys", "computed"),
    [
        ({"process_weights": False}, {}, 2),
        ({"prepend_bos": False}, {}, 8),
        ({"dtype": "bfloat16"}, {}, 8),
        ({}, {"mean": {"over": "corrupt"}}, 4),
        ({}, {"mean": {"group_by": "template"}}, 4),
        ({}, {"n_examples": 5}, 8),
        ({}, {"task": {"path": "prompts.csv", "metric": "prob_diff"}}, 8),
    ],
)
def test_each_option_is_in_the_key_and_changes_values(lab, model, keys, computed):
    lab.run()
    before = lab.values()
    assert lab.run(model={"name": str(lab.model), **model}, **keys) == (computed, 8 - computed)
    assert lab.values() != before


def test_a_mean_set_from_a_file(lab):
    lab.run(mean={"over": "corrupt"})
    expected = lab.values()
    lab.write("others.csv", [{"clean": row["corrupt"]} for row in read_csv(PROMPTS)[::-1]])
    assert lab.run(mean={"path": "others.csv"}) == (0, 8)
    assert lab.values() == expected
    lab.write("others.csv", [{"clean": row["corrupt"]} for row in read_csv(PROMPTS)[1:]])
    assert lab.run() == (4, 4)


def test_new_weights_are_computed_again_with_a_warning(lab, caplog):
    save_model(lab.folder / "model", seed=1)
    lab.run(model="model")
    before = lab.values()
    save_model(lab.folder / "model", seed=2)
    assert lab.run() == (8, 0)
    assert lab.values() != before
    assert "has moved from revision" in caplog.text


def test_a_deleted_file_is_computed_again(lab):
    lab.run()
    before = lab.values()
    min((lab.store / "results").iterdir()).unlink()
    assert len(lab.sql("FROM scores")) == 6
    assert len(lab.sql("FROM failures")) == 2
    assert lab.run() == (2, 6)
    assert lab.values() == before


@pytest.mark.parametrize("kind", ["results", "baselines", "manifests", "prompts", "runs", "cache/means"])
@pytest.mark.parametrize("size", [0, 200])
def test_a_damaged_file_is_named_left_out_and_replaced(lab, kind, size):
    lab.run()
    rows = "FROM examples JOIN prompts USING (example) WHERE circuit <> 'more' ORDER BY ALL"
    before, path = lab.sql(rows), min((lab.store / kind).iterdir())
    path.write_bytes(path.read_bytes()[:size])
    asked = lab.cli("sql", "SELECT count(*) FROM scores")
    assert asked.status == (2 if kind == "manifests" else 0)
    assert path.name in asked.err or kind in ("baselines", "cache/means")
    lab.write("circuits/more.txt", "m0")
    assert lab.run() == ((6, 6) if kind == "results" else (4, 8))
    assert lab.sql(rows) == before
    assert [file.name.endswith(path.name) for file in (lab.store / "damaged").iterdir()] == [True]
