"""Aligned pairs of unequal length, and means counted from the end, against the slow twin."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.circuit import empty, full
from circuitkit.circuits.derived import without
from circuitkit.circuits.shape import members
from circuitkit.engine.means import MeanSums
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.metrics.functions import answer_logprob, logit_diff
from circuitkit.prompts.pairing import counterparts
from tests.engine.test_twin import difference
from tests.support.circuits import random_graph
from tests.support.models import FAMILIES, random_examples, tiny
from tests.support.twin import Twin, first

prompts = some.lists(some.integers(0, 3), min_size=1, max_size=8)


@pytest.mark.parametrize(
    ("clean", "corrupt", "paired"),
    [
        ("abXYcd", "abZcd", "abZZcd"),
        ("abXcd", "abYZcd", "abZcd"),
        ("abXcd", "abcd", "abbcd"),
        ("abcd", "abXcd", "abcd"),
        ("Xcd", "cd", "ccd"),
        ("ab", "abcd", "ad"),
        ("abcd", "ab", "abbb"),
    ],
)
def test_the_rule(clean, corrupt, paired):
    assert "".join(corrupt[index] for index in counterparts(clean, corrupt)) == paired


@given(prompts, prompts)
def test_counterparts_keep_their_order_and_both_ends(clean, corrupt):
    found = counterparts(clean, corrupt)
    assert (len(found), found[-1], list(found)) == (len(clean), len(corrupt) - 1, sorted(found))
    assert len(clean) != len(corrupt) or found == tuple(range(len(clean)))
    framed = counterparts([7, 8, *clean, 9, 7], [7, 8, *corrupt, 9, 7])
    assert (framed[:2], framed[-2:]) == ((0, 1), (len(corrupt) + 2, len(corrupt) + 3))


def unequal_examples():
    """The first two differ only in a corrupt token that nothing pairs with."""
    a, b, c, d, e = random_examples()
    a = replace(a, corrupt=(*a.clean[:2], 11, 12, *a.clean[3:]))
    examples = [
        a,
        replace(a, corrupt=(*a.clean[:2], 13, 12, *a.clean[3:])),
        replace(b, corrupt=(*b.clean[:2], 14, *b.clean[5:])),
        replace(c, corrupt=c.clean[:4]),
        d,
        replace(e, corrupt=(*e.corrupt, 15, 16)),
    ]
    return [
        replace(x, counterparts=counterparts(x.clean, x.corrupt)) if len(x.clean) != len(x.corrupt) else x
        for x in examples
    ]


def replacement(twin, example):
    """Each output of the corrupt run, at the counterparts. `input` brings its learned position."""
    at = list(example.counterparts or range(len(example.clean)))
    outputs = {name: value[at] for name, value in twin.run(example.corrupt)[1].items()}
    if (table := first(twin.body, "wpe", "embed_positions", "pos")) is not None:
        learned = table.weight[getattr(table, "offset", 0) :]
        outputs["input"] = outputs["input"] + learned[at] - learned[: len(at)]
    return outputs


@pytest.mark.parametrize("name", FAMILIES)
def test_patching_at_counterparts(name):
    (model, weights), examples, rng = tiny(name), unequal_examples(), random.Random(0)
    twin, session, shape = Twin(model), Session(weights, logit_diff), weights.shape
    ends = session.score(examples, [full(shape), empty(shape)])
    assert ends == pytest.approx(session.baselines(examples), abs=1e-6)
    replaced = [replacement(twin, example) for example in examples]
    for kind in ("positions", "edges"):
        circuit = (graph := random_graph(shape, kind, rng)).fit(shape, 24)
        expected = [
            difference(twin.circuit_logits(graph, *pair), pair[0])
            for pair in zip(examples, replaced, strict=True)
        ]
        assert session.score(examples, [circuit])[0] == pytest.approx(
            torch.tensor(expected).numpy(), abs=1e-4
        )
    trials = [without(circuit, node) for node in members(circuit.nodes)]
    assert session.score(examples, trials, parent=circuit) == pytest.approx(
        session.score(examples, trials), abs=1e-6
    )


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_gradients_at_counterparts(name):
    """An edge's score is the slope of the metric as that edge moves towards its replacement."""
    (model, weights), examples = tiny(name), unequal_examples()
    twin, names, step = Twin(model), weights.shape.names(nodes=False), 4e-3
    scores = Session(weights, logit_diff).attributions(examples, [1.0], Catalog(weights.shape, "edge"))
    for number, example in enumerate(examples):
        clean, replaced = twin.run(example.clean)[1], replacement(twin, example)
        for edge in ("input->m0", "m0->a1.h2<k>", "a1.h0->logits"):
            source, reader = edge.split("->")
            change = (clean[source] - replaced[source]) * step
            up, down = (
                difference(twin.run(example.clean, shift={reader: x})[0], example) for x in (change, -change)
            )
            assert scores[number, names.index(edge)] == pytest.approx(
                float(up - down) / (2 * step), abs=2e-3, rel=2e-3
            )


def test_whole_answers_at_counterparts():
    weights = tiny("gpt2")[1]
    examples = [replace(e, correct=(3, 4, 5), incorrect=(), whole=True) for e in unequal_examples()]
    session = Session(weights, answer_logprob)
    ends = session.score(examples, [full(weights.shape), empty(weights.shape)])
    assert ends == pytest.approx(session.baselines(examples), abs=1e-6)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_means_from_the_end(name):
    (model, weights), rng = tiny(name), random.Random(1)
    examples = [replace(example, from_end=True, group="") for example in random_examples()]
    twin, session = Twin(model), Session(weights, logit_diff)
    runs, graph = (
        [twin.run(example.clean)[1] for example in examples],
        random_graph(weights.shape, "nodes", rng),
    )

    def mean(source, length):
        columns = [[run[source][0] for run in runs]]
        columns += [
            [run[source][-back] for run in runs if len(run[source]) > back]
            for back in range(length - 1, 0, -1)
        ]
        return torch.stack([torch.stack(column).mean(0) for column in columns])

    (sums := MeanSums(session.model, examples)).add(examples)
    means = sums.means()
    replacer = Replacer("mean-positional", means, True)
    found = session.score(examples, [graph.fit(weights.shape, 24)], replacer)[0]
    for value, example in zip(found, examples, strict=True):
        logits = twin.circuit_logits(
            graph, example, {source: mean(source, len(example.clean)) for source in runs[0]}
        )
        assert value == pytest.approx(float(difference(logits, example)), abs=1e-4)
