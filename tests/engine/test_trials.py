"""Trials and warm batches, against the slow twin and against circuits that are run from nothing."""

import random

import pytest
import torch

from benchmarks.scoring import score_circuits
from circuitkit import Graph
from circuitkit.backends.fast import trials
from circuitkit.backends.fast.compile import compile_all
from circuitkit.backends.fast.components import FastMlp
from circuitkit.circuits.circuit import empty, full, of_edges
from circuitkit.circuits.derived import without, without_edge
from circuitkit.circuits.shape import members
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.warm import BatchCache
from circuitkit.interventions import USUAL
from circuitkit.metrics import functions
from circuitkit.metrics.functions import logit_diff
from tests.engine.test_twin import CLOSE, difference
from tests.support.circuits import random_graph
from tests.support.models import FAMILIES, random_examples, tiny
from tests.support.twin import Twin

PATCHING = Replacer("patching")


def parts_of(parent, rng):
    """Without an edge, without a node, without a run of edges, and the two extremes."""
    edges, nodes = parent.edge_list(), list(members(parent.nodes))
    return [
        *(without_edge(parent, *edge) for edge in rng.sample(edges, min(6, len(edges)))),
        *(without(parent, node) for node in rng.sample(nodes, min(3, len(nodes)))),
        *(
            of_edges(parent.shape, edges[:n] + edges[n + 9 :])
            for n in rng.choices(range(len(edges) + 1), k=3)
        ),
        parent,
        empty(parent.shape),
    ]


@pytest.mark.parametrize("kind", USUAL)
@pytest.mark.parametrize("name", FAMILIES)
def test_trials_are_the_circuits_run_from_nothing(name, kind, monkeypatch):
    rng = random.Random(name + kind)
    (model, weights), examples = tiny(name), random_examples(seed=rng.random())
    how, warm, shape = Replacer(kind, compute_means(weights, examples)), BatchCache(10**8), weights.shape
    drawn = [random_graph(shape, x, rng).fit(shape, weights.d_model) for x in ("edges", "nodes", "edges")]
    for parent in (*drawn, full(shape)):
        circuits = parts_of(parent, rng)
        expected = score_circuits(weights, examples, circuits, how, logit_diff)
        for keeping, width in ((warm, 64), (None, rng.choice([1, 3]))):
            monkeypatch.setattr(trials, "MAX_TRIALS", width)
            found = score_circuits(weights, examples, circuits, how, logit_diff, parent=parent, warm=keeping)
            torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    twin = Twin(model)
    logits = twin.circuit_logits(
        Graph(edges=circuits[0].edge_names()), examples[0], twin.replacements(examples, kind)[0]
    )
    torch.testing.assert_close(found[0, 0], difference(logits, examples[0]), **CLOSE)


@pytest.fixture
def mlp_rows(monkeypatch):
    """How many rows each call of an MLP computes."""
    counts, run_mlp = [], FastMlp.output
    monkeypatch.setattr(
        FastMlp,
        "output",
        lambda mlp, stream, *hook: counts.append(len(stream)) or run_mlp(mlp, stream, *hook),
    )
    return counts


def test_trials_compute_what_is_downstream_together_and_where_it_is_read(mlp_rows):
    weights, examples, warm = tiny("gpt2")[1], random_examples(), BatchCache(10**8)
    parent = full(shape := weights.shape)
    score_circuits(weights, examples, [parent], PATCHING, logit_diff, parent=parent, warm=warm)
    mlp_rows.clear()
    circuits = [without_edge(parent, *shape.edge(f"{source}->a2.h0<k>")) for source in ("m0", "m1", "a0.h1")]
    score_circuits(weights, examples, circuits, PATCHING, logit_diff, parent=parent, warm=warm)
    assert mlp_rows == [3 * len(examples)]


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "pythia"])
@pytest.mark.parametrize("room", [10**8, 10**6, 1])
def test_warm_batches_give_the_same_values_call_after_call(name, room):
    rng, weights, examples, warm = random.Random(0), tiny(name)[1], random_examples(), BatchCache(room)
    for kind in ("edges", "positions", "nodes", "edges"):
        circuit = random_graph(weights.shape, kind, rng, 0.6).fit(weights.shape, weights.d_model)
        edits = [without(circuit, node) for node in members(circuit.nodes)]
        for some in ([circuit], edits[-1:], edits[:3], [circuit]):
            found = score_circuits(weights, examples, some, PATCHING, functions.kl, warm=warm)
            torch.testing.assert_close(found, score_circuits(weights, examples, some, PATCHING, functions.kl))


def test_an_edit_on_warm_batches_computes_only_what_it_reaches(mlp_rows):
    weights, examples, warm = tiny("gpt2")[1], random_examples(), BatchCache(10**8)
    whole = full(shape := weights.shape)
    score_circuits(weights, examples, [whole], PATCHING, logit_diff, warm=warm)
    mlp_rows.clear()
    score_circuits(weights, examples, [without(whole, shape.node("a2.h1"))], PATCHING, logit_diff, warm=warm)
    assert mlp_rows == [len(examples)]


def test_a_circuit_that_is_no_part_of_the_parent_is_refused():
    weights, examples = tiny("gpt2")[1], random_examples()
    whole = full(weights.shape)
    for parent in (without(whole, 1), without_edge(whole, *weights.shape.edge("m0->m1"))):
        with pytest.raises(ValueError, match="A trial has"):
            score_circuits(weights, examples, [whole], PATCHING, logit_diff, parent=parent)


@pytest.mark.parametrize("kind", ["patching", "mean"])
@pytest.mark.parametrize("name", ["gpt2", "pythia", "qwen3", "attn-only"])
def test_circuits_that_share_a_program_have_the_values_that_they_have_alone(name, kind):
    rng, weights, examples = random.Random(name), tiny(name)[1], random_examples(3)
    how, shape = Replacer(kind, compute_means(weights, examples)), weights.shape
    circuits = [
        random_graph(shape, x, rng).fit(shape, weights.d_model) for x in ["edges", "nodes", "positions"] * 6
    ]
    circuits += [without(circuit, shape.logits - 1) for circuit in circuits]
    assert len(compile_all(weights, circuits, together=200)) < len(circuits) / 4
    alone = torch.cat([score_circuits(weights, examples, [one], how, logit_diff) for one in circuits])
    torch.testing.assert_close(score_circuits(weights, examples, circuits, how, logit_diff), alone)
