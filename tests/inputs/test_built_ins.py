"""The built-in tasks on several tokenizers, and the built-in studies on GPT-2."""

import pytest

from circuitkit import Graph, data
from tests.study.test_reference import MODELS
from tests.support.lab import REFERENCE
from tests.support.models import GPT2, pretrained


@pytest.mark.parametrize("model", [name for name, _ in MODELS.values()])
def test_tasks_adapt_to_the_tokenizer(lab, model):
    plan = lab.plan(model=model, task=["ioi", "greater-than", "subject-verb"])
    assert plan.warnings == []
    for setting in plan.settings:
        assert len({example.clean for example in setting.examples if example.aligned}) == 256
    for example in plan.settings[0].examples:
        at = {name: example.start + index for name, index in example.positions.items()}
        assert (example.clean[at["io"]],) == example.correct
        assert (example.clean[at["s1"]],) == (example.clean[at["s2"]],) == example.incorrect
        assert len({example.corrupt[index] for index in at.values()} - set(example.clean)) == 3
    groups = {row.cells["group"]: row.cells for row in plan.settings[0].encoder.table.rows}
    assert len(groups) == len({(cells["template"], cells["order"]) for cells in groups.values()}) == 32


def test_the_seed_decides_the_draw(lab):
    first, same, other = (lab.plan(task="ioi", n_examples=9, seed=seed).settings[0] for seed in (1, 1, 2))
    assert first.examples == same.examples != other.examples


def test_the_ioi_circuit_is_the_papers():
    circuits = {name: Graph.from_json(path) for name, path in data.files("circuits").items()}
    assert circuits["ioi"].nodes == Graph.from_json(REFERENCE / "gpt2/circuits/ioi.json").nodes
    assert circuits["ioi"].background == {f"m{layer}" for layer in range(12)}
    assert len(circuits["ioi"].groups["name movers"]) == 11
    assert circuits["ioi-all-positions"].nodes == {name.partition("@")[0] for name in circuits["ioi"].nodes}


@pretrained
def test_gpt2_does_the_tasks(lab):
    tasks = ["ioi", "greater-than", "subject-verb"]
    lab.run(model=GPT2, task=tasks, circuits="greater-than", interventions="patching", n_examples=16)
    ioi, years, verbs = lab.sql("FROM scores")
    assert ioi["y_clean"] > 2.5 > 1 > ioi["y_corrupt"]
    assert years["y_clean"] > 0.7 > 0 > years["y_corrupt"]
    assert verbs["y_clean"] > 1 > -1 > verbs["y_corrupt"]
    assert years["faithfulness"] > 0.5 > ioi["faithfulness"]
