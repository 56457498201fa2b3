"""Knockouts, steering, directions, generation and loss, against plain hooks and passes with no cache."""

import random
from dataclasses import replace

import numpy
import pytest
import torch

from circuitkit import Graph, InputError
from circuitkit.backends.general.caching import Timeline
from circuitkit.circuits.positions import END, EVERYWHERE
from circuitkit.engine.answers import continued
from circuitkit.engine.logits import circuit_logits
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.texts.generation import Prompt, generate
from circuitkit.engine.texts.losses import losses
from circuitkit.engine.texts.one_pass import Intervened, WholeModel
from circuitkit.interventions import is_splice
from circuitkit.metrics.functions import logit_diff
from circuitkit.prompts.decoding import Decoding
from circuitkit.prompts.example import Example
from circuitkit.prompts.pairing import counterparts
from tests.engine.test_architectures import FAMILIES as GENERAL
from tests.engine.test_architectures import loaded
from tests.support.circuits import random_graph
from tests.support.models import FAMILIES, VOCAB, random_examples, tiny
from tests.support.plain_changes import PlainChanges

EXAMPLES = [replace(example, group="") for example in random_examples(4)]
UNEQUAL = [
    replace(
        e, corrupt=(other := (*e.corrupt[:2], 7, *e.corrupt[2:])), counterparts=counterparts(e.clean, other)
    )
    for e in EXAMPLES[:2]
]
CHANGES = ["knockout-zero", "knockout-mean", "noising", "steer -1.5"]
N_NEW = 4


class Case:
    def __init__(self, network, graph, intervention, examples=EXAMPLES):
        self.session, self.examples = Session(network, logit_diff), examples
        graph = replace(graph, d_mlp=network.d_mlp)
        self.circuit = graph.fit(network.shape, network.d_model, as_listed=is_splice(intervention))
        self.replacer = Replacer(intervention, compute_means(network, examples), process_weights=False)
        self.splitter = self.session.splitter([self.circuit], examples)

    def generated(self):
        one = Intervened(self.splitter, self.circuit, self.replacer, END)
        return generate(one, [Prompt(example, 0) for example in self.examples], Decoding(N_NEW), ())

    def likeliest_without_cache(self, texts):
        """The token that follows each start of each text."""
        starts = [
            continued(e, tuple(new[:n]))
            for e, new in zip(self.examples, texts, strict=True)
            for n in range(N_NEW)
        ]
        logits = circuit_logits(self.session.model, starts, self.circuit, self.replacer, self.splitter)
        return logits[:, -1].argmax(1).view(-1, N_NEW).tolist()


def networks(name):
    return tiny(name) if name in FAMILIES else loaded(name)[:2]


def directions(width, k=3):
    return numpy.random.default_rng(0).standard_normal((k, width)).astype("float32")


@pytest.mark.parametrize(
    ("name", "nodes", "width"),
    [
        ("gpt2", ["a0.h1", "a1.h3@end", "m1@2", "m2.n5", "m0.n7@end"], 0),
        ("llama", ["a0.h1", "a1.h3@end", "m1@2", "m2.n5"], 0),
        ("gpt2", ["r0.d0", "r0.d1@end", "r1.d2@1", "a1.h0"], 24),
        ("llama", ["r*.d1"], 24),
        ("llama", ["m1.d0", "m1.d2@end", "m2"], 40),
        ("llama", ["a1.d0", "a1.d1", "m0"], 32),
        ("Qwen3.5", ["a0.h1", "a1.h2@end", "m1.n3", "r0.d0"], 32),
        ("Qwen3-MoE", ["a0.h1", "m0.e1", "m1.e2@end", "r0.d0@end"], 32),
    ],
)
@pytest.mark.parametrize("intervention", CHANGES)
def test_values_texts_and_losses_equal_plain_hooks(name, nodes, width, intervention):
    (model, network), rows = networks(name), directions(width) if width else None
    case, plain = Case(network, Graph(nodes, directions=rows), intervention), PlainChanges(model, rows)
    means = plain.means([example.clean for example in EXAMPLES])
    last = [plain.under(intervention, nodes, e.clean, e.corrupt, means=means)[-1] for e in EXAMPLES]
    expected = [float(x[e.correct[0]] - x[e.incorrect[0]]) for x, e in zip(last, EXAMPLES, strict=True)]
    assert abs(numpy.subtract(expected, case.session.baselines(EXAMPLES)[0])).max() > 0.01
    for n_circuits in (1, 2):  # several start from the unmodified run
        values = case.session.score(
            EXAMPLES, [case.circuit] * n_circuits, case.replacer, splitter=case.splitter
        )
        assert values[-1] == pytest.approx(expected, abs=2e-4)
    assert case.generated() == [
        plain.generate(intervention, nodes, e.clean, e.corrupt, N_NEW, means) for e in EXAMPLES
    ]
    if intervention != "noising":
        found = losses(Intervened(case.splitter, case.circuit, case.replacer, EVERYWHERE), EXAMPLES)
        assert found.tolist() == pytest.approx(
            [plain.loss(intervention, nodes, e.clean, means) for e in EXAMPLES], abs=2e-4
        )


@pytest.mark.parametrize("name", [*FAMILIES, *GENERAL])
def test_the_cache_changes_no_token(name):
    network, rng = networks(name)[1], random.Random(name)
    for kind, intervention, examples in [
        ("positions", "patching", [*UNEQUAL, *EXAMPLES[2:]]),
        (
            "edges" if network.shape.irregular else "placed edges",
            rng.choice(["mean-positional", "patching", "zero"]),
            EXAMPLES,
        ),
        ("nodes", rng.choice(["denoising", "knockout-mean", "steer 2"]), [*UNEQUAL, *EXAMPLES[2:]]),
    ]:
        case = Case(network, random_graph(network.shape, kind, rng), intervention, examples)
        texts = case.generated()
        assert texts == case.likeliest_without_cache(texts), (kind, intervention)


def test_a_text_ends_before_its_first_stop_token():
    model, network = tiny("llama")
    one, prompts = WholeModel(Session(network, logit_diff).splitter([])), [Prompt(e, 0) for e in EXAMPLES]
    whole = generate(one, prompts, Decoding(6), ())
    assert whole == [PlainChanges(model).generate("knockout-zero", [], e.clean, (), 6) for e in EXAMPLES]
    stop = whole[0][2]
    assert generate(one, prompts, Decoding(6), [stop]) == [
        x[: x.index(stop)] if stop in x else x for x in whole
    ]


def test_sampling_follows_the_softmax_whatever_the_batch():
    model, network = tiny("gpt2")
    one, example = WholeModel(Session(network, logit_diff).splitter([])), EXAMPLES[0]
    prompts = [Prompt(example, seed) for seed in range(3000)]
    drawn = torch.tensor(generate(one, prompts, Decoding(1, 0.7), ()))[:, 0].bincount(minlength=VOCAB)
    expected = (model(torch.tensor([example.clean])).logits[0, -1] / 0.7).softmax(0)
    assert (
        (drawn / 3000 - expected).abs().max()
        < 0.025
        < (expected - expected**2 / expected.square().sum()).abs().max()
    )
    mixed = [Prompt(other, 5) for other in EXAMPLES]
    together = generate(one, mixed, Decoding(5, 1.5), ())
    assert together == [generate(one, [prompt], Decoding(5, 1.5), ())[0] for prompt in mixed]
    assert together != generate(one, mixed, Decoding(5), ())


def test_rows_that_say_the_same_are_one_direction():
    network, row = tiny("gpt2")[1], directions(24, 1)
    cases = (
        Case(network, Graph(nodes, directions=rows), "noising")
        for nodes, rows in [(["r1.d0"], row), (["r1.d0", "r1.d1"], numpy.concatenate([row, -1e4 * row / 3]))]
    )
    one, two = (case.session.score(EXAMPLES, [case.circuit], case.replacer) for case in cases)
    assert two == pytest.approx(one, abs=1e-5)


def test_a_model_whose_cache_changes_its_values_is_refused(monkeypatch):
    network = loaded("Granite")[1]
    monkeypatch.setattr(network, "is_cache_sound", False)
    monkeypatch.setattr(Timeline, "of_grid", lambda self, grid, rows: grid[self._layout.owner[rows.at], 0])
    with pytest.raises(InputError, match="cannot generate"):
        generate(
            WholeModel(Session(network, logit_diff).splitter([])),
            [Prompt(Example((1,), (1,)), 0)],
            Decoding(2),
            (),
        )
