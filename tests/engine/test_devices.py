"""Every path of the engine on a pretend GPU, where a tensor on the wrong device is an error."""

import random
from dataclasses import replace

import pytest
import torch

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.derived import without
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.positions import Position
from circuitkit.circuits.shape import members
from circuitkit.circuits.sites import Site
from circuitkit.circuits.units import Dictionary
from circuitkit.engine import dense, ops
from circuitkit.engine.layout import Layout
from circuitkit.engine.logits import circuit_logits
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.training import Aim
from circuitkit.engine.units.coders import Autoencoder, Hook
from circuitkit.engine.warm import Warm
from circuitkit.engine.weights import Linear
from circuitkit.interventions import USUAL
from circuitkit.metrics import functions
from circuitkit.models import probe
from tests.support.circuits import random_graph
from tests.support.models import CONFIGS, random_examples, tiny
from tests.support.pretend_gpu import CPU, GPU, pretend_gpu


def small_dictionary(dictionary, device, dtype):
    """It needs no sae-lens, so that this also runs on a machine that has only torch."""
    matrix = torch.randn(9, 24, generator=torch.manual_seed(0)).to(device, dtype) / 4

    def encode(x, numbers):
        return (x @ (matrix if numbers is None else matrix[numbers]).T).relu()

    return Autoencoder(encode, matrix, matrix[0], Hook.STREAM, Hook.STREAM, True, False, True, range(1, 99))


def fine_and_trained(session, examples, rng):
    session, shape, found = replace(session, load=small_dictionary), session.shape, []
    names = ["r1.f2", "r1.f4@s..end", "r1.error@end", *["m0.n3", "m2.n1@end"] * shape.mlps]
    sites = {"r1": Dictionary("x", width=9, skipped_tokens=(999,))}
    units = Graph(names, background=["a*"], dictionaries=sites, d_mlp=session.weights.d_mlp).fit(shape, 24)
    circuits = [units, random_graph(shape, "placed edges", rng, 0.4).fit(shape, 24)]
    splitter, means = session.splitter(circuits, examples), session.means(examples)
    for name in (*USUAL, "noising"):
        found.append(session.score(examples, circuits, Replacer(name, means), splitter=splitter))
    facts, fits = session.observe_units(examples, units, [unit for unit, _ in units.units][:1])
    found += [[fit.explained for fit in fits.values()], [len(own.peaks) for own in facts.values()]]
    for catalog in (
        Catalog(shape, "edge", (), ("end",)),
        Catalog(shape, "feature", units.units.space.dictionary_sites),
    ):
        found.append(session.by_relevance().attributions(examples, [1], catalog))
        aim = Aim(catalog, "kl", 2, 0, ["*"] if catalog.sites else [])
        (mask := session.mask(examples, Replacer("optimal"), aim, False)).warm_start()
        mask.resume(mask.saved())
        mask.step()
        mask.step()
        found.append([point.loss for point in mask.curve])
    for circuit, trained in zip(circuits, session.constants(examples, circuits, 0), strict=True):
        found.append(session.score(examples, [circuit], Replacer("optimal", trained)))
    return found


def everything(weights, examples):
    rng, found = random.Random(0), []
    circuits = [
        random_graph(weights.shape, kind, rng).fit(weights.shape, 24)
        for kind in ("nodes", "edges", "positions")
    ]
    whole = [replace(e, correct=(*e.correct, 3, 4), whole=True) for e in examples]
    for metric, some in [
        *((name, examples) for name in ("kl", "accuracy", "prob_diff")),
        ("answer_logprob_diff", whole),
        ("logit_diff", examples),
    ]:
        session = Session(weights, getattr(functions, metric), budget=10**8)
        found += [session.score(some, circuits), [row.y_clean for row in session.predictions(some)]]
    (sums := session.mean_sums(examples)).add(examples, session.budget)
    means = sums.means()
    for name in USUAL:
        replacer = session.replacer(name, session.stored_means(means.table.cpu().numpy(), means.groups), True)
        found.append(session.score(examples, [*circuits, *circuits], replacer))
    sites = [Site.of_node(weights.shape, 2, Position("s")), Site.of_stream(weights.shape, 1, Position("s"))]
    for some in (circuits, circuits[:2], sites):
        found.append(session.score(examples, some, Replacer("denoising")))
    donating = [replace(example, donors=(example.corrupt, example.clean)) for example in examples]
    found.append(session.score(donating, circuits, Replacer("resample")))
    for by_node in session.observe(examples, [1, 2], [Position("s"), Position("end")], True):
        found += by_node.values()
    for parent in circuits[:2]:
        found.append(
            session.score(examples, [without(parent, n) for n in members(parent.nodes)], parent=parent)
        )
    warm = Warm(10**8)
    found += [session.score(examples, [circuit], warm=warm) for circuit in circuits]
    found += fine_and_trained(session, examples, rng)
    found.append(circuit_logits(weights, examples, circuits[2], Replacer("zero")).cpu())
    return [
        torch.as_tensor(x)
        for x in (
            *found,
            session.attributions(examples, [0.5, 1], Catalog(weights.shape, "edge")),
            session.weight_norms(),
        )
    ]


@pytest.mark.parametrize("name", ["gpt2", "gptj", "qwen3", "gemma2", "olmo2", "attn-only", "solu"])
def test_every_path_keeps_to_its_device(name, monkeypatch):
    monkeypatch.setattr("circuitkit.engine.batches.default_budget", lambda weights: 10**8)
    monkeypatch.setattr("circuitkit.engine.training.constants.STEPS", 2)
    weights, examples = tiny(name)[1].to(CPU, torch.float32), random_examples()
    expected = everything(weights, examples)
    with pretend_gpu(has_float64=False):
        moved = weights.to(GPU, torch.float32)
        assert (moved.device, weights.device) == (GPU, CPU)
        found = everything(moved, examples)
        tokens = examples[0].clean
        probe.check(moved, tokens, ops.logits(moved, dense.final_stream(moved, Layout(examples[:1], GPU))))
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
