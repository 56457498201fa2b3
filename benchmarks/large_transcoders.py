"""The memory that a graph of 300 features takes, over random cross-layer transcoders of more than 8 GB."""

import json
import random
from pathlib import Path

import torch

from benchmarks.attribution_graphs import activations, write_config, write_layer
from benchmarks.command import run_study, working_folder
from benchmarks.measure import alone, print_machine, print_table
from circuitkit import Store

MODEL, N_LAYERS, D_MODEL, WIDTH, N_FEATURES = "EleutherAI/pythia-70m", 6, 512, 160_000, 300
PLACES, NOUNS = ("door", "car", "house", "table"), ("nurse", "pilot", "author", "farmer")


def write_transcoders(folder: Path) -> None:
    """Each layer's threshold lets about 100 features fire on a token, as in published transcoders."""
    folder.mkdir()
    for layer, read in enumerate(activations()[0][:, :200]):
        encoder = torch.randn(WIDTH, D_MODEL) / D_MODEL**0.5
        bias = -encoder @ read.mean(0)
        threshold = (read @ encoder.T + bias).topk(100).values[:, -1].median()
        decoder = (0.002 * torch.randn(WIDTH // 100, N_LAYERS - layer, D_MODEL)).repeat(100, 1, 1)
        arrays = {"W_enc": encoder, "b_enc": bias, "W_dec": decoder, "b_dec": torch.zeros(D_MODEL)}
        write_layer(folder, layer, arrays | {"threshold": threshold.repeat(WIDTH)})
    write_config(folder, MODEL, crosses=True)


def graph() -> dict[str, object]:
    rng, nodes = random.Random(0), []
    for number, feature in enumerate(rng.sample(range(WIDTH), N_FEATURES + 10)):
        layer, token = rng.randrange(N_LAYERS), rng.randint(1, 5)
        kind = "cross layer transcoder" if number < N_FEATURES else "mlp reconstruction error"
        node = {
            "node_id": f"{layer}_{feature}_{token}",
            "layer": layer,
            "ctx_idx": token,
            "feature_type": kind,
        }
        nodes.append(node | {"influence": rng.random()})
    tokens = ["<|endoftext|>", "The", " nurses", " near", " the", " door"]
    return {
        "metadata": {"scan": "./transcoders", "prompt": "".join(tokens), "prompt_tokens": tokens},
        "nodes": nodes,
    }


def main() -> None:
    print_machine()
    with working_folder(__doc__) as folder:
        if not (folder / "transcoders").exists():
            alone(write_transcoders, folder / "transcoders")
        pairs = [
            {
                "clean": f"The {x}s near the {y}",
                "corrupt": f"The {x} near the {y}",
                "correct": " are",
                "incorrect": " is",
            }
            for x in NOUNS
            for y in PLACES
        ]
        (folder / "pairs.json").write_text(json.dumps(pairs))
        (folder / "graph.json").write_text(json.dumps(graph()))
        cost = run_study(folder, "large", {"model": MODEL, "task": "pairs.json", "circuits": ["graph.json"]})
        size = sum(path.stat().st_size for path in (folder / "transcoders").iterdir()) / 1e6
        [(n_values,)] = Store(folder / "large").sql("SELECT values_computed FROM runs").fetchall()[-1:]
        header = ["MB on disk", "values", "seconds", "peak MB"]
        print_table(f"A study with every default, on {len(pairs)} pairs", header, [[size, n_values, *cost]])


if __name__ == "__main__":
    main()
