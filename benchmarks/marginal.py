"""What one more circuit costs the engine, once the replacements for its examples are in hand."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import Work, best_of
from circuitkit.backends.fast.compile import compile_all
from circuitkit.backends.fast.runners import CompiledRunner
from circuitkit.backends.fast.weights import Weights
from circuitkit.circuits.circuit import Circuit
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import Layout
from circuitkit.engine.means import compute_means
from circuitkit.engine.metric import reader
from circuitkit.engine.replacement import Replacer
from circuitkit.interventions import INTERVENTIONS
from circuitkit.metrics.functions import logit_diff
from circuitkit.prompts.example import Example


def intervention(weights: Weights, examples: Sequence[Example], name: str) -> Replacer:
    return Replacer(name, compute_means(weights, examples) if INTERVENTIONS[name].means else None)


@torch.inference_mode()
def costs(
    weights: Weights,
    examples: Sequence[Example],
    how: Replacer,
    circuits: Mapping[str, Circuit],
    unit: Work,
) -> dict[str, float]:
    """In units, on the batches that `score_circuits` makes. No circuit reuses another's work."""
    compiling = {name: partial(compile_all, weights, [circuit]) for name, circuit in circuits.items()}
    programs = {name: compile_one()[0] for name, compile_one in compiling.items()}
    runner = CompiledRunner(weights, list(programs.values()))

    def time_batch(some: list[Example]) -> dict[str, float]:
        batch = runner.prepare(Layout(some, weights.device, paired=how.intervention.paired), how)
        read = reader(weights, logit_diff, some)

        def score(name: str) -> Tensor:
            return read(batch.last_streams(programs[name]))

        return best_of({"": unit} | {name: partial(score, name) for name in programs})

    total, one = defaultdict(float, best_of(compiling)), math.inf
    for _, times in map_batches(weights, examples, time_batch, runner.floats_a_row):
        one = min(one, times.pop(""))
        for name, time in times.items():
            total[name] += time
    return {name: time / one for name, time in total.items()}
