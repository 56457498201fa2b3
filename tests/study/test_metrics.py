"""Each metric against the same thing worked out from the slow twin's logits."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from circuitkit import Graph, InputError
from tests.support.lab import HEADS, PROMPTS, read_csv
from tests.support.twin import Twin

OWN = """
from helper import SCALE

def margin(logits, clean_logits, lengths, labels):
    return SCALE * logits[:, -1].gather(1, labels).diff()[:, 0]
"""


def test_built_in_metrics(lab):
    lists = {"correct": '[" Mark", " it", " the"]', "incorrect": '[" Sarah", " a"]'}
    rows = [
        row | {"year": 1703 + 11 * n} | (lists if n % 2 else {}) for n, row in enumerate(read_csv(PROMPTS))
    ]
    lab.write("prompts.csv", rows)
    names = ("logit_diff", "prob_diff", "accuracy", "kl", "greater_than")
    tasks = [{"path": "prompts.csv", "metric": name, "name": name} for name in names]
    lab.run(task=tasks, circuits="circuits/heads.json", interventions="patching")

    twin = Twin(AutoModelForCausalLM.from_pretrained(lab.model).double().requires_grad_(False))
    tokenizer = AutoTokenizer.from_pretrained(lab.model)
    years = torch.tensor([tokenizer.encode(f"{year:02}")[0] for year in range(100)])
    for example, row in zip(lab.plan().settings[0].examples, rows, strict=True):
        (clean, _), (corrupt, replaced) = twin.run(example.clean), twin.run(example.corrupt)
        circuit = twin.circuit_logits(Graph(**HEADS), example, replaced)
        good, bad, split = list(example.correct), list(example.incorrect), row["year"] % 100 + 1
        stored = lab.sql("FROM examples WHERE example = ?", example.row)
        for column, logits in {"y_clean": clean, "y_corrupt": corrupt, "y_circuit": circuit}.items():
            x, p, reference = logits[-1], logits[-1].softmax(0), clean[-1].softmax(0)
            expected = [
                x[good].mean() - x[bad].mean(),
                p[good].sum() - p[bad].sum(),
                x[good].max() > x[bad].max(),
                (reference * (reference / p).log()).sum(),
                p[years[split:]].sum() - p[years[:split]].sum(),
            ]
            assert [r[column] for r in stored] == pytest.approx(
                list(map(float, expected)), rel=2e-3, abs=1e-8
            )
    [kl] = lab.sql("FROM scores WHERE task = 'kl'")
    assert kl["y_clean"] < kl["y_corrupt"]
    assert (kl["status"], kl["recovered"]) == ("ok", None)


def test_a_users_metric_and_what_it_imports_are_in_the_key(lab):
    lab.run(interventions="zero")
    plain = torch.tensor(lab.values())
    lab.write("mine.py", OWN)
    for scale, counts in [(-1, (2, 0)), (-2, (2, 0)), (-1, (0, 2))]:
        lab.write("helper.py", f"SCALE = {scale}")
        assert lab.run(task={"path": "prompts.csv", "metric": "mine:margin"}, interventions="zero") == counts
        assert lab.values() == pytest.approx((-scale * plain).tolist(), abs=1e-4)


def test_a_metric_must_give_a_value_for_each_example(lab):
    lab.write("mine.py", "def mean(logits, *others):\n    return logits.mean()")
    with pytest.raises(InputError, match="one value for each example"):
        lab.run(task={"path": "prompts.csv", "metric": "mine:mean"})
