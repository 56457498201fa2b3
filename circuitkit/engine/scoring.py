"""The engine's entry points: per-example values for circuits and for the baselines."""

import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import END, EVERYWHERE, Where
from circuitkit.engine import dense, ops
from circuitkit.engine.batches import default_budget, example_bytes, layer_floats, map_batches
from circuitkit.engine.layout import Layout
from circuitkit.engine.program import Compiler, Program
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.sparse import Batch
from circuitkit.engine.trace import trace_all
from circuitkit.engine.weights import Weights
from circuitkit.prompts.example import Example

# Given a batch, a metric returns the function from its last tokens' streams [example, d_model] to
# its values [example].
Metric = Callable[[Weights, Sequence[Example]], Callable[[Tensor], Tensor]]


def compile_all(weights: Weights, circuits: Sequence[Circuit], output: Where = END) -> list[Program]:
    return [Compiler(weights, trace).compile() for trace in trace_all(weights, circuits, output)]


def footprint(weights: Weights, programs: Sequence[Program], lean: bool = False) -> int:
    """What a `Batch` holds for each row while it runs these programs."""
    sums = (len(s.starts) for p in programs for step in p.steps for s, _ in getattr(step, "reads", ()))
    vectors = max(program.n_slots for program in programs) + 2 * max(sums, default=0)
    shared = max(program.trace.footprint for program in programs)
    return len(weights.layers) * (not lean) * layer_floats(weights) + vectors * weights.d_model + shared


def prepare(
    weights: Weights,
    examples: Sequence[Example],
    replacer: Replacer,
    programs: Sequence[Program],
    lean: bool = False,
) -> Batch:
    layout = Layout(examples, weights.device, paired=replacer.intervention.paired)
    return Batch(weights, layout, replacer, max(program.n_slots for program in programs), lean)


@torch.inference_mode()
def score_circuits(
    weights: Weights,
    examples: Sequence[Example],
    circuits: Sequence[Circuit],
    replacer: Replacer,
    metric: Metric,
    budget: int | None = None,
    advance: Callable[[int], None] = lambda n_values: None,
    seconds: float = math.inf,
) -> Tensor:
    """[circuit, example], on the CPU. `advance` is told of the values as they are computed.

    Only the first circuits are scored, at least one, if all would take much longer than `seconds`.
    """
    programs, longest = compile_all(weights, circuits), max(len(example.clean) for example in examples)
    one_example = example_bytes(weights, longest, footprint(weights, programs))
    if lean := one_example > (budget or default_budget(weights)):  # then circuits keep nothing for each other
        programs = [compile_all(weights, [circuit])[0] for circuit in circuits]

    def score(some: list[Example]) -> Tensor:
        nonlocal seconds
        began = time.monotonic()
        read = metric(weights, some)
        batch = prepare(weights, some, replacer, programs, lean)
        # On a large model, the replacement run alone can take the time. It must not be most of the work.
        deadline = began + max(seconds * len(some) / len(examples), 3 * (time.monotonic() - began))
        values = []
        for program in programs:
            values.append(read(batch.run(program)[batch.layout.last]))
            advance(len(some))
            if time.monotonic() > deadline:
                break
        del programs[len(values) :]  # the first batch decides for the others
        seconds = math.inf
        return torch.stack(values).cpu()

    return _collect(weights, examples, score, footprint(weights, programs, lean), budget)


@torch.inference_mode()
def score_baselines(
    weights: Weights,
    examples: Sequence[Example],
    metric: Metric,
    budget: int | None = None,
    seen: Callable[[list[Example], Tensor], None] = lambda batch, streams: None,
) -> Tensor:
    """[2, example]: the unmodified model on the clean and on the corrupt prompts.

    `seen` is shown each batch's last streams [example, d_model] on the clean ones.
    """

    def score(batch: list[Example]) -> Tensor:
        read = metric(weights, batch)
        sides = ([example.clean for example in batch], [example.corrupt for example in batch])
        streams = [dense.last_stream(weights, prompts) for prompts in sides]
        seen(batch, streams[0])
        return torch.stack([read(stream) for stream in streams]).cpu()

    return _collect(weights, examples, score, 0, budget)


def _collect(
    weights: Weights,
    examples: Sequence[Example],
    score: Callable[[list[Example]], Tensor],
    footprint: int,
    budget: int | None,
) -> Tensor:
    batches, parts = zip(*map_batches(weights, examples, score, footprint, budget), strict=True)
    order = torch.tensor([number for numbers in batches for number in numbers])
    return torch.cat(parts, dim=1).to(weights.dtype)[:, order.argsort()]


@torch.no_grad()
def circuit_logits(
    weights: Weights, examples: Sequence[Example], circuit: Circuit, replacer: Replacer
) -> Tensor:
    """[example, position, vocab]. Padding repeats an example's last real position."""
    programs = compile_all(weights, [circuit], EVERYWHERE)
    width = max(len(example.clean) for example in examples)
    streams = torch.empty(len(examples), width, weights.d_model, dtype=weights.dtype, device=weights.device)

    def run(examples: list[Example]) -> Tensor:
        batch = prepare(weights, examples, replacer, programs)
        grid = batch.layout.grid
        return batch.run(programs[0])[
            torch.cat([grid, grid[:, -1:].expand(-1, width - grid.shape[1])], dim=1)
        ]

    for numbers, part in map_batches(weights, examples, run, footprint(weights, programs)):
        streams[numbers] = part
    return ops.logits(weights, streams.flatten(0, 1)).unflatten(0, streams.shape[:2])
