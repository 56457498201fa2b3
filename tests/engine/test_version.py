"""Computed values may change only together with `ENGINE_VERSION`, or stores would serve the old ones.

After raising it, `python -m tests.engine.test_version` pins the new version's values.
It adds what is not pinned yet, and never changes a value.
"""

import json
import random
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.circuit import full
from circuitkit.discovery import METHODS, search
from circuitkit.engine import ENGINE_VERSION
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.interventions import USUAL
from circuitkit.metrics import functions
from circuitkit.models.families import family_of
from tests.support.circuits import random_graph
from tests.support.models import random_examples, random_model

PINNED = Path(__file__).with_name(f"values-{ENGINE_VERSION}.json")
FAMILIES = ("gpt2", "pythia", "llama3", "mistral", "qwen3", "gemma2", "gemma3", "olmo2")


def weights_of(name):
    """Seeded by name, so that they do not depend on how transformers builds a model."""
    model = random_model(name).double()
    for key, parameter in model.named_parameters():
        rng = random.Random(zlib.crc32(key.encode()))
        parameter.copy_(
            torch.tensor([rng.gauss(0, 0.3) for _ in range(parameter.numel())]).view_as(parameter)
        )
    return family_of(model.config.model_type).read(model).to(torch.device("cpu"), torch.float64)


def scores(name):
    weights, examples, rng, found = weights_of(name), random_examples(4), random.Random(0), {}
    circuits = [
        random_graph(weights.shape, kind, rng, 0.6).fit(weights.shape, 24) for kind in ("edges", "positions")
    ]
    for metric in ("kl", "prob_diff", "accuracy", "logit_diff"):
        session = Session(weights, getattr(functions, metric))
        found[metric] = session.baselines(examples)
    for how in USUAL:
        found[how] = session.score(examples, circuits, Replacer(how, compute_means(weights, examples)))
    found["attributions"] = session.attributions(
        examples, [0.5, 1], Catalog(session.model.shape, "node")
    ).mean(0)
    return found


def whole_answers(name):
    weights = weights_of(name)
    examples = [
        replace(example, correct=(3 + n, 9, 4)[: 1 + n % 3], incorrect=(8, 5), whole=True)
        for n, example in enumerate(random_examples(4))
    ]
    circuit = random_graph(weights.shape, "edges", random.Random(0), 0.6).fit(weights.shape, 24)
    session = Session(weights, functions.answer_logprob_diff)
    return {
        "baselines": session.baselines(examples),
        "circuit": session.score(examples, [circuit]),
        "attributions": session.attributions(examples, [1], Catalog(session.model.shape, "node")).mean(0),
    }


def searches(name):
    session, examples, found = Session(weights_of(name), functions.kl), random_examples(4), {}

    def measure(parent, circuits):
        return (-session.score(examples, circuits, parent=parent).mean(1)).tolist()

    clean, corrupt = -session.baselines(examples).mean(1)
    for method, amount in (("acdc", -corrupt / 200), ("shrink", 0.7)):
        progress = search.SearchState.starting(full(session.model.shape))
        list(
            search.rounds(
                progress, METHODS[method].schedule, search.Goal(amount, clean, corrupt, clean), measure
            )
        )
        assert 0 < progress.circuit.n_edges < session.model.shape.n_edges / 2
        found[method] = numpy.array(progress.circuit.edge_list())
    return found


CASES = {name: partial(scores, name) for name in FAMILIES}
CASES |= {f"{name}, whole answers": partial(whole_answers, name) for name in ("gpt2", "olmo2")}
CASES |= {f"{name}, searches": partial(searches, name) for name in ("gpt2", "gemma2")}


def values(case):
    return {key: [float(f"{x:.8g}") for x in array.ravel()] for key, array in CASES[case]().items()}


@pytest.mark.parametrize("case", CASES)
def test_values_are_this_versions(case):
    pinned = json.loads(PINNED.read_text())[case]
    assert values(case) == {key: pytest.approx(x, rel=1e-5, abs=1e-6) for key, x in pinned.items()}


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    PINNED.write_text(json.dumps(pinned | {case: values(case) for case in CASES if case not in pinned}))
