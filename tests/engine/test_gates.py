"""The gated passes, their gradients and RelP's, against plain autograd through the slow twin."""

import random
from dataclasses import replace

import numpy
import pytest
import torch

from circuitkit import Graph
from circuitkit.circuits.background import Background
from circuitkit.circuits.catalog import Catalog
from circuitkit.engine import dense
from circuitkit.engine.gated.circuits import GatedCircuit
from circuitkit.engine.layout import Layout
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.units.splitter import Splitter
from circuitkit.metrics.functions import kl, logit_diff
from circuitkit.training.constants import Constants, first_constants
from circuitkit.training.gates import Gates
from circuitkit.training.losses import Divergence, loss_and_gradients
from tests.support.circuits import random_graph
from tests.support.models import CONFIGS, FAMILIES, random_examples, tiny
from tests.support.twin import Twin, prune


def gates_of(weights, nodes, background):
    return Gates(Splitter(weights, {}), Catalog(weights.shape, "node" if nodes else "edge"), background)


def plain(twin, example, intervention, replaced, gates):
    """`gates` has one for every edge, or for every node."""
    tokens = example.corrupt if intervention == "denoising" else example.clean
    if intervention in ("denoising", "noising"):
        gates = {name: 1 - gate for name, gate in gates.items()}
    if "input->logits" in gates:
        last = twin.run(tokens, kept=lambda *ends: gates.get("->".join(ends), 0), replaced=replaced)[0][-1]
    else:
        last = twin.run(
            tokens, lambda name, live: torch.lerp(replaced[name], live, gates[name.removeprefix("raw ")])
        )[0][-1]
    return last[example.correct[0]] - last[example.incorrect[0]]


@pytest.mark.parametrize("nodes", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_gradient_of_the_gates(name, nodes):
    (model, weights), examples = tiny(name), [replace(e, group="") for e in random_examples(2)]
    twin, names, means = Twin(model), weights.shape.names(nodes), compute_means(weights, examples)
    others = ["mean-positional", "zero", "denoising", "noising"]
    for intervention in ("patching", others[(FAMILIES.index(name) + nodes) % 4]):
        replacer = Replacer(intervention, means)
        if replacer.intervention.is_splice:
            replaced = [twin.run(e.clean if intervention == "denoising" else e.corrupt)[1] for e in examples]
        else:
            replaced = twin.replacements(examples, intervention)
        torch.manual_seed(0)
        gates = (0.2 + torch.rand(len(names), dtype=torch.float64)).clamp(max=1).requires_grad_()
        background = Background(weights.shape, left_out=replacer.intervention.is_splice)
        wired = gates_of(weights, nodes, background)
        final_stream, floats = wired.wire(numpy.arange(len(names)), gates, 8)
        value, [gradient] = loss_and_gradients(
            weights, examples, replacer, final_stream, logit_diff, [gates], floats, None
        )
        named = dict(zip(names, gates, strict=True))
        expected = (
            sum(plain(twin, e, intervention, r, named) for e, r in zip(examples, replaced, strict=True)) / 2
        )
        assert value == pytest.approx(expected.item(), abs=5e-5)
        torch.testing.assert_close(gradient, torch.autograd.grad(expected, gates)[0], atol=1e-4, rtol=1e-4)
        assert gradient.abs().max() > 0.01


@pytest.mark.parametrize("intervention", ["patching", "zero", "mean", "denoising"])
@pytest.mark.parametrize(
    ("nodes", "background"), [(False, []), (False, ["m*"]), (True, []), (True, ["a1.*"])]
)
def test_shut_and_open_gates_are_the_circuit_that_is_scored(intervention, nodes, background):
    weights, examples, rng = tiny("llama")[1], random_examples(), random.Random(intervention)
    replacer, names = Replacer(intervention, compute_means(weights, examples)), weights.shape.names(nodes)
    is_splice = replacer.intervention.is_splice
    wired = gates_of(weights, nodes, Background.of(background, weights.shape, is_splice))
    free = wired.free.nonzero()[0].tolist()
    chosen = rng.sample(free, len(free) * 2 // 3)
    gates = torch.tensor([float(rng.random() < 0.3) for _ in chosen], dtype=torch.float64).requires_grad_()
    kept = [names[number] for number, gate in zip(chosen, gates, strict=True) if gate]
    assert nodes or prune(set(kept)) != set(kept)
    circuit = replace(Graph.listing(kept), background=background).fit(weights.shape, 24, is_splice)
    final_stream, floats = wired.wire(numpy.array(chosen), gates, 8)
    found = [
        loss_and_gradients(weights, examples, replacer, final_stream, logit_diff, [gates], floats, budget)
        for budget in (None, 1)
    ]
    assert found[0][0] == pytest.approx(
        Session(weights, logit_diff).score(examples, [circuit], replacer).mean()
    )
    torch.testing.assert_close(found[0][1], found[1][1])


@pytest.mark.parametrize("kind", ["edges", "positions"])
@pytest.mark.parametrize("name", ["gpt2", "gptj", "olmo2"])
def test_the_gradient_of_the_constants_is_the_slope_of_the_sparse_pass(name, kind):
    weights, examples = tiny(name)[1], random_examples()
    circuit = random_graph(weights.shape, kind, random.Random(1), 0.5).fit(weights.shape, 24)
    constants, gated = (
        Constants(first_constants(splitter := Splitter(weights, {}), examples, None)),
        GatedCircuit(splitter, circuit),
    )
    loss, table = Divergence(weights, examples, None), constants.table
    value, [gradient] = loss_and_gradients(
        weights, examples, constants.replacer, gated.final_stream, loss, [table], 0, None
    )
    torch.manual_seed(0)
    step = 1e-5 * torch.randn_like(table)
    below, at, above = (
        Session(weights, kl).score(examples, [circuit], Constants(table.detach() + n * step).replacer).mean()
        for n in (-1, 0, 1)
    )
    assert (value, float((gradient * step).sum())) == pytest.approx((at, (above - below) / 2), rel=1e-4)


def with_relp_rules(model):
    """On Hugging Face's modules. Returns the hooks."""

    def held(module, arguments, out):
        [x], centre = arguments, "RMS" not in type(module).__name__
        x = x - x.mean(-1, keepdim=True) if centre else x
        eps = getattr(module, "eps", None) or module.variance_epsilon
        gain = module.weight + ("Gemma" in type(module).__name__)
        linear = x * (x.detach().square().mean(-1, keepdim=True) + eps).rsqrt() * gain
        return linear + (out - linear).detach()

    def identity(module, arguments, out):
        return arguments[0] * (out / arguments[0]).detach()

    hooks = []
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Norm"):
            hooks.append(module.register_forward_hook(held))
        elif name.endswith((".act", ".act_fn", ".activation_fn")):
            hooks.append(module.register_forward_hook(identity))
        elif name.endswith(".down_proj"):
            hooks.append(module.register_forward_pre_hook(lambda _, x: (x[0] + x[0].detach()) / 2))
    return hooks


@pytest.mark.parametrize("name", CONFIGS)
def test_relp_is_the_gradient_under_its_rules(name):
    (model, weights), [example] = tiny(name), random_examples(1)
    twin, names = Twin(model), weights.shape.names(False)
    [replaced], gates = twin.replacements([example], "patching"), torch.ones(len(names), dtype=torch.float64)
    hooks, twin.holds_divisors = with_relp_rules(model), True
    try:
        value = plain(
            twin, example, "patching", replaced, dict(zip(names, gates.requires_grad_(), strict=True))
        )
    finally:
        for hook in hooks:
            hook.remove()
    session = Session(weights, logit_diff)
    relp, eap = (
        torch.tensor(session.attributions([example], [1.0], Catalog(weights.shape, "edge"), by_relevance)[0])
        for by_relevance in (True, False)
    )
    torch.testing.assert_close(relp, torch.autograd.grad(value, gates)[0], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(relp, eap, atol=1e-2)


@pytest.mark.parametrize("name", FAMILIES)
def test_relp_changes_no_value_and_conserves_what_an_mlp_writes(name):
    weights, layout = tiny(name)[1], Layout(random_examples(), torch.device("cpu"))
    with weights.by_relevance() as ruled:
        torch.testing.assert_close(dense.final_stream(ruled, layout), dense.final_stream(weights, layout))

    def unbiased(part):
        return part and replace(part, bias=None)

    mlp = ruled.layers[1].mlp
    mlp = replace(
        mlp, **{x: unbiased(getattr(mlp, x)) for x in ("norm", "up", "gate", "down", "hidden_norm")}
    )
    x = torch.randn(3, 24, dtype=torch.float64, requires_grad=True)
    out = mlp.output(x).sum()
    torch.testing.assert_close((x * torch.autograd.grad(out, x)[0]).sum(), out)
