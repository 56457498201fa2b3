"""Mixtures of experts and hybrids on the general back end, against plain hooks."""

import random
from dataclasses import replace
from functools import cache

import numpy
import pytest
import torch

from benchmarks.tiny_models import tiny_model
from circuitkit import Graph, InputError
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.positions import Position
from circuitkit.circuits.units import UnitSpace
from circuitkit.engine.heads import observe
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.routing import expert_use, rerouting
from circuitkit.engine.session import Session
from circuitkit.metrics.functions import logit_diff
from circuitkit.models.bridging import bridged
from circuitkit.prompts.example import Example
from tests.support.models import VOCAB, random_examples
from tests.support.plain_hooks import PlainHooks

_FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 5.0, 7.0]}
_LONG = {"rope_type": "longrope", "rope_theta": 50.0, "original_max_position_embeddings": 6, **_FACTORS}
_TWO = {"num_hidden_layers": 2}
_HYBRID = {**_TWO, "layer_types": ["linear_attention", "full_attention"]}
_WINDOWS = {**_TWO, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "Qwen3-MoE": ("qwen3_moe", _TWO),
    "Mixtral": ("mixtral", _TWO),
    "OLMoE": ("olmoe", _TWO),
    "gpt-oss": ("gpt_oss", _TWO),
    "DeepSeek-V3": ("deepseek_v3", _TWO),
    "Qwen3.5": ("qwen3_5_text", _HYBRID),
    "Qwen3-Next": ("qwen3_next", _HYBRID),
    "Nemotron-H": ("nemotron_h", {"moe_latent_size": 12}),
    "Gemma 4": ("gemma4_text", _WINDOWS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "Gemma 4 MoE": ("gemma4_text", _WINDOWS | {"enable_moe_block": True}),
    "OLMo 3": ("olmo3", _WINDOWS),
    "SmolLM3": ("smollm3", _TWO | {"no_rope_layer_interval": 2}),
    "Granite": (
        "granite",
        _TWO | {"residual_multiplier": 0.4, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    ),
    "Phi-3 long": ("phi3", _TWO | {"rope_parameters": _LONG, "original_max_position_embeddings": 6}),
}
MIXTURES = [*list(FAMILIES)[:5], "Qwen3-Next", "Nemotron-H", "Gemma 4 MoE"]
EXAMPLES = [replace(example, group="") for example in random_examples(2)]  # of 6 and 8 tokens


@cache
def loaded(family):
    kind, settings = FAMILIES[family]
    model = tiny_model(kind, VOCAB, **settings)
    return model, bridged(model), PlainHooks(model)


def scored(network, graph, intervention, examples=EXAMPLES):
    session = Session(network, logit_diff)
    circuit = replace(graph, d_mlp=network.d_mlp).fit(network.shape, 32, as_listed=intervention == "noising")
    replacer = Replacer(intervention, compute_means(network, examples), process_weights=False)
    return session.score(examples, [circuit] * 2, replacer, splitter=session.splitter([circuit], examples))


def check(family, graph, interventions):
    _, network, plain = loaded(family)
    for name in interventions:
        expected = [
            plain.logit_diff(
                x, plain.replacements(x, EXAMPLES, name), graph.nodes, graph.edges, name == "noising"
            )
            for x in EXAMPLES
        ]
        numpy.testing.assert_allclose(scored(network, graph, name), [expected] * 2, atol=2e-4, err_msg=name)


def placed(names, rng):
    return [name + rng.choice(["", "", "@end", "@s..end"]) for name in names]


@pytest.mark.parametrize("family", FAMILIES)
def test_nodes_and_edges_equal_plain_hooks(family):
    shape, rng = loaded(family)[1].shape, random.Random(family)
    nodes, edges = (rng.sample(names, 2 * len(names) // 3) for names in map(shape.names, (True, False)))
    check(family, Graph(placed(nodes, rng)), ["patching", "zero", "mean"])
    check(family, Graph(edges=edges, shape=shape), ["patching", "mean"])


@pytest.mark.parametrize("family", MIXTURES)
def test_experts_and_heads_together_equal_plain_hooks(family):
    network, rng = loaded(family)[1], random.Random(family)
    sites = UnitSpace(network.shape, network.d_mlp).sites_of("expert")
    experts = [site.unit_name(number) for site in sites for number in (0, 2, 3, site.width - 1)]
    heads = [name for name in network.shape.names(nodes=True) if name.startswith("a")]
    graph = Graph(placed([*experts, *rng.sample(heads, 5)], rng))
    check(family, graph, ["patching", "zero", "mean", "noising"])


@pytest.mark.parametrize("family", ["Qwen3-Next", "Nemotron-H", "Gemma 4 MoE", "DeepSeek-V3"])
def test_an_edges_score_is_the_slope_of_its_gate(family):
    _, network, plain = loaded(family)
    example, shape = EXAMPLES[0], network.shape
    scores = Session(network, logit_diff).attributions([example], [1.0], Catalog(shape, "edge"))[0]
    replaced, names = plain.replacements(example, EXAMPLES, "patching"), shape.names(nodes=False)
    gates = {name: torch.ones((), requires_grad=True) for name in names}
    logits = plain.run(example.clean, kept=lambda *ends: gates["->".join(ends)], replaced=replaced)[0]
    slopes = torch.autograd.grad(logits[example.correct[0]] - logits[example.incorrect[0]], [*gates.values()])
    numpy.testing.assert_allclose(scores, torch.stack(slopes), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("family", ["Qwen3-Next", "Gemma 4 MoE"])
def test_an_experts_score_is_the_slope_of_its_gate(family):
    _, network, plain = loaded(family)
    example = EXAMPLES[0]
    catalog = Catalog(network.shape, "expert", UnitSpace(network.shape, network.d_mlp).sites_of("expert"))
    scores = Session(network, logit_diff).attributions([example], [1.0], catalog)[0]
    replaced = plain.replacements(example, EXAMPLES, "patching")
    gates = {catalog.name(entry): torch.ones((), requires_grad=True) for entry in range(len(catalog))}

    def output(name, live):
        return replaced[name] + gates[name] * (live - replaced[name]) if name in gates else live

    logits = plain.run(example.clean, output)[0]
    slopes = torch.autograd.grad(logits[example.correct[0]] - logits[example.incorrect[0]], [*gates.values()])
    numpy.testing.assert_allclose(scores, torch.stack(slopes), atol=2e-3, rtol=2e-3)


def test_a_pair_across_the_long_rotary_threshold_keeps_each_prompts_own_table():
    model, network, _ = loaded("Phi-3 long")
    pair = Example(
        (60, 1, 2, 3, 4, 5), (60, 1, 2, 9, 8, 7, 4, 5), (3,), (4,), counterparts=(0, 1, 2, 5, 6, 7)
    )
    own = [model(torch.tensor([tokens])).logits[0, -1] for tokens in (pair.clean, pair.corrupt)]
    expected = [float(logits[3] - logits[4]) for logits in own]
    everything = Graph(network.shape.names(nodes=True))
    assert scored(network, everything, "patching", [pair, *EXAMPLES])[0, 0] == pytest.approx(
        expected[0], abs=1e-4
    )
    assert Session(network, logit_diff).baselines([pair, *EXAMPLES])[:, 0] == pytest.approx(
        expected, abs=1e-4
    )


def chosen_experts(model, tokens, hooks=()):
    """Return each layer's choices [token after BOS, k], in order."""
    seen = []
    handles = [
        x.mlp.experts.register_forward_pre_hook(lambda _, given: seen.append(given[1]))
        for x in model.model.layers
    ]
    handles += [module.register_forward_hook(hook) for module, hook in hooks]
    model(torch.tensor([tokens]))
    for handle in handles:
        handle.remove()
    return torch.stack(seen)[:, 1:].sort().values


def test_routing_counts_equal_the_routers_own_choices():
    model, network, _ = loaded("Mixtral")
    examples = random_examples(5)
    own = torch.cat([chosen_experts(model, example.clean) for example in examples], dim=1)
    use = expert_use(network, examples, None)
    for layer in range(2):
        torch.testing.assert_close(use[layer][0], own[layer].flatten().bincount(minlength=6) / own.shape[1])
        assert float(use[layer][1].sum()) == pytest.approx(1)

    silenced = [(model.model.layers[0].self_attn.o_proj, lambda _, given, out: 0 * out)]
    changed = (
        torch.cat([chosen_experts(model, example.clean, silenced) for example in examples], dim=1) != own
    )
    circuit = Graph(removed=[f"a0.h{head}" for head in range(4)]).fit(network.shape, 32)
    [found] = rerouting(Session(network, logit_diff).splitter([]), examples, [circuit], Replacer("zero"))
    assert found == pytest.approx([float(x.float().mean()) for x in (changed.any(2).any(0), changed.any(2))])
    assert 0 < found.a_layer < found.anywhere


def test_a_head_of_linear_attention_has_one_reader_and_no_pattern():
    network = loaded("Qwen3.5")[1]
    shape = network.shape
    circuit = Graph(edges=["input->a0.h1", "a0.h1->a1.h2", "a1.h2->logits"]).fit(shape, 32)
    assert circuit.edge_names() == ["input->a0.h1", *(f"a0.h1->a1.h2<{x}>" for x in "qkv"), "a1.h2->logits"]
    with pytest.raises(InputError, match=r"no separate q, k and v.*`input->a0.h1`"):
        Graph(edges=["input->a0.h1<v>"]).fit(shape, 32)
    nodes = [shape.node("a0.h1"), shape.node("a1.h2")]
    observed = observe(network, EXAMPLES, nodes, [Position("end")])
    assert (list(observed.attention), list(observed.effects)) == (nodes[1:], nodes)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        (
            "gemma4_text",
            {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCAB},
            "do not add up",
        ),
        (
            "gemma4_text",
            {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
            "cannot run",
        ),
        ("falcon_h1", {}, "side by side"),
        ("modernbert-decoder", {}, "further layers"),
        ("opt", {"do_layer_norm_before": False}, "norm"),
    ],
)
def test_the_check_at_load_refuses_what_is_wired_otherwise(kind, settings, reason):
    with pytest.raises(InputError, match=reason):
        bridged(tiny_model(kind, VOCAB, **settings))
