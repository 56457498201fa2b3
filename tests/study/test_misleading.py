"""Scores that would mean nothing, and things that must not be compared."""

import re
from itertools import product

import numpy
import pytest

from circuitkit import InputError, Pipeline, Report
from circuitkit.report.words.judgements import BANDS
from tests.support.lab import HEADS, PROMPTS, read_csv
from tests.support.models import GPT2, pretrained

FOUND = {"discover": "eap", "edges": 60}


def swapped(row):
    other = {
        "clean": "corrupt",
        "corrupt": "clean",
        "correct_idx": "incorrect_idx",
        "incorrect_idx": "correct_idx",
    }
    return {key: row[other.get(key, key)] for key in row}


def rows_of(lab, circuit="eap-60"):
    return sorted({row["example"] for row in lab.sql("FROM examples WHERE circuit = ?", circuit)})


def test_a_positional_mean_of_the_example_alone(lab, telling):
    alone = {"task": "ioi", "n_examples": 32, "mean": {"group_by": "group"}}
    with pytest.raises(InputError, match=r"32 of 32 rows \(examples 0-31\) is over nothing but that prompt"):
        lab.plan(**alone, interventions=["patching", "mean-positional"])
    plan = lab.plan(**alone)
    assert plan.settings[0].interventions == ["patching", "zero", "mean"]
    assert "32 groups of `group` have under 5 prompts (0-ABB: 1, 0-BAB: 1" in plan.warnings[0]
    assert plan.warnings[1].endswith("It is left out.")
    lab.write("prompts.csv", telling[:1] * 6)
    with pytest.raises(InputError, match="nothing but that prompt"):
        lab.plan(interventions="mean-positional")
    assert Pipeline(lab.model, "ioi", "circuits/heads.json").evaluate(n_examples=1).ablation_score is None


def test_a_prompt_longer_than_all_others_is_named(lab, telling):
    lab.write(
        "prompts.csv",
        [*telling, telling[0] | {side: f"So {telling[0][side]}" for side in ("clean", "corrupt")}],
    )
    [warning] = [text for text in lab.plan(seed=0).warnings if "longest prompt" in text]
    assert "(example 24; line 26) has the longest prompt that means are taken over" in warning


def test_swapped_pairs_give_the_empty_circuit_a_half(lab, telling, caplog):
    lab.write("prompts.csv", [*telling, *map(swapped, telling)])
    lab.run()
    for row in lab.sql("FROM scores"):
        empty = 0 if row["intervention"] == "patching" else 0.5
        assert (row["empty_score"], row["above_empty"]) == pytest.approx(
            (empty, (row["faithfulness"] - empty) / (1 - empty)), abs=1e-4
        )
    assert "the empty circuit, which keeps nothing, has F = 0.50 under mean" in caplog.text
    assert "48 pairs also appear with their sides swapped" in caplog.text
    report = Report(lab.store)
    assert "keeping nothing scores 0.50. This circuit closes" in repr(report)
    assert "above empty" in report.latex()
    assert lab.sql("FROM variants") == []


def test_above_empty_is_on_the_empty_circuits_own_score(lab, telling):
    lab.write("circuits/nothing.json", {"edges": []})
    lab.run()
    f, above = lab.scores(), lab.scores("above_empty")
    for (circuit, how), value in above.items():
        assert value == pytest.approx(
            (f[circuit, how] - f["nothing", how]) / (1 - f["nothing", how]), abs=1e-4
        )


def test_baselines_within_noise_get_no_verdict(lab, caplog):
    lab.run()
    scores = lab.sql("FROM scores")
    assert {(row["ci_high"], row["status"], row["band"]) for row in scores} == {(numpy.inf, "noisy", None)}
    assert {row["verdict"] for row in lab.sql("FROM pillars")} == {None}
    assert Pipeline(lab.model, "prompts.csv", "circuits/heads.json", "other").evaluate().verdict is None
    report = Report(lab.store)
    for text in (repr(report), report.markdown(), report.latex(), report._repr_html_(), caplog.text):
        assert scores[0]["why_no_band"] in text
        assert not any(word in text for word in ("faithful?", "poor", "fragile", "strong?", "low?"))


def test_a_model_that_prefers_the_incorrect_answer_is_named(lab, telling, caplog):
    lab.run(interventions="patching")
    assert caplog.text == ""
    lab.run(task={"path": "prompts.csv", "columns": {"correct": "incorrect_idx", "incorrect": "correct_idx"}})
    assert "the model prefers the incorrect answer" in caplog.text
    assert "GPT-2's on Pythia" in caplog.text


def test_the_headline_has_the_scores_and_a_pair_has_the_verdict(lab, telling):
    lab.write("most.json", {"removed": ["a1.h0"]})
    lab.run(circuits="most.json", interventions=["patching", "mean"])
    [row], report = lab.sql("FROM pillars"), Report(lab.store)
    [headline] = re.findall("<h1>(.*)</h1>", report._repr_html_())
    assert "the circuit most (11 heads and 3 MLPs) keeps" in headline
    assert all(f"{row[side]:.0%}" in headline for side in ("patching_score", "ablation_score"))
    assert row["verdict"] not in headline
    assert re.search(
        rf"most +mean +{row['patching_score']:.2f} +{row['ablation_score']:.2f} +24 +{row['verdict']}",
        repr(report),
    )


def test_only_like_is_compared_with_like(lab, telling):
    study = lab.study(n_examples=12, split={"shuffle": False})
    assert lab.cli("discover", study, "--method", "eap", "--edges", 60, "--out", "same.json").status == 0
    keys = {"circuits": [FOUND, {"path": "same.json", "held_out": False}], "interventions": ["zero", "mean"]}
    keys["split"] = {"shuffle": False}
    lab.run(**keys)
    mean, zero = lab.sql("FROM compare('eap-60', 'same')")
    assert (zero["difference"], zero["n_examples"]) == (pytest.approx(0, abs=1e-5), 12)
    assert (mean["difference"], mean["faithfulness_a"], mean["ci_low"]) == (None,) * 3
    assert "held_out: true" in mean["note"]
    report = Report(lab.store)
    assert all(text in repr(report) for text in ("12 examples", "24 examples"))
    assert "zero (n = 24)" in report._repr_html_()
    lab.run(**keys | {"circuits": [FOUND, "same.json"]}, held_out=True)
    assert rows_of(lab, "same") == rows_of(lab) == list(range(12, 24))
    assert [row["difference"] for row in lab.sql("FROM compare('eap-60', 'same')")] == [0, 0]


def test_splits(lab, telling):
    def split(**keys):
        plan = lab.plan(circuits=[FOUND], **keys)
        [found] = plan.discoveries
        return [e.row for e in found.examples], [e.row for e in found.scored_on.examples], plan.warnings

    lab.write(
        "prompts.csv",
        [
            row | {"region": "EW"[n >= 12], "part": ("Train", "test")[n % 3 > 0]}
            for n, row in enumerate(telling)
        ],
    )
    first, same, other = (split(seed=seed) for seed in (1, 1, 2))
    assert {row < 12 for row in first[0]} == {row < 12 for row in first[1]} == {True, False}
    assert split(split={"shuffle": False}) == (list(range(12)), list(range(12, 24)), [])
    assert first == same != other
    assert (sorted(first[0] + first[1]), first[2]) == (list(range(24)), [])
    assert split(split={"column": "part"}) == (list(range(0, 24, 3)), [n for n in range(24) if n % 3], [])
    lab.write("prompts.csv", [*telling[:6], *map(swapped, telling[:2]), *telling[6:10]])
    assert split(split={"shuffle": False})[1] == [8, 9, 10, 11]
    pairs = [row | {"corrupt": f"{row['corrupt']} {n}"} for n, row in enumerate(telling)]
    lab.write("prompts.csv", [*pairs, *map(swapped, pairs), *pairs])
    assert sorted(row for rows in split()[:2] for row in rows) == list(range(72))


@pytest.mark.parametrize("seed", range(3))
def test_a_row_keeps_its_side_as_the_file_grows(lab, telling_rows, seed):
    def sides(rows):
        lab.write("prompts.csv", rows)
        [found] = lab.plan(circuits=[FOUND], seed=seed).discoveries
        return [{example.clean for example in side.examples} for side in (found, found.scored_on)]

    before, after = sides(telling_rows[:40]), sides(telling_rows[::-1])
    assert all(old < new for old, new in zip(before, after, strict=True))
    assert 48 <= len(after[0]) == 128 - len(after[1]) <= 80


def test_a_graph_with_no_size_has_curves_and_no_score(lab, telling):
    lab.run(circuits=[{"discover": "eap"}], curves=True, interventions="patching")
    assert lab.sql("FROM scores") == []
    assert len(lab.sql("FROM curves")) == 20
    assert "has scores and marks no circuit" in repr(Report(lab.store))
    assert 'data-plot="curves-signed-patching"' in Report(lab.store)._repr_html_()


def test_two_study_files_with_one_stem(lab):
    lab.run(interventions="zero")
    lab.write("b/heads.json", HEADS)
    other = (
        f"model: {lab.model}\ntask: ../prompts.csv\ncircuits: heads.json\nstore: ../results\ninterventions: "
        "zero\n"
    )
    refused = lab.cli("run", lab.write("b/study.yaml", other))
    assert (refused.status, "whose scores this one would hide" in refused.err) == (2, True)
    assert lab.cli("run", lab.write("b/study.yaml", f"{other}name: b")).status == 0
    counted = lab.cli(
        "sql", "SELECT count(DISTINCT study) FROM scores", "--store", "b/study.yaml", "--format", "csv"
    )
    assert counted.out.split()[-1] == "2"


def test_a_warning_lists_every_row_once(lab):
    rows = [
        row | {"correct": row["correct"].strip()} if n in (0, 1, 2, 6) else row
        for n, row in enumerate(read_csv(PROMPTS))
    ]
    lab.write("prompts.csv", rows)
    [warning] = [text for text in lab.plan(circuits=["circuits", FOUND]).warnings if "leading space" in text]
    assert "4 of 8 rows (examples 0-2, 6; lines 2-4, 8)" in warning


@pretrained
def test_a_circuit_that_only_tracks_the_answers_lengths_is_not_judged(lab, caplog):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Russia": "Moscow"}
    others = {"Burkina Faso": "Ouagadougou", "Madagascar": "Antananarivo", "Honduras": "Tegucigalpa"}
    others |= {"Malaysia": "Kuala Lumpur", "Iceland": "Reykjavik", "Argentina": "Buenos Aires"}
    prompt = "The capital of {} is the city of".format
    rows = [
        {"clean": prompt(a), "corrupt": prompt(b), "correct": f" {x}", "incorrect": f" {y}"}
        for (a, x), (b, y) in product(capitals.items(), others.items())
    ]
    lab.write("prompts.csv", rows)
    lab.write("lone.json", {"nodes": ["a0.h0"]})
    lab.write("whole.json", {"removed": []})
    task = {"path": "prompts.csv", "metric": "answer_logprob_diff", "align": True}
    lab.run(model=GPT2, task=task, circuits=["lone.json", "whole.json"], interventions=["patching", "mean"])
    assert lab.scores()["lone", "mean"] > 0.5
    assert (lab.scores("band")["lone", "mean"], lab.sql("FROM pillars")[0]["verdict"]) == (None, None)
    assert "track the answers' lengths in tokens (r = " in caplog.text and "swapped" not in caplog.text
    lone = Report(lab.store, circuits=["lone"])
    lone.save_html("page.html")
    cell = re.search(r"<p>.*is not judged under mean.*", (lab.folder / "page.html").read_text())[0]
    for text in (repr(lone), lone.markdown(), lone.latex(), cell):
        assert "cannot be told from the empty circuit" in text
        assert not re.search(r"\b(strong|moderate|faithful|fragile|poor)\b", text.replace(BANDS, ""))
    assert "faithful" in Report(lab.store, circuits=["whole"]).markdown()
