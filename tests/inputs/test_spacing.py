"""The space before an answer: by the text where it can tell, and else by the model."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from circuitkit import InputError
from circuitkit.prompts.spacing import takes_space
from tests.study.test_chat import SMOL, log_p
from tests.support.models import GPT2, pretrained

# Running text, with a bar where the prompt ends. A space after the bar is one that must be added.
TEXTS = [
    "gave a drink to| Mary",
    'French: "chien" - English: "|dog',
    'The word "chien"| means',
    'He said "hello|"',
    "French: 'chien' - English: '|dog",
    "The word 'chien'| means",
    "Je bois de l'|eau",
    "the dogs'| bowls",
    "It is John|'s",
    "He said \N{LEFT DOUBLE QUOTATION MARK}|Hello",
    "print(len(x|))",
    "x = [|1",
    "import os\nos.|path",
    "std::|vector",
    "my_|name",
    "Use `|pip",
    "He left.| Then",
    "Pets, e.g.| dogs",
    "Hello|,",
    "中国的首都是|北京",
    "中国的首都是\N{FULLWIDTH COLON}|Beijing",
    "English: Beijing, Chinese:| 北京",
    "대한민국의 수도는| 서울",
    "The Network Social Union (NS|U",
    "He works at NASA| HQ",
    "2+3=|5",
    "2 + 3 =| 5",
    "cat ->| chat",
    "well-|known",
    "It costs $|5",
    "It rose by 5%| in",
    "In 17|05",
    "from 1732 to 17|45",
    "1 2 3 4| 5",
    "Pi is 3.|14",
    "1, 2, 3,| 4",
    "1,2,3,|4",
    "It has 1,|000",
    "At 12:|30",
    "Answer:| B",
]
NO_CIRCUIT = {"circuits": [], "interventions": "zero"}


@pytest.mark.parametrize("text", TEXTS)
def test_a_space_goes_where_running_text_has_one(text):
    prompt, answer = text.split("|")
    assert takes_space(prompt, answer.lstrip()) == answer.startswith(" ")


def row(prompt, correct, incorrect):
    return {"clean": prompt, "corrupt": f"No. {prompt}", "correct": correct, "incorrect": incorrect}


def own_values(name, rows):
    """Of each answer as it is typed, after BOS and the prompt."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    for one in rows:
        prompt, answer = (
            [tokenizer.bos_token_id, *tokenizer.encode(one["clean"])],
            tokenizer.encode(one["correct"]),
        )
        with torch.no_grad():
            yield log_p(model(torch.tensor([prompt + answer[:-1]])).logits[0], answer)


@pretrained
def test_answers_outside_prose_are_scored_as_typed(lab, caplog):
    rows = [
        row('French: "chat" - English: "cat"\nFrench: "chien" - English: "', "dog", "cat"),
        row("print(len(x", "))", ")"),
        row("中国的首都是", "北京", "上海"),
        row("The Network Social Union (NS", "U", "A"),
        row("The end.", "<|endoftext|>", "\n"),
    ]
    lab.write("prompts.csv", rows)
    lab.run(model=GPT2, task={"path": "prompts.csv", "metric": "answer_logprob"}, **NO_CIRCUIT)
    found = [one["y_clean"] for one in lab.sql("FROM predictions")]
    assert found == pytest.approx(list(own_values(GPT2, rows)), abs=2e-3)
    assert "space" not in caplog.text and "spelling" not in caplog.text


@pretrained
def test_the_model_is_asked_where_the_text_cannot_tell(lab, caplog):
    rows = [
        row("The capital of France is", "Paris", "Rome"),
        row("That was absolutely unbelie", "vable", "ving"),
        row("She was born in the U.S.", "in", "at"),
        row("The capital of Italy is", "Rome", "Paris"),
    ]
    lab.write("prompts.csv", rows)
    for _ in ("computed", "cached"):
        lab.run(model=GPT2, task={"path": "prompts.csv", "metric": "answer_logprob"}, **NO_CIRCUIT)
        [warning] = (text for text in lab.record["warnings"] if "another spelling" in text)
        assert "2 of 4 rows checked (examples 1-2; lines 3-4)" in warning
        assert "'vable' (p = 0.41) for the ' vable'" in warning
    assert lab.record["device"] == "none"


@pretrained
def test_the_run_stops_if_most_answers_were_meant_otherwise(lab):
    rows = [row("That was absolutely unbelie", "vable", "ving"), row("It is quite unforgett", "able", "ing")]
    lab.write("prompts.csv", rows)
    keys = {"model": GPT2, "circuits": {"discover": "eap", "nodes": 3}, "interventions": "patching"}
    stopped = lab.cli("run", lab.study(**keys))
    assert stopped.status == 2
    assert "To score 'vable', set `task.literal_answers: true`. To score ' vable', type it so" in stopped.err
    assert not any(
        (lab.store / kind).exists() and any((lab.store / kind).iterdir()) for kind in ("results", "graphs")
    )
    lab.run(model=GPT2, task={"path": "prompts.csv", "literal_answers": True}, **NO_CIRCUIT)
    assert [x["answer_rank"] < 5 for x in lab.sql("FROM predictions")] == [True, True]


@pretrained
def test_sums_and_control_tokens_on_a_tokenizer_that_splits_digits(lab):
    rows = [row("2+3=", "5", "6"), row("<|im_start|>assistant\nYes.", "<|im_end|>", " No")]
    lab.write("prompts.csv", rows)
    keys = {"model": SMOL, "task": {"path": "prompts.csv", "metric": "logit_diff"}, **NO_CIRCUIT}
    tokenizer, examples = AutoTokenizer.from_pretrained(SMOL), lab.plan(**keys).settings[0].examples
    assert [example.correct for example in examples] == [
        tuple(tokenizer.encode(x)) for x in ("5", "<|im_end|>")
    ]
    lab.write("prompts.csv", [row("2 + 3 =", "5", "6")])
    with pytest.raises(InputError, match=r"line 2: .* the space that we add.*`task.literal_answers`"):
        lab.plan()
    lab.write("prompts.csv", [row("2 + 3 =", " 5", " 6")])
    with pytest.raises(InputError, match="keeps that space apart"):
        lab.plan()


def test_a_clash_that_our_space_causes_says_so(lab):
    lab.write("prompts.csv", [row("It is in", "New York", "New Orleans")])
    with pytest.raises(InputError, match=r"same token.*`task.literal_answers`"):
        lab.plan(task={"path": "prompts.csv", "metric": "logit_diff"})
