"""Attribution scores against finite differences of the slow twin."""

import random
from dataclasses import replace

import pytest
import torch

from circuitkit.circuits.catalog import Catalog
from circuitkit.engine.attribution import part_scores
from circuitkit.metrics.functions import logit_diff, prob_diff
from tests.support.circuits import all_edges
from tests.support.models import FAMILIES, random_examples, tiny
from tests.support.twin import Twin

STEP = 4e-3  # large enough that Hugging Face's float32 norms do not drown the difference


def slope(twin, example, edge, point, squash):
    """Of the metric, as the edge's reader moves along (clean - corrupt output) of its source."""
    source, reader = edge.split("->")
    clean, corrupt = twin.run(example.clean)[1], twin.run(example.corrupt)[1]
    embedded = torch.lerp(corrupt["input"], clean["input"], point)

    def value(step):
        shift = {reader: step * (clean[source] - corrupt[source])}
        last = squash(twin.run(example.clean, embedded=embedded, shift=shift)[0][-1])
        return last[example.correct[0]] - last[example.incorrect[0]]

    return float(value(STEP) - value(-STEP)) / (2 * STEP)


def edge_scores(weights, examples, metric, points=(1.0,), budget=None):
    return part_scores(weights, examples, metric, points, Catalog(weights.shape, "edge"), budget)


def compare(name, metric, squash, points, n_edges):
    (model, weights), examples = tiny(name), random_examples(2)
    scores, twin = edge_scores(weights, examples, metric, points).mean(0), Twin(model)
    ours = dict(zip(all_edges(weights.shape), scores.tolist(), strict=True))
    largest = sorted(ours, key=lambda edge: -abs(ours[edge]))
    ends = ["<q>", "<k>", "<v>", "logits", *["m1"] * weights.shape.mlps]
    by_reader = [next(e for e in largest if e.endswith(end)) for end in ends]
    for edge in by_reader + random.Random(name).sample(largest, n_edges):
        slopes = [slope(twin, example, edge, point, squash) for example in examples for point in points]
        expected = sum(slopes) / len(slopes)
        assert ours[edge] == pytest.approx(expected, rel=2e-3, abs=1e-3 * abs(ours[largest[0]])), edge


@pytest.mark.parametrize("name", FAMILIES)
def test_eap(name):
    compare(name, logit_diff, lambda logits: logits, [1.0], 6)


@pytest.mark.parametrize("name", ["gpt2", "pythia", "gemma3"])
def test_integrated_gradients(name):
    compare(name, prob_diff, lambda logits: logits.softmax(-1), [0.25, 0.75], 1)


def test_batches_change_nothing():
    weights, examples = tiny("qwen2")[1], random_examples(7)
    whole, single = (edge_scores(weights, examples, logit_diff, [0.5, 1.0], budget) for budget in (None, 1))
    torch.testing.assert_close(whole, single, atol=1e-10, rtol=0)


def test_examples_that_share_a_prefix_have_scores_of_their_own():
    weights, [example] = tiny("gpt2")[1], random_examples(1)
    examples = [example, replace(example, correct=(3,)), replace(example, clean=(*example.clean[:-1], 7))]
    alone = torch.cat([edge_scores(weights, [one], logit_diff) for one in examples])
    torch.testing.assert_close(edge_scores(weights, examples, logit_diff), alone, atol=1e-10, rtol=0)
