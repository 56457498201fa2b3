"""Drawings tell the truth, on seeded random circuits and on a real one."""

import random

import numpy
import pytest

from circuitkit import Graph
from circuitkit.circuits.derived import random_edges
from circuitkit.circuits.shape import Shape
from circuitkit.report.graphs.layout import BOX_HEIGHT, lay_out
from circuitkit.report.graphs.picture import Picture
from circuitkit.report.graphs.scene import BY_LAYER, edge_counts, foldings, scene
from tests.support.lab import ROOT


def random_graph(seed):
    rng = random.Random(seed)
    edges = random_edges(Shape(*[(12, 12), (4, 4), (20, 3), (6, 8)][seed % 4]), 220, rng).edge_names()
    nodes = sorted(Graph(edges=edges).node_names)
    groups = {name: rng.sample(nodes, 5) for name in "ab"}
    return Graph(edges=edges, scores={name: rng.gauss(0, 1) for name in edges}, groups=groups)


def boxes_entered(curve, frames):
    points, t = numpy.array(curve.points), numpy.linspace(0, 1, 60)[:, None]
    weights = (1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3
    line = numpy.concatenate(
        [
            sum(w * point for w, point in zip(weights, points[start:], strict=False))
            for start in range(0, len(points) - 1, 3)
        ]
    )
    middles, halves = [(x.x, x.y) for x in frames], [(x.width / 2, BOX_HEIGHT / 2) for x in frames]
    return set(numpy.flatnonzero((abs(line[:, None] - middles) < halves).all(2).any(0)))


@pytest.mark.parametrize("seed", [*range(6), "top-324"])
def test_an_arrow_enters_no_other_box_and_ends_at_its_target(seed):
    real = ROOT / "benchmarks/workload/circuits/top-324.json"
    picture = Picture.of(Graph.from_file(real) if seed == "top-324" else random_graph(seed), {})
    for folding in foldings(picture).values():
        for count in edge_counts(picture):
            shown = scene(picture, count, folding)
            layout = lay_out(shown)
            for arrow, curve in zip(shown.arrows, layout.curves, strict=True):
                assert boxes_entered(curve, layout.frames) <= {arrow.source, arrow.target}
                for (x, y), frame in (
                    (curve.points[0], layout.frames[arrow.source]),
                    (curve.tip, layout.frames[arrow.target]),
                ):
                    assert abs(x - frame.x) < frame.width / 2 + 4 and abs(y - frame.y) < BOX_HEIGHT / 2 + 4
            if shown.is_layered:
                assert all(layout.frames[x.source].y > layout.frames[x.target].y for x in shown.arrows)


def test_folding_keeps_opposite_signs_apart():
    scores = {"input->a0.h0<v>": 1, "input->a0.h1<v>": 1, "a0.h0->logits": 2, "a0.h1->logits": -2}
    picture = Picture.of(Graph(edges=list(scores), scores=scores), {})
    shown = scene(picture, 4, foldings(picture)[BY_LAYER])
    into_logits = [arrow for arrow in shown.arrows if shown.boxes[arrow.target].name == "logits"]
    assert sorted((arrow.tone, arrow.weight) for arrow in into_logits) == [("helps", 1), ("hurts", 1)]


def test_neurons_are_drawn_and_a_large_background_is_named():
    neurons = {f"m{number % 2}.n{number}": float(number) for number in range(70)}
    heads = [f"a{layer}.h{head}" for layer in range(12) for head in range(12)]
    shown = scene(Picture.of(Graph(nodes=[*neurons, *heads], background=["a*"]), neurons), 0, {})
    assert {box.name for box in shown.boxes} == {
        "input",
        "logits",
        *list(neurons)[10:],
        "m0: 5 more",
        "m1: 5 more",
    }
    assert "is not drawn: a*" in shown.caption
