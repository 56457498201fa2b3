"""The engine on random weights of real shapes, checked against the CPU. Needs only torch and transformers."""

import argparse
import random
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.marginal import costs, intervention
from benchmarks.measure import plain_forward, print_machine, print_table
from benchmarks.scoring import score_circuits
from circuitkit.backends.fast.weights import Weights
from circuitkit.circuits.circuit import Circuit, full
from circuitkit.circuits.derived import random_edges
from circuitkit.interventions import USUAL
from circuitkit.metrics.functions import logit_diff
from circuitkit.models.families import family_of
from circuitkit.prompts.example import Example

_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SHAPES: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "llama-3-8b": {"model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 32, **_LLAMA},
}
SIZES, LENGTH, CHECKED = (64, 324, 3249), 15, 4
# Relative to the root mean square of the values.
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


def random_pairs(count: int, vocab: int) -> list[Example]:
    """Like the IOI workload, each pair first differs at its third token."""
    rng, examples = random.Random(0), []
    for row in range(count):
        clean = [0, 1, *(rng.randrange(vocab) for _ in range(LENGTH - 2))]
        corrupt = [rng.randrange(vocab) if i in (2, 4, 10) else token for i, token in enumerate(clean)]
        correct, incorrect = rng.sample(range(vocab), 2)
        examples.append(Example(tuple(clean), tuple(corrupt), (correct,), (incorrect,), row))
    return examples


def values(weights: Weights, examples: list[Example], circuits: list[Circuit]) -> torch.Tensor:
    hows = (intervention(weights, examples, name) for name in USUAL)
    return torch.stack([score_circuits(weights, examples, circuits, how, logit_diff) for how in hows])


def measure(name: str, options: argparse.Namespace) -> None:
    device, dtype = torch.device(options.device), getattr(torch, options.dtype)
    config = AutoConfig.for_model(
        **SHAPES[name] | ({"num_hidden_layers": options.layers} if options.layers else {})
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    weights, rng = family_of(config.model_type).read(model).to(device, dtype), random.Random(0)
    examples = random_pairs(options.examples, config.vocab_size)
    sizes = [size for size in SIZES if size < weights.shape.n_edges]
    circuits = {f"random-{size}": random_edges(weights.shape, size, rng) for size in sizes}
    circuits["full"] = full(weights.shape)
    unit = plain_forward(model, [example.clean for example in examples])
    table = {
        how: costs(weights, examples, intervention(weights, examples, how), circuits, unit) for how in USUAL
    }
    print_table(
        f"Plain forwards a circuit: {name}, {config.num_hidden_layers} layers, {options.dtype}",
        ["intervention", *circuits],
        ([how, *cost.values()] for how, cost in table.items()),
    )
    if (device.type, dtype) == ("cpu", torch.float32):
        return  # the reference itself
    on_cpu = weights.to(torch.device("cpu"), torch.float32)
    ours, expected = (values(w, examples[:CHECKED], list(circuits.values())) for w in (weights, on_cpu))
    error = float((ours - expected).abs().max() / expected.square().mean().sqrt())
    print(f"\nThe largest difference from float32 on the CPU is {error:.1e} of a typical value.")
    if not error <= TOLERANCE[options.dtype]:
        raise SystemExit(f"{device} disagrees with the CPU.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: both")
    parser.add_argument("--device", default="cuda", help="cpu tries the script without a GPU")
    parser.add_argument("--dtype", choices=TOLERANCE, default="float32")
    parser.add_argument("--examples", type=int, default=256)
    parser.add_argument("--layers", type=int, help="fewer layers, for a machine with less memory")
    options = parser.parse_args(argv)
    if options.device.startswith("cuda"):
        if not torch.cuda.is_available():
            parser.error("torch sees no GPU. `--device cpu` runs without one.")
        print(torch.cuda.get_device_name(options.device))
    print_machine()
    for name in options.shape or SHAPES:
        measure(name, options)


if __name__ == "__main__":
    main()
