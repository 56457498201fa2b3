"""Computed values may change only together with `ENGINE_VERSION`, or stores would serve the old ones.

After raising it, `python -m tests.engine.test_version` writes the new version's values. Never rewrite a file.
"""

import json
import random
import zlib
from pathlib import Path

import pytest
import torch

from circuitkit.engine import ENGINE_VERSION
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.interventions import USUAL
from circuitkit.metrics import functions
from circuitkit.models.families import family
from tests.support.circuits import random_graph
from tests.support.models import random_examples, random_model

PINNED = Path(__file__).with_name(f"values-{ENGINE_VERSION}.json")
FAMILIES = ("gpt2", "pythia", "llama3", "mistral", "qwen3", "gemma2", "gemma3")


def values(name):
    """The weights are seeded by name, so that they do not depend on how transformers builds a model."""
    model, examples, found = random_model(name).double(), random_examples(4), {}
    for key, parameter in model.named_parameters():
        rng = random.Random(zlib.crc32(key.encode()))
        parameter.copy_(
            torch.tensor([rng.gauss(0, 0.3) for _ in range(parameter.numel())]).view_as(parameter)
        )
    weights, rng = family(model.config).read(model).to(torch.device("cpu"), torch.float64), random.Random(0)
    circuits = [
        random_graph(weights.shape, kind, rng, 0.6).fit(weights.shape, 24) for kind in ("edges", "positions")
    ]
    for metric in ("kl", "prob_diff", "accuracy", "logit_diff"):
        session = Session(weights, getattr(functions, metric))
        found[metric] = session.baselines(examples)
    for how in USUAL:
        found[how] = session.score(examples, circuits, Replacer(how, compute_means(weights, examples)))
    found["attributions"] = session.attributions(examples, [0.5, 1], nodes=True).mean(0)
    return {key: [float(f"{x:.8g}") for x in array.ravel()] for key, array in found.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_values_are_this_versions(name):
    pinned = json.loads(PINNED.read_text())[name]
    assert values(name) == {key: pytest.approx(x, rel=1e-5, abs=1e-6) for key, x in pinned.items()}


if __name__ == "__main__":
    with PINNED.open("x") as file:
        json.dump({name: values(name) for name in FAMILIES}, file)
