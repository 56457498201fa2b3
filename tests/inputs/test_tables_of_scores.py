"""Scores that are one array select what the same scores by name do, and never name the other entries."""

import random
import tracemalloc

import numpy
import pytest

from circuitkit import Graph
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.claims import claim_of
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.circuits.shape import Shape


@pytest.mark.parametrize("seed", range(30))
def test_an_array_selects_what_names_do(seed):
    rng = random.Random(seed)
    shape = Shape(3, 2, parallel=rng.random() < 0.5)
    catalog = Catalog(shape, "edge", places=rng.choice([(), ("0", "end")]))
    table = ScoreTable(catalog, numpy.random.default_rng(seed).normal(size=len(catalog)).astype("float32"))
    background = rng.choice([[], ["m1"], ["a1.*", "m0->logits"], ["m*->a2.*"]])
    ours, named = (Graph(scores=x, shape=shape, background=background) for x in (table, dict(table)))
    for absolute in (True, False):
        n = rng.randrange(len(named.ranked()))
        assert list(ours.ranked(absolute)) == named.ranked(absolute)
        assert ours.ranked(absolute)[-1] == named.ranked(absolute)[-1]
        for select, amount in (("top_n", n), ("greedy", n), ("threshold", 0.7)):
            assert (
                getattr(ours, select)(amount, absolute).edges
                == getattr(named, select)(amount, absolute).edges
            )


def test_ties_stay_in_the_catalogs_order():
    catalog = Catalog(Shape(2, 2), "edge")
    graph = Graph(scores=ScoreTable(catalog, numpy.ones(len(catalog), "float32")), shape=catalog.shape)
    assert graph.ranked()[:5] == catalog.shape.names(nodes=False)[:5]


def test_a_deep_models_edges_have_no_names():
    catalog = Catalog(Shape(40, 32), "edge")
    table = ScoreTable(catalog, numpy.random.default_rng(0).random(len(catalog), "float32"))
    graph = Graph(scores=table, shape=catalog.shape, background=["m1*->logits"])
    tracemalloc.start()
    circuit = graph.greedy(20).fit(catalog.shape, 24)
    claim_of(circuit, graph.background).control(random.Random(0))
    assert len(graph.top_n(100).edges) == 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert catalog.is_large and peak < 16 * len(catalog)  # a name alone takes 60 bytes
