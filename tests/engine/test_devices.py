"""Every path of the engine on a pretend GPU, where a tensor on the wrong device is an error."""

from dataclasses import replace

import pytest
import torch

from circuitkit.engine import dense
from circuitkit.engine.layout import Layout
from circuitkit.engine.matmuls import Linear
from circuitkit.engine.session import Session
from circuitkit.metrics import functions
from circuitkit.models import probe
from tests.support.everything import everything
from tests.support.models import CONFIGS, random_examples, tiny
from tests.support.pretend_gpu import CPU, GPU, pretend_gpu


@pytest.mark.parametrize("name", ["gpt2", "gptj", "qwen3", "gemma2", "olmo2", "attn-only", "solu"])
def test_every_path_keeps_to_its_device(name, monkeypatch):
    monkeypatch.setattr("circuitkit.engine.batches.default_budget", lambda weights: 10**8)
    monkeypatch.setattr("circuitkit.training.constants.STEPS", 2)
    weights, examples = tiny(name)[1].to(CPU, torch.float32), random_examples()
    expected = everything(weights, examples)
    with pretend_gpu(has_float64=False):
        moved = weights.to(GPU, torch.float32)
        assert (moved.device, weights.device) == (GPU, CPU)
        found = everything(moved, examples)
        tokens = examples[0].clean
        probe.check(moved, tokens, moved.logits(dense.final_stream(moved, Layout(examples[:1], GPU))))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_tensor_left_on_the_cpu_is_caught():
    weights = tiny("gpt2")[1]
    with pretend_gpu(), pytest.raises(AssertionError, match="mixes devices"):
        astray = replace(weights.to(GPU, torch.float64), unembedding=Linear(weights.unembedding.weight))
        Session(astray, functions.kl, 10**8).baselines(random_examples())


def test_a_gradient_is_on_its_tensors_device():
    with pretend_gpu():
        here, there = torch.ones(3, requires_grad=True), torch.ones(3, device=GPU).requires_grad_()
        (here.to(GPU) * there)[1:].sum().backward()
        assert (here.grad.device, there.grad.device) == (CPU, GPU)
        with pytest.raises(AssertionError, match="mixes devices"):
            there.grad + torch.ones(3)


def test_a_callers_lower_precision_is_set_aside_and_restored():
    weights, examples, seen = tiny("llama")[1].to(CPU, torch.float32), random_examples(), []

    def noting(*arguments):
        seen.append(torch.backends.cuda.matmul.fp32_precision)
        return functions.kl(*arguments)

    expected = Session(weights, noting).baselines(examples)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert (Session(weights, noting).baselines(examples) == expected).all()
        assert (set(seen), torch.backends.cuda.matmul.fp32_precision) == ({"ieee"}, "tf32")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CONFIGS)
def test_a_real_gpu_gives_the_cpus_values(name):
    weights, examples = tiny(name)[1], random_examples()
    expected, found = (everything(weights.to(x, torch.float32), examples) for x in (CPU, GPU))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
