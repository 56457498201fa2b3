"""The general back end against the fast one, and against plain hooks on families that only it runs."""

import random
from functools import cache

import pytest
import torch

from circuitkit import Graph
from circuitkit.circuits.catalog import Catalog
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.metrics.functions import logit_diff
from circuitkit.models.bridging import bridged
from tests.support.circuits import random_graph
from tests.support.everything import everything
from tests.support.models import CONFIGS, OTHER_CONFIGS, random_examples, random_model, tiny


@cache
def general(name):
    model = tiny(name)[0] if name in CONFIGS else random_model(name).double()
    return model, bridged(model)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CONFIGS)))
def test_the_back_ends_agree_on_random_circuits_of_every_kind(seed, name, monkeypatch):
    monkeypatch.setattr("circuitkit.training.constants.STEPS", 2)
    examples = random_examples(seed=seed)
    expected, found = (everything(model, examples, seed) for model in (tiny(name)[1], general(name)[1]))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def hooked_value(model, example, kept):
    """Patch every head and MLP that is not kept, on the model's own modules."""
    modules = {}
    for number, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        modules |= {
            f"a{number}": getattr(attention, "o_proj", None) or attention.dense,
            f"m{number}": layer.mlp,
        }
    corrupt = {}

    def run(tokens, change):
        hooks = [
            module.register_forward_hook(lambda _, given, out, name=name: change(name, out))
            if name.startswith("m")
            else module.register_forward_pre_hook(lambda _, given, name=name: change(name, given[0]))
            for name, module in modules.items()
        ]
        logits = model(torch.tensor([tokens])).logits[0, -1]
        for hook in hooks:
            hook.remove()
        return logits[example.correct[0]] - logits[example.incorrect[0]]

    def patched(name, live):
        if name.startswith("m"):
            return live if name in kept else corrupt[name]
        heads = zip(live.chunk(4, -1), corrupt[name].chunk(4, -1), strict=True)
        return torch.cat(
            [ours if f"{name}.h{n}" in kept else theirs for n, (ours, theirs) in enumerate(heads)], -1
        )

    run(example.corrupt, corrupt.setdefault)
    return run(example.clean, patched)


@pytest.mark.parametrize("name", OTHER_CONFIGS)
def test_a_family_with_no_code_of_its_own(name):
    (model, network), examples, rng = general(name), random_examples(), random.Random(name)
    session, shape = Session(network, logit_diff), network.shape
    for graph in (random_graph(shape, "nodes", rng) for _ in range(3)):
        expected = torch.stack([hooked_value(model, example, graph.nodes) for example in examples])
        of_nodes = graph.fit(shape, network.d_model)
        of_edges = Graph(edges=of_nodes.edge_names()).fit(shape, network.d_model)
        for values in session.score(examples, [of_nodes, of_edges]):
            torch.testing.assert_close(torch.from_numpy(values), expected, atol=5e-5, rtol=0)

    # Along the line between the embeddings, the gradients at the edges out of `input` add up to the whole
    # change.
    points, catalog = [(n + 0.5) / 64 for n in range(64)], Catalog(shape, "edge")
    scores = session.attributions(examples[:1], points, catalog)[0]
    clean, corrupt = session.baselines(examples[:1])[:, 0]
    of_input = [shape.edge_number(0, reader) for reader in shape.all_readers]
    assert scores[of_input].sum() == pytest.approx(clean - corrupt, rel=0.02, abs=0.01)
    assert session.score(
        examples[:1], [Graph(edges=[]).fit(shape, network.d_model)], Replacer("patching")
    ) == pytest.approx(corrupt, abs=1e-5)
