"""Repeated rows, and what stands in the place of an F that means nothing."""

import re

import numpy
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from circuitkit import Pipeline, Report
from tests.support.lab import PROMPTS, read_csv
from tests.support.models import gpt2_tokenizer
from tests.support.statistics import picked, ratio_with_interval

INTERVALS = {
    "scores": "ci_low, ci_high, change_low, change_high, band",
    "scores_by('side')": "ci_low, ci_high, band",
    "comparisons": "ci_low, ci_high",
    "knockouts": "ci_low, ci_high",
    "maps": "ci_low, ci_high, change_low, change_high",
    "audit": "ci_low, ci_high, p_value, outcome",
}


def test_repeating_every_row_changes_no_interval(lab, telling):
    def intervals(rows):
        lab.write("prompts.csv", rows)
        keys = {"knockouts": True, "maps": "mlps", "audit": ["equivalence", "independence"]}
        lab.run(interventions=["patching", "mean"], **keys)
        return [
            row
            for view, columns in INTERVALS.items()
            for row in lab.sql(f"SELECT {columns} FROM (FROM {view} ORDER BY ALL)")
        ]

    once = intervals(telling)
    thrice = intervals([row | {"id": f"{copy}-{n}"} for copy in range(3) for n, row in enumerate(telling)])
    assert thrice == [pytest.approx(row, abs=1e-3) for row in once]
    assert {picked(row, "n_examples", "n_distinct") for row in lab.sql("FROM scores")} == {(72, 24)}
    assert {row["n_distinct"] for row in lab.sql("FROM history")} == {24}


def test_copies_count_in_the_mean_and_as_one_in_the_interval(lab, telling):
    counts = numpy.array([1 + n % 3 for n in range(24)])
    lab.write("prompts.csv", [row for row, count in zip(telling, counts, strict=True) for _ in range(count)])
    lab.run(circuits="circuits/heads.json", interventions="patching")
    rows = lab.sql("FROM examples")
    clean, corrupt, circuit = (
        counts * [rows[n][name] for n in counts.cumsum() - 1]
        for name in ("y_clean", "y_corrupt", "y_circuit")
    )
    [score], expected = lab.sql("FROM scores"), ratio_with_interval(circuit - corrupt, clean - corrupt)
    assert picked(score, "faithfulness", "ci_low", "ci_high") == pytest.approx(expected, abs=1e-4)
    changes = ratio_with_interval(circuit - clean, counts)
    assert picked(score, "change", "change_low", "change_high") == pytest.approx(changes, abs=1e-4)
    assert Pipeline(lab.model, "prompts.csv").score("circuits/heads.json") == pytest.approx(
        expected, abs=1e-4
    )

    [path] = (lab.store / "prompts").iterdir()
    path.unlink()
    assert "needs it to tell which rows are repeated" in lab.cli("sql", "FROM scores").err


def test_under_denoising_the_change_is_from_the_corrupt_run(lab, telling):
    lab.run(circuits="circuits/heads.json", interventions="denoising")
    gains = [row["y_circuit"] - row["y_corrupt"] for row in lab.sql("FROM examples")]
    expected = (numpy.mean(gains), *stats.ttest_1samp(gains, 0).confidence_interval())
    [score] = lab.sql("FROM scores")
    assert picked(score, "change", "change_low", "change_high") == pytest.approx(expected, abs=1e-4)
    assert (score["band"], "denoising" in score["why_no_band"]) == (None, True)


def test_a_map_on_noise_shows_the_change(lab):
    lab.run(circuits=[], maps="mlps")
    cells = lab.sql("FROM maps")
    assert {picked(cell, "status", "effect") for cell in cells} == {("noisy", None)}
    report = Report(lab.store)
    for text in (repr(report), report._repr_html_()):
        assert "the change in the metric, and no share" in text and cells[0]["why_no_effect"] in text
        assert not re.search("behaviour (destroyed|restored)", text)


def test_a_kl_with_no_corrupt_run_to_compare_is_not_shown_as_zero(lab):
    lab.write("prompts.csv", [row | {"corrupt": row["clean"]} for row in read_csv(PROMPTS)])
    lab.write("most.json", {"removed": ["a2.h0"]})
    lab.run(task={"path": "prompts.csv", "metric": "kl"}, circuits="most.json", interventions="zero")
    [score], report = lab.sql("FROM scores"), Report(lab.store)
    assert picked(score, "status", "faithfulness") == ("degenerate", 0)
    assert 0 < score["change"] < 0.1
    for text in (repr(report), report.markdown(), report.latex()):
        assert f"+{score['change']:.2g}" in text and "no F" in text and "score the same" in text


def test_the_run_says_if_the_model_would_do_the_task_without_bos(lab, caplog):
    lab.run(circuits=[], interventions="zero")
    assert "It does not do the task without BOS either." in caplog.text
    model, rows = AutoModelForCausalLM.from_pretrained(lab.model), []
    for word in ("Tom", "Amy", "Ben", "Eve", "Sam"):
        logits = model(torch.tensor([gpt2_tokenizer().encode(word)])).logits[0, -1]
        answers = {"correct_idx": int(logits.argmax()), "incorrect_idx": int(logits.argmin())}
        rows.append({"clean": word, "corrupt": "It", **answers})
    lab.write("prompts.csv", rows)
    lab.run()
    assert re.search("Without BOS it does the task: .* top token on 100% .*`prepend_bos: false`", caplog.text)
    lab.run()
    assert lab.record["device"] == "none" and "Without BOS" in lab.record["warnings"][-1]
