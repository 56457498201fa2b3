"""Denoising, noising, resampling, maps and what heads do, against the slow twin and Hugging Face's hooks."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks.scoring import score_circuits
from circuitkit import Graph
from circuitkit.circuits.circuit import Circuit, empty
from circuitkit.circuits.positions import Position
from circuitkit.circuits.sites import Site
from circuitkit.engine.baselines import score_baselines
from circuitkit.engine.heads import observe
from circuitkit.engine.replacement import Replacer
from circuitkit.metrics.functions import answer_logprob_diff, logit_diff
from circuitkit.prompts.donors import with_donors
from circuitkit.prompts.pairing import counterparts
from tests.engine.test_twin import CLOSE, difference, logits_of
from tests.support.circuits import SPLICES, random_graph
from tests.support.models import FAMILIES, random_examples, tiny
from tests.support.twin import Twin, first

POSITIONS = [Position("s", 1), Position("end"), Position("", 0)]
EXACT = {"atol": 1e-9, "rtol": 0}


def listed(graph, weights):
    return graph.fit(weights.shape, weights.d_model, as_listed=True)


def unequal(examples):
    """Some corrupt prompts gain a token, and some lose one."""
    changed = [
        replace(e, corrupt=(*e.corrupt[:3], *(7, 8, 9)[: e.row % 3], *e.corrupt[4:])) for e in examples
    ]
    return [
        e if len(e.clean) == len(e.corrupt) else replace(e, counterparts=counterparts(e.clean, e.corrupt))
        for e in changed
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_splices_are_the_twins(name):
    (model, weights), examples, rng = tiny(name), random_examples(3), random.Random(name)
    graphs = [random_graph(weights.shape, kind, rng, 0.2) for kind in ("edges", "nodes", "positions")]
    graphs.append(Graph(nodes=["input"]))
    for kind in SPLICES:
        circuits, replacer = [listed(graph, weights) for graph in graphs], Replacer(kind)
        values = score_circuits(weights, examples, circuits, replacer, logit_diff)
        expected = [[difference(Twin(model).spliced_logits(g, e, kind), e) for e in examples] for g in graphs]
        torch.testing.assert_close(values, torch.tensor(expected), **CLOSE)
        as_trials = score_circuits(weights, examples, circuits[:2], replacer, logit_diff)
        torch.testing.assert_close(as_trials, values[:2], **EXACT)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_site_is_the_circuit_of_its_node(name):
    weights, shape = tiny(name)[1], tiny(name)[1].shape
    examples = [replace(e, correct=(*e.correct, 3), whole=e.row < 2) for e in unequal(random_examples())]
    sites = [Site.of_node(shape, node, at) for at in POSITIONS for node in range(shape.logits - 1, 0, -1)]
    circuits = [Circuit(shape, site.nodes, None, site.places) for site in sites]
    assert [site.key for site in sites] == [circuit.key for circuit in circuits]
    for kind in SPLICES:
        fast, plain = (
            score_circuits(weights, examples, some, Replacer(kind), answer_logprob_diff)
            for some in (sites, circuits)
        )
        torch.testing.assert_close(fast, plain, **EXACT)


@pytest.mark.parametrize("name", ["gpt2", "pythia", "qwen3", "gemma2", "olmo2"])
def test_a_stream_site_is_a_hook_after_its_layer(name):
    (model, weights), examples = tiny(name), random_examples(3)
    sites = [Site.of_stream(weights.shape, layer, at) for at in POSITIONS for layer in range(3)]

    def by_hooks(site, example):
        layer, seen, index = Twin(model).layers[site.layer], [], example.index(*site.positions)

        def splice(module, given, out):
            seen.append(stream := out[0] if isinstance(out, tuple) else out)
            stream[:, index] = seen[0][:, index]

        with layer.register_forward_hook(splice):
            logits_of(model, example.clean)
            return difference(logits_of(model, example.corrupt), example)

    expected = torch.tensor([[by_hooks(site, example) for example in examples] for site in sites])
    values = score_circuits(weights, examples, sites, Replacer("denoising"), logit_diff)
    torch.testing.assert_close(values, expected, **CLOSE)


def test_splicing_nothing_or_the_input_gives_the_baselines_on_unequal_pairs():
    weights, examples = tiny("gpt2")[1], unequal(random_examples(8))
    clean, corrupt = score_baselines(weights, examples, logit_diff)
    circuits = [empty(weights.shape), listed(Graph(nodes=["input"]), weights)]
    for kind, expected in (("denoising", [corrupt, clean]), ("noising", [clean, corrupt])):
        values = score_circuits(weights, examples, circuits, Replacer(kind), logit_diff)
        torch.testing.assert_close(values, torch.stack(expected), **EXACT)


def test_resampling_is_the_mean_of_patching_from_each_donor():
    (model, weights), pool = tiny("llama"), [replace(e, group="") for e in random_examples(12)]
    examples, graph = with_donors(pool[:4], pool + pool, 3, seed=0), Graph(nodes=["m0", "a1.h2@s", "a2.h0"])
    assert [len(set(e.donors) - {e.clean}) for e in examples] == [3, 2, 3, 2]
    assert examples == with_donors(pool[:4], pool[::-1], 3, seed=0) != with_donors(pool[:4], pool, 3, seed=1)
    twin, circuit = Twin(model), graph.fit(weights.shape, weights.d_model)
    expected = [
        sum(difference(twin.circuit_logits(graph, e, twin.run(donor)[1]), e) for donor in e.donors)
        / len(e.donors)
        for e in examples
    ]
    [values] = score_circuits(weights, examples, [circuit], Replacer("resample"), logit_diff)
    torch.testing.assert_close(values, torch.stack(expected), **CLOSE)


@pytest.mark.parametrize("name", ["gpt2", "pythia", "mistral", "qwen3", "gemma2", "olmo2"])
def test_attention_and_direct_effects_are_the_models(name):
    (model, weights), examples = tiny(name), random_examples()
    shape, twin = weights.shape, Twin(model)
    seen = observe(weights, examples, range(1, shape.logits), POSITIONS)
    norm, unembedding = first(twin.body, "ln_f", "final_layer_norm", "norm"), model.get_output_embeddings()
    patterns, effects = 0, dict.fromkeys(shape.names(nodes=True), 0)
    for example in examples:
        at, streams = [example.index(position) for position in POSITIONS], []
        with norm.register_forward_pre_hook(lambda module, given, to=streams: to.append(given[0][0, -1])):
            layers = model(torch.tensor([example.clean]), output_attentions=True).attentions
        patterns += torch.cat(layers)[:, :, at][..., at] / len(examples)
        [last], outputs = streams, twin.run(example.clean)[1]
        centred = (lambda x: x - x.mean()) if weights.final_norm.centre else (lambda x: x)
        divisor = (centred(last).square().mean() + weights.final_norm.eps).sqrt()
        for node in effects:
            logits = unembedding.weight @ (centred(outputs[node][-1]) / divisor * weights.final_norm.weight)
            effects[node] += difference(logits[None], example) / len(examples)
    torch.testing.assert_close(
        torch.stack([*seen.attention.values()]), patterns.flatten(0, 1).double(), **CLOSE
    )
    torch.testing.assert_close(
        {shape.node_names[node]: x for node, x in seen.effects.items()}, effects, **CLOSE
    )
