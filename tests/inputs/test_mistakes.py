"""The mistakes that spoil a score silently in other tools."""

import shutil

import pytest
from tokenizers import Tokenizer, processors

from tests.support.lab import PROMPTS, read_csv

BOS, MARY, BARE_MARY = 50256, 5335, 24119
ROW = {
    "clean": "John gave a drink to",
    "corrupt": "Tom gave a drink to",
    "correct": " Mary",
    "incorrect": " John",
}


def planned(lab, *rows, **keys):
    lab.write("prompts.csv", [ROW | row for row in rows])
    plan = lab.plan(interventions="zero", **keys)
    return plan.settings[0].examples[0], plan.warnings


def test_a_missing_space_is_added_and_said_once(lab):
    example, [warning] = planned(lab, {"correct": "Mary"}, {"incorrect": "John"}, {})
    assert example.correct == (MARY,)
    assert "2 of 3 rows (examples 0-1; lines 2-3) have an answer with no leading space" in warning


def test_literal_answers_stay_as_typed(lab):
    example, warnings = planned(
        lab, {"correct": "Mary"}, task={"path": "prompts.csv", "literal_answers": True}
    )
    assert (example.correct, warnings) == ((BARE_MARY,), [])


def test_digits_continue_digits(lab):
    example, warnings = planned(
        lab, {"clean": "In 17", "corrupt": "In 18", "correct": "05", "incorrect": "50"}
    )
    assert (example.correct, warnings) == ((2713,), [])
    assert planned(lab, {"correct": "05"})[0].correct == (8870,)


def test_a_prompts_last_space_moves_to_the_answer(lab):
    example, [warning] = planned(
        lab, {"clean": "A to ", "corrupt": "B to ", "correct": "Mary", "incorrect": "John"}
    )
    assert (len(example.clean), example.correct) == (3, (MARY,))
    assert "ends in a space, which is moved" in warning


def test_a_named_metric_scores_the_first_of_several_tokens(lab):
    task = {"path": "prompts.csv", "metric": "logit_diff"}
    example, [warning] = planned(lab, {"correct": " Mary Ann"}, {}, task=task)
    assert example.correct == (MARY,)
    assert "1 of 2 rows (example 0; line 2) has an answer of several tokens" in warning


def test_a_typed_bos_is_not_doubled(lab):
    typed = {side: "<|endoftext|>" + ROW[side] for side in ("clean", "corrupt")}
    assert planned(lab, typed) == planned(lab, {})
    assert planned(lab, {})[0].clean.count(BOS) == 1
    assert BOS not in planned(lab, {}, model={"name": str(lab.model), "prepend_bos": False})[0].clean


def test_a_tokenizer_that_adds_bos_pads_left_and_truncates_changes_nothing(lab):
    lab.run()
    expected, folder = lab.values(), shutil.copytree(lab.model, lab.folder / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("B $A", special_tokens=[("B", BOS)])
    tokenizer.enable_padding(direction="left", pad_id=BOS, length=40)
    tokenizer.enable_truncation(5)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "padding_side": "left", "bos_token": "<|endoftext|>"}
    lab.write("model/tokenizer_config.json", settings | {"eos_token": "<|endoftext|>"})
    assert lab.run(model="model") == (8, 0)
    assert lab.values() == expected


def test_patching_scores_the_equal_pairs_against_their_own_baselines(lab, caplog):
    rows = read_csv(PROMPTS)
    rows[2]["corrupt"] += " them"
    lab.write("prompts.csv", rows)
    task = {"path": "prompts.csv", "align": False}
    lab.run(task=task, circuits="circuits/heads.json", interventions=["patching", "zero"])
    assert "1 of 8 pairs are left out" in lab.cli("report", "--format", "latex").out
    patching, zero = lab.sql("FROM scores")
    assert (patching["n_examples"], zero["n_examples"]) == (7, 8)
    assert "1 of 8 rows (example 2; line 4) differs in token length" in caplog.text
    assert 2 not in {row["example"] for row in lab.sql("FROM examples WHERE intervention = 'patching'")}
    lab.write("prompts.csv", rows[:2] + rows[3:])
    lab.run()
    alone = lab.sql("FROM scores")[0]
    for column in ("y_clean", "y_corrupt", "faithfulness"):
        assert patching[column] == pytest.approx(alone[column], abs=1e-4)


def test_ablations_need_no_equal_pair(lab):
    lab.write(
        "prompts.csv", [ROW | {"corrupt": "Hello"}, ROW | {"clean": "Bob gave a ball to", "corrupt": "Hi"}]
    )
    assert lab.run(interventions=["zero", "mean", "mean-positional"]) == (6, 0)
