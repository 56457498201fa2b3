"""The engine against its slow twin, on every family."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.scoring import score_circuits
from circuitkit.engine import matmuls
from circuitkit.engine.baselines import score_baselines
from circuitkit.engine.logits import circuit_logits
from circuitkit.engine.matmuls import ACTIVATIONS, Linear, batched, linear, onednn_works, pack, plain_linear
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.interventions import USUAL
from circuitkit.metrics.functions import logit_diff
from tests.support.circuits import random_graph
from tests.support.models import FAMILIES, random_examples, tiny
from tests.support.twin import Twin

# Hugging Face takes RMS norms, rotary angles and some softmaxes in float32, even in a float64 model.
CLOSE = {"atol": 5e-5, "rtol": 0}


def logits_of(model, ids):
    output = model(torch.tensor([ids]))
    return getattr(output, "logits", output)[0]


def difference(logits, example):
    return logits[-1, example.correct[0]] - logits[-1, example.incorrect[0]]


@pytest.mark.parametrize("name", FAMILIES)
def test_twin_and_baselines_are_the_model(name):
    (model, weights), examples = tiny(name), random_examples()
    own = [[logits_of(model, ids) for ids in (e.clean, e.corrupt)] for e in examples]
    torch.testing.assert_close(Twin(model).run(examples[1].clean)[0], own[1][0], **CLOSE)
    expected = torch.tensor([[difference(x, e) for x in pair] for pair, e in zip(own, examples, strict=True)])
    torch.testing.assert_close(score_baselines(weights, examples, logit_diff), expected.T, **CLOSE)


@pytest.mark.parametrize("kind", [*USUAL, "zero, unprocessed"])
@pytest.mark.parametrize("name", FAMILIES)
def test_random_circuits(name, kind):
    rng = random.Random(name + kind)
    (model, weights), examples = tiny(name), random_examples(seed=rng.random())
    kind, _, unprocessed = kind.partition(",")
    graphs = [
        random_graph(weights.shape, x, rng) for x in ("nodes", "edges", "edges", "positions", "positions")
    ]
    circuits = [graph.fit(weights.shape, weights.d_model) for graph in graphs]
    intervention = Replacer(kind, compute_means(weights, examples), not unprocessed)

    twin = Twin(model)
    replaced = twin.replacements(examples, kind, not unprocessed)
    values = score_circuits(weights, examples, circuits, intervention, logit_diff)
    for graph, circuit, ours in zip(graphs, circuits, values, strict=True):
        everywhere = circuit_logits(weights, examples, circuit, intervention)
        for number, example in enumerate(examples):
            expected = twin.circuit_logits(graph, example, replaced[number])
            torch.testing.assert_close(ours[number], difference(expected, example), **CLOSE)
            torch.testing.assert_close(everywhere[number, : len(expected)], expected, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("only_avx2", [False, True])
def test_fused_linear_is_the_plain_one(activation, dtype, only_avx2, monkeypatch):
    monkeypatch.setattr(matmuls, "ONLY_AVX2", only_avx2)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(37, 48), torch.randn(48, 80).to(dtype).T / 4, torch.randn(80)
    tolerance = 1e-5 if dtype == torch.float32 else 5e-2
    for layer in (Linear(weight, bias), Linear(weight.contiguous()), pack(Linear(weight, bias))):
        fast, plain = linear(x, layer, activation), plain_linear(x, layer, activation)
        torch.testing.assert_close(fast, plain, atol=tolerance, rtol=tolerance)
        leaf, direction = x.clone().requires_grad_(), torch.randn_like(plain)
        fast, plain = (
            torch.autograd.grad(linear(leaf, layer, activation), leaf, direction)
            for linear in (linear, plain_linear)
        )
        torch.testing.assert_close(fast, plain, atol=4 * tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("n", "rows"), [(1, 5), (3, 5), (3, 200), (1, 0)])
@pytest.mark.parametrize("mkl", [False, True])
def test_batched_is_a_plain_matmul(n, rows, dtype, mkl, monkeypatch):
    monkeypatch.setattr(matmuls, "MKL_IS_FAST", mkl)
    torch.manual_seed(0)
    x, matrices = torch.randn(rows, n, 48).transpose(0, 1), torch.randn(n, 20, 48).to(dtype).mT / 4
    tolerance, out = 1e-5 if dtype == torch.float32 else 5e-2, torch.empty(n, rows, 20)
    batched(x, matrices, out)
    for fast in (out, batched(x, matrices).float()):
        torch.testing.assert_close(fast, x @ matrices.float(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("fault", ["gone", "wrong"])
def test_a_torch_without_the_private_calls_falls_back(fault, monkeypatch, caplog):
    calls = {
        "_reorder_linear_weight": lambda weight, rows: weight,
        "_linear_pointwise": lambda x, w, *_: x @ w.T + 1,
    }
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**calls if fault == "wrong" else {}))
    monkeypatch.setattr(matmuls, "onednn_works", onednn_works.__wrapped__)
    x, layer = torch.randn(5, 8), Linear(torch.randn(3, 8))
    assert torch.equal(linear(x, pack(layer), "gelu"), plain_linear(x, layer, "gelu"))
    assert "slower plain ones" in caplog.text or not torch.backends.mkldnn.is_available()


def test_a_narrow_unembedding_gives_the_wide_ones_logits_and_gradients(monkeypatch):
    monkeypatch.setattr("circuitkit.backends.fast.weights.VOCAB_ROWS", 16)
    weights = tiny("gemma2")[1].to(torch.device("cpu"), torch.float32)
    rounded, stream = weights.unembedding.weight.bfloat16(), torch.randn(4, 24, requires_grad=True)
    narrow, wide = (
        replace(weights, unembedding=Linear(w)).logits(stream) for w in (rounded, rounded.float())
    )
    torch.testing.assert_close(narrow, wide)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), stream) for x in (narrow, wide)), atol=1e-3, rtol=1e-4
    )
