"""A random mixture of experts of a billion parameters: a circuit's cost, in memory and offloaded to disk."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy
import torch

from benchmarks import gpt2
from benchmarks.command import run_study
from benchmarks.general import marginal_costs
from benchmarks.measure import alone, plain_forward, print_machine, print_table
from circuitkit import Graph, Store
from circuitkit.circuits.circuit import Circuit, full
from circuitkit.circuits.shape import Shape
from circuitkit.models.bridging import load_bridged
from circuitkit.models.locate import locate

SHAPE, N_EXPERTS, N_CIRCUITS, N_PAIRS = Shape(16, 16), 32, 20, 32
SETTINGS = {
    "hidden_size": 1024,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 640,
    "num_experts_per_tok": 4,
}


def save(folder: Path) -> int:
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

    sizes = {"num_hidden_layers": SHAPE.n_layers, "num_attention_heads": SHAPE.n_heads, "vocab_size": 50257}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**SETTINGS, **sizes, num_experts=N_EXPERTS))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(gpt2.MODEL).save_pretrained(folder)
    return int(model.num_parameters())


def random_nodes(rng: random.Random) -> Circuit:
    """Keep every mixture, as most circuits do, and a quarter of the heads."""
    heads = [name for name in SHAPE.names(nodes=True) if name.startswith("a")]
    return Graph(rng.sample(heads, len(heads) // 4), background=["m*"]).fit(SHAPE, SETTINGS["hidden_size"])


def circuit_costs(folder: Path) -> dict[str, float]:
    from transformers import AutoModelForCausalLM

    network, examples = (
        load_bridged(locate(str(folder), None, folder), "float32", torch.device("cpu")),
        gpt2.load(n_examples=N_PAIRS)[1],
    )
    rng = random.Random(0)
    experts = [f"m{layer}.e{n}" for layer in range(SHAPE.n_layers) for n in rng.sample(range(N_EXPERTS), 8)]
    circuits = {
        "64 heads and all mixtures": random_nodes(rng),
        "all heads and 128 experts": Graph(experts, background=["a*"], d_mlp=network.d_mlp).fit(
            SHAPE, network.d_model
        ),
        "full": full(SHAPE),
    }
    unit = plain_forward(
        AutoModelForCausalLM.from_pretrained(folder), [example.clean for example in examples]
    )
    return marginal_costs(network, examples, circuits, unit)


def main() -> None:
    print_machine()
    with TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(0)
        n_bytes = 4 * alone(save, model := folder / "model")
        cost = alone(circuit_costs, model)
        print_table(
            f"Plain forwards a circuit, on {n_bytes // 4:,} parameters", list(cost), [list(cost.values())]
        )
        circuits = gpt2.write_circuits(folder / "circuits", [random_nodes(rng) for _ in range(N_CIRCUITS)])
        places = {"in memory": {}, "offloaded": {"device_map": "auto", "max_memory": {"cpu": n_bytes // 3}}}
        runs, values = {}, []
        for number, (title, keys) in enumerate(places.items()):
            entry = {"name": str(model), **keys}
            study = gpt2.study(model=entry, circuits=circuits, interventions="patching", n_examples=N_PAIRS)
            runs[title] = run_study(folder, str(number), study, "--device", "cpu")
            values.append(Store(folder / str(number)).sql("FROM examples").fetchnumpy()["y_circuit"])
    print_table(
        f"{N_CIRCUITS} circuits on {N_PAIRS} pairs",
        ["model", "seconds", "peak MB"],
        ([t, *x] for t, x in runs.items()),
    )
    print(f"\nThe largest difference in their values is {numpy.abs(values[0] - values[1]).max():.1e}.")


if __name__ == "__main__":
    main()
