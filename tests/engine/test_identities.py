"""What must hold for any circuit, whatever the engine shares or skips."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks.scoring import score_circuits
from circuitkit import Graph
from circuitkit.backends.fast.compile import compile_all
from circuitkit.circuits import derived
from circuitkit.circuits.circuit import empty, full, of_edges
from circuitkit.circuits.shape import members
from circuitkit.engine.baselines import score_baselines
from circuitkit.engine.batches import map_batches
from circuitkit.engine.means import MeanSums, compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.scoring import Scoring, Work
from circuitkit.engine.units.splitter import Splitter
from circuitkit.interventions import USUAL
from circuitkit.metrics.functions import logit_diff
from tests.support.circuits import random_graph
from tests.support.models import FAMILIES, random_examples, tiny

EXAMPLES = random_examples(11)
EXACT = {"atol": 1e-9, "rtol": 0}
KINDS = ("nodes", "edges", "positions")


def scores(weights, circuits, intervention, examples=EXAMPLES, budget=None):
    replaced = Replacer(intervention, compute_means(weights, examples, budget))
    return score_circuits(weights, examples, circuits, replaced, logit_diff, budget)


def drawn(weights, seed, kinds=KINDS):
    rng = random.Random(seed)
    return [random_graph(weights.shape, kind, rng).fit(weights.shape, weights.d_model) for kind in kinds]


@pytest.mark.parametrize("name", FAMILIES)
def test_full_is_clean_and_empty_is_corrupt(name):
    weights = tiny(name)[1]
    shape, (clean, corrupt) = weights.shape, score_baselines(weights, EXAMPLES, logit_diff)
    assert (clean - corrupt).abs().max() > 0.1
    for intervention in USUAL:
        for values in scores(weights, [full(shape), of_edges(shape, shape.all_edges())], intervention):
            torch.testing.assert_close(values, clean, **EXACT)
    torch.testing.assert_close(scores(weights, [empty(shape)], "patching")[0], corrupt, **EXACT)


@pytest.mark.parametrize("intervention", USUAL)
@pytest.mark.parametrize("name", ["gpt2", "pythia", "gemma3"])
def test_batches_and_order_change_nothing(name, intervention):
    weights = tiny(name)[1]
    circuits = drawn(weights, name + intervention, KINDS * 2)
    together = scores(weights, circuits, intervention)  # with a budget of 1, batches are also lean
    torch.testing.assert_close(scores(weights, circuits, intervention, budget=1), together, **EXACT)
    backwards = scores(weights, circuits[::-1], intervention, EXAMPLES[::-1])
    torch.testing.assert_close(backwards.flip(0, 1), together, **EXACT)


@pytest.mark.parametrize("intervention", ["patching", "mean-positional"])
@pytest.mark.parametrize("name", ["gpt2", "pythia", "qwen3", "gemma2"])
def test_a_sweep_equals_its_circuits_alone(name, intervention):
    weights, sweep = tiny(name)[1], []
    for parent in drawn(weights, name):
        sweep += [parent, *(derived.without(parent, node) for node in members(parent.nodes)), parent]
        edges = [weights.shape.edge(edge) for edge in parent.edge_names()]
        sweep += [of_edges(weights.shape, set(edges) - {edge}) for edge in edges[:: len(edges) // 6 + 1]]
    assert any(program.trace.load for program in compile_all(weights, sweep))
    replaced = Replacer(intervention, compute_means(weights, EXAMPLES))
    alone = [score_circuits(weights, EXAMPLES, [circuit], replaced, logit_diff) for circuit in sweep]
    torch.testing.assert_close(scores(weights, sweep, intervention), torch.cat(alone), **EXACT)


def test_a_node_circuit_is_every_edge_among_its_nodes():
    weights = tiny("llama")[1]
    [nodes] = drawn(weights, 1, ["nodes"])
    edges = Graph(edges=nodes.edge_names()).fit(weights.shape, weights.d_model)
    torch.testing.assert_close(*scores(weights, [nodes, edges], "mean"), **EXACT)


def test_a_pair_that_does_not_differ_scores_as_the_model():
    weights, same = tiny("gpt2")[1], [replace(example, corrupt=example.clean) for example in EXAMPLES]
    for values in scores(weights, drawn(weights, 2), "patching", same):
        torch.testing.assert_close(values, score_baselines(weights, same, logit_diff)[0], **EXACT)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_lower_precision_stays_close(name, dtype, tolerance):
    exact = tiny(name)[1]
    rounded, circuits = exact.to(exact.device, dtype), drawn(exact, 3)
    assert (rounded.dtype, rounded.layers[0].mlp.up.weight.dtype) == (torch.float32, dtype)
    for intervention in USUAL:
        error = scores(rounded, circuits, intervention) - scores(exact, circuits, intervention)
        assert 0 < error.abs().max() < tolerance


def test_a_caller_may_settle_for_the_first_circuits():
    weights = tiny("gpt2")[1]
    circuits = drawn(weights, 4, KINDS * 30)
    scoring, asked = (
        Scoring(
            weights,
            logit_diff,
            Work(EXAMPLES, circuits, Replacer("zero"), Splitter(weights, {}, budget=50_000)),
        ),
        [],
    )
    for progress in scoring:
        if progress.is_first_batch and progress.n_done > 2:
            asked.append(progress.n_done)
            scoring.ask_only_for(progress.n_done)
    [count] = asked
    assert count < len(circuits) and not progress.is_first_batch
    torch.testing.assert_close(scoring.values(), scores(weights, circuits[:count], "zero"), **EXACT)


def test_unfinished_work_gives_no_values():
    weights = tiny("gpt2")[1]
    scoring = Scoring(
        weights,
        logit_diff,
        Work(EXAMPLES, drawn(weights, 4), Replacer("zero"), Splitter(weights, {}, budget=50_000)),
    )
    next(progress for progress in scoring if not progress.is_first_batch)
    with pytest.raises(RuntimeError, match="unfinished"):
        scoring.values()


def test_batches_halve_when_memory_runs_out(caplog):
    def work(batch):
        torch.empty(2**50 if len(batch) > 2 else 1)
        return [example.row for example in batch]

    done = list(map_batches(tiny("gpt2")[1], EXAMPLES, work))
    assert sorted(row for _, rows in done for row in rows) == list(range(11))
    assert all(numbers == rows for numbers, rows in done)
    assert "continuing with 5" in caplog.text
    assert "continuing with 2" in caplog.text
    with pytest.raises(RuntimeError, match="allocate"):
        list(map_batches(tiny("gpt2")[1], EXAMPLES, lambda batch: torch.empty(2**50)))


def test_long_prompts_attend_a_few_heads_at_a_time(monkeypatch):
    weights = tiny("gemma2")[1]
    circuits = drawn(weights, 5)
    whole = scores(weights, circuits, "patching")
    monkeypatch.setattr("circuitkit.backends.fast.components.MAX_SCORES", 1000)
    torch.testing.assert_close(scores(weights, circuits, "patching"), whole, **EXACT)


def test_means_without_positions_are_the_same_means():
    weights = tiny("gemma2")[1]
    (sums := MeanSums(weights, EXAMPLES, positional=False)).add(EXAMPLES)
    flat = score_circuits(weights, EXAMPLES, drawn(weights, 6), Replacer("mean", sums.means()), logit_diff)
    torch.testing.assert_close(flat, scores(weights, drawn(weights, 6), "mean"), **EXACT)
