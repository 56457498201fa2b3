"""Chat templates and whole answers, against Hugging Face's own values and the slow twin."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from circuitkit import Graph, InputError
from circuitkit.engine.means import MeanSums
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.metrics.functions import answer_logprob_diff
from tests.support.models import pretrained, random_examples, save_model, tiny
from tests.support.twin import Twin

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [
    {
        "clean": "Name the capital of Argentina.",
        "corrupt": "Name the capital of Malaysia.",
        "correct": " Buenos Aires",
        "incorrect": " Kuala Lumpur",
    },
    {
        "clean": "Which city is called the Big Apple?",
        "corrupt": "Which city is called the Big Easy?",
        "correct": " New York City",
        "incorrect": " New Orleans",
    },
]
ROWS = [
    row | {"system": "Be brief.", "prefill": "It is", "pos_word": at}
    for row, at in zip(ROWS, (4, 6), strict=True)
]
TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %} {{ m.role }}: "
    "{{ m.content | trim }}\n{% endfor %}you:\n"
)


def log_p(logits, answer):
    return float(logits[-len(answer) :].log_softmax(-1)[range(len(answer)), list(answer)].sum())


def twin_value(twin, nodes, examples, number, intervention):
    """One run for each answer, with `end` spelt out as every position from the prompt's last."""
    example, total = examples[number], 0
    means = None if intervention == "patching" else twin.replacements(examples, intervention)[number]
    for sign, answer in ((1, example.correct), (-1, example.incorrect)):
        longer = replace(example, clean=example.clean + answer[:-1], corrupt=example.corrupt + answer[:-1])
        at = torch.arange(len(longer.clean)).clamp(max=len(example.clean) - 1)
        replaced = {name: x[at] for name, x in means.items()} if means else twin.run(longer.corrupt)[1]
        ends = [f"@end-{back}" for back in range(len(answer))]
        graph = Graph(nodes=[name.replace("@end", end) for name in nodes for end in ends])
        total += sign * log_p(twin.circuit_logits(graph, longer, replaced), answer)
    return total


@pytest.mark.parametrize("intervention", ["patching", "zero", "mean", "mean-positional"])
def test_whole_answers_against_the_twin(intervention):
    (model, weights), nodes = tiny("llama"), ["m0", "a0.h1@s", "a1.h2@end", "m1@end", "a2.h0", "a2.h3@end"]
    examples = [
        replace(e, correct=(5, 6, 7)[: 1 + e.row % 3], incorrect=(5, 9), whole=True)
        for e in random_examples()
    ]
    session = Session(weights, answer_logprob_diff)
    (sums := MeanSums(session.model, examples)).add(examples)
    means = sums.means()
    replacer = Replacer(intervention, means, True)
    [ours] = session.score(examples, [Graph(nodes=nodes).fit(weights.shape, 24)], replacer)
    assert list(ours) == pytest.approx(
        [twin_value(Twin(model), nodes, examples, n, intervention) for n in range(5)], abs=1e-4
    )


@pretrained
def test_a_real_chat_model(lab):
    nodes = [
        *(f"m{layer}" for layer in range(29)),
        "m29@end",
        "a3.h1@word",
        *(f"a{n}.h{h}" for n in range(10, 30) for h in (0, 4)),
    ]
    lab.write("c.json", {"nodes": nodes})
    lab.write("prompts.csv", ROWS)
    tasks = [
        {"path": "prompts.csv", "name": name, "metric": name}
        for name in ("answer_logprob_diff", "answer_logprob")
    ]
    lab.run(model={"name": SMOL, "chat": True}, task=tasks, circuits="c.json", interventions="patching")
    model = AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, attn_implementation="eager"
    ).requires_grad_(False)
    tokenizer, examples = AutoTokenizer.from_pretrained(SMOL), lab.plan().settings[0].examples
    both, alone = (lab.sql("FROM examples WHERE task = ?", task["name"]) for task in tasks)
    for number, row in enumerate(ROWS):
        for side in ("clean", "corrupt"):
            chat = [{"role": "system", "content": row["system"]}, {"role": "user", "content": row[side]}]
            prompt = tokenizer.encode(
                tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) + "It is"
            )
            answers = [tokenizer.encode(row[role]) for role in ("correct", "incorrect")]
            right, wrong = (log_p(model(torch.tensor([prompt + x[:-1]])).logits[0], x) for x in answers)
            assert min(map(len, answers)) > 1
            assert (both[number][f"y_{side}"], alone[number][f"y_{side}"]) == pytest.approx(
                (right - wrong, right), abs=2e-3
            )
    words = [tokenizer.decode(e.clean[e.start + e.positions["word"]]) for e in examples]
    assert words == [" Argentina", " Apple"]
    assert both[1]["y_circuit"] == pytest.approx(
        twin_value(Twin(model), nodes, examples, 1, "patching"), abs=2e-3
    )


def test_a_template_gets_one_bos_and_a_fixed_date(lab):
    (save_model(lab.folder / "model") / "chat_template.jinja").write_text(TEMPLATE)
    lab.write(
        "prompts.csv",
        [{"clean": " Sarah gave", "corrupt": " Mark gave", "correct": "to", "incorrect": "a", "pos_verb": 1}],
    )
    keys = {"model": {"name": "model", "chat": True}, "interventions": "zero"}
    [setting] = (plan := lab.plan(**keys)).settings
    [example], text = setting.examples, plan.models[0].card.tokens.text
    assert "".join(map(text, example.clean)) == "<|endoftext|>2024 user: Sarah gave\nyou:"
    assert text(example.clean[1 + example.positions["verb"]]) == " gave"
    assert "|<|endoftext|>|2|0|2|4|" in lab.cli("check", "study.yaml").out
    (lab.folder / "model/chat_template.jinja").unlink()
    with pytest.raises(InputError, match="no chat template"):
        lab.plan()


def test_answers_that_begin_alike_are_pointed_to_the_whole_metrics(lab):
    lab.write("prompts.csv", ROWS)
    with pytest.raises(InputError, match=r"line 3: .* same token.*`answer_logprob_diff` or `answer_logprob`"):
        lab.plan(task={"path": "prompts.csv", "metric": "logit_diff"})
    lab.run(
        split={"shuffle": False},
        circuits=[{"discover": "eap-ig", "nodes": 9}],
        interventions="patching",
    )
    assert lab.sql("FROM examples")[0]["example"] == 1
