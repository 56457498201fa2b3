"""Each part of a real model is broken in turn, and the self-check must notice, in either precision."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from circuitkit import InputError
from circuitkit.models import probe
from circuitkit.models.borrowed import borrow
from circuitkit.models.load import load
from circuitkit.models.locate import locate
from tests.support.models import pretrained

PYTHIA = "EleutherAI/pythia-160m"
pytestmark = pretrained


def in_layers(part, only=None, **changes):
    """Each change is a function of the old value."""

    def changed(layer):
        old = getattr(layer, part)
        return replace(layer, **{part: replace(old, **{k: f(getattr(old, k)) for k, f in changes.items()})})

    return lambda weights: replace(
        weights, layers=tuple(changed(x) if only in (None, n) else x for n, x in enumerate(weights.layers))
    )


def setting(**changes):
    return lambda old: replace(old, **changes)


BREAKS = {
    "no rotary embeddings": in_layers("attention", rotary=lambda old: None),
    "another rotary base": in_layers(
        "attention", rotary=lambda old: replace(old, frequencies=old.frequencies**0.8)
    ),
    "another attention scale": in_layers("attention", scale=lambda old: old * 1.4),
    "a window": in_layers("attention", window=lambda old: 12),
    "a soft cap on attention": in_layers("attention", soft_cap=lambda old: 30.0),
    "no bias on q, k and v": in_layers("attention", b_qkv=torch.zeros_like),
    "no output bias": in_layers("attention", b_out=lambda old: None),
    "heads in another order": in_layers("attention", only=5, w_out=lambda old: old.flip(0)),
    "one layer's heads silent": in_layers("attention", only=3, w_out=torch.zeros_like),
    "another epsilon": in_layers("attention", norm=setting(eps=1e-2)),
    "a norm with no bias": in_layers("mlp", norm=setting(bias=None)),
    "an RMS norm": in_layers("mlp", norm=setting(centre=False, bias=None)),
    "another activation": in_layers("mlp", activation=lambda old: "relu"),
    "no bias in the MLPs": in_layers("mlp", up=setting(bias=None)),
    "serial layers": setting(parallel=False),
    "a layer missing": lambda weights: replace(weights, layers=weights.layers[:6] + weights.layers[7:]),
    "scaled embeddings": setting(embedding_scale=768**0.5),
    "no bias in the final norm": lambda old: replace(old, final_norm=replace(old.final_norm, bias=None)),
    "tied embeddings": lambda old: replace(old, unembedding=replace(old.unembedding, weight=old.embedding)),
    "a soft cap on the logits": setting(soft_cap=30.0),
}


@cache
def own_logits():
    tokens = probe.probe_tokens(50304, 2048)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
        return tokens, model(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_broken_part_is_caught(dtype):
    weights, passed = load(locate(PYTHIA, None, Path()), dtype, torch.device("cpu")), []
    for name, broken in {"nothing": lambda same: same, **BREAKS}.items():
        try:
            probe.check(broken(weights), *own_logits())
            passed.append(name)
        except InputError as error:
            assert "differ from the model's own" in str(error)
    assert passed == ["nothing"]


def test_a_half_precision_model_that_is_held_is_checked_in_float32():
    model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(PYTHIA)
    assert borrow(model, tokenizer)[0].layers[0].mlp.up.weight.dtype == torch.bfloat16
    model.gpt_neox.layers[0].mlp.act = torch.nn.Tanh()  # which its config does not say
    with pytest.raises(InputError, match="differ from the model's own"):
        borrow(model, tokenizer)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
