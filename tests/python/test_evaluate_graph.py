"""`evaluate_graph` on TransformerLens models that the caller holds."""

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

from circuitkit import Graph
from circuitkit.evaluation.evaluate import evaluate_graph
from circuitkit.interventions import USUAL
from tests.support.lab import HEADS, PROMPTS, read_csv
from tests.support.models import save_model

GRAPH = Graph(**HEADS)


def difference(logits, clean_logits, lengths, labels):
    return -logits[torch.arange(len(logits)), lengths - 1].gather(1, labels).diff()[:, 0]


def loader(model, size=3):
    rows = read_csv(PROMPTS)
    ids = [
        [model.tokenizer(r[k], add_special_tokens=False).input_ids[0] for k in ("correct", "incorrect")]
        for r in rows
    ]
    texts = [[row[side] for row in rows] for side in ("clean", "corrupt")]
    return [
        (*(side[i : i + size] for side in texts), torch.tensor(ids[i : i + size])) for i in range(0, 8, size)
    ]


@pytest.fixture(scope="module")
def model(tiny_model):
    return TransformerBridge.boot_transformers(str(tiny_model), device="cpu")


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "pythia", "llama", "qwen3", "gemma2"])
def test_values_are_a_studys_and_the_model_is_unchanged(lab, name, processed):
    model = TransformerBridge.boot_transformers(str(save_model(lab.folder / "model", name)), device="cpu")
    if processed:
        model.enable_compatibility_mode(disable_warnings=True)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    lab.run(model={"name": "model", "process_weights": processed}, circuits="circuits/heads.json")
    for intervention in USUAL:
        values = evaluate_graph(
            model, GRAPH, loader(model), [difference], intervention, loader(model, 5), True
        )
        assert values.tolist() == pytest.approx(lab.values(f"intervention = '{intervention}'"), abs=2e-4)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_what_a_metric_is_given(model):
    seen = []

    def note(logits, clean_logits, lengths, labels):
        seen.append((logits, clean_logits, lengths))
        return lengths

    batches = loader(model, 8)
    values, lengths = evaluate_graph(model, GRAPH, batches, [difference, note], quiet=True)
    assert torch.equal(
        values, evaluate_graph(model, GRAPH, iter(batches), difference, "patching", quiet=True)
    )
    assert lengths.tolist() == [model.to_tokens(text, prepend_bos=True).shape[1] for text in batches[0][0]]
    assert (seen[0][0].shape, seen[0][1]) == ((8, max(lengths), 50257), None)
    evaluate_graph(model, GRAPH, batches, note, skip_clean=False, quiet=True)
    torch.testing.assert_close(seen[1][1][0, : lengths[0]], model(batches[0][0][0])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intervention": "shuffle"}, "unknown intervention"),
        ({"intervention": "resample"}, "intervention_dataloader"),
        ({"intervention": "mean"}, "intervention_dataloader"),
        (
            {"intervention": "mean-positional", "intervention_dataloader": [["Hi"]]},
            "no prompt of the mean set",
        ),
        ({"graph": Graph(nodes=["m0@S1"])}, "position `s1`"),
        ({"dataloader": ["a b", "c d"]}, "not a batch"),
        ({"dataloader": [["a b", "c d"]]}, "not a batch"),
        ({"dataloader": [("a b", "c d", 5)]}, "not a batch"),
        ({"intervention": "mean", "intervention_dataloader": ["a b"]}, "not a batch"),
        ({"model": "gpt2"}, "not a TransformerLens model"),
    ],
)
def test_refusals_are_value_errors(model, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate_graph(
            **{"model": model, "graph": GRAPH, "dataloader": loader(model), "metrics": difference} | options
        )


def test_splices_donors_and_constants_are_a_studys(lab, model, monkeypatch):
    monkeypatch.setattr("circuitkit.training.constants.STEPS", 3)
    keys = {"model": {"name": str(lab.model), "process_weights": False}, "circuits": "circuits/heads.json"}
    lab.run(**keys, interventions=["denoising", "noising", "resample"])
    for name in ("denoising", "noising", "resample"):
        values = evaluate_graph(model, GRAPH, loader(model), [difference], name, loader(model, 5), True)
        assert values.tolist() == pytest.approx(lab.values(f"intervention = '{name}'"), abs=2e-4)
    lab.run(**keys, interventions="optimal", n_examples=3)
    values = evaluate_graph(model, GRAPH, loader(model)[:1], [difference], "optimal", loader(model), True)
    assert values.tolist() == pytest.approx(lab.values(), abs=2e-3)
