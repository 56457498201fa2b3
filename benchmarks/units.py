"""Circuits of 200 neurons and of 200 features beside plain hooks, each in a process of its own."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import gpt2
from benchmarks.measure import alone, peak_mb, print_machine, print_table, timed
from circuitkit import Graph
from circuitkit.engine.session import Session
from circuitkit.metrics.functions import logit_diff
from circuitkit.models import dictionaries

SIZE, WIDTH, LAYERS, N_CIRCUITS, N_EXAMPLES, TOLERANCE = 200, 32_768, (2, 5, 8), 4, 32, 2e-3


class Measured(NamedTuple):
    values: list[list[float]]
    seconds: float
    peak_mb: float


def write_dictionaries(folder: Path, kind: str) -> dict[str, str]:
    """Random, with a bias that leaves few features active."""
    from sae_lens.registry import get_sae_class
    from sae_lens.saes.sae import SAEMetadata

    module, config = get_sae_class(kind)
    for layer in LAYERS:
        torch.manual_seed(layer)
        metadata = SAEMetadata(hook_name=f"blocks.{layer}.hook_mlp_out", model_name="gpt2")
        sae = module(config(768, WIDTH, metadata=metadata, **({"k": 64} if kind == "topk" else {})))
        sae.requires_grad_(False).b_enc.fill_(-2)
        sae.save_model(folder / f"{kind}-{layer}")
    return {f"m{layer}": str(folder / f"{kind}-{layer}") for layer in LAYERS}


def ours(files: str) -> Measured:
    weights, examples, circuits = gpt2.load(circuits=files, n_examples=N_EXAMPLES)
    session = Session(weights, logit_diff, load=dictionaries.load)
    session.splitter(circuits.values())  # it loads the dictionaries
    values, seconds = timed(partial(session.score, examples, list(circuits.values())))
    return Measured(values.tolist(), seconds, peak_mb())


@torch.inference_mode()
def plain_hooks(files: str) -> Measured:
    """On Hugging Face's model: one corrupt run, and then a clean one for each circuit."""
    graphs, model = [*map(Graph.from_file, sorted(Path(files).iterdir()))], gpt2.hugging_face_model()
    with TemporaryDirectory() as store:
        examples = gpt2.plan(Path(store), circuits=[], n_examples=N_EXAMPLES).settings[0].examples
    clean, corrupt = (torch.tensor([getattr(e, side) for e in examples]) for side in ("clean", "corrupt"))
    answers, saved, kept = (
        torch.tensor([(*e.correct, *e.incorrect) for e in examples]),
        {},
        dict[tuple[str, str], list[int]](),
    )

    def mixed(site: str, name: str, live: Tensor) -> Tensor:
        if not kept:
            saved[site, name] = live
            return live
        replaced = saved[site, name].clone()
        replaced[..., kept[site, name]] = live[..., kept[site, name]]
        return replaced

    def on_neurons(site: str, module: Any, arguments: Any) -> Tensor:
        return mixed(site, "units", arguments[0])

    def through(sae: Any, site: str, module: Any, arguments: Any, out: Tensor) -> Tensor:
        features = sae.encode(out)
        error = out - sae.decode(features)
        return sae.decode(mixed(site, "units", features)) + mixed(site, "error", error)

    for layer, block in enumerate(model.transformer.h):
        if not graphs[0].dictionaries:
            block.mlp.c_proj.register_forward_pre_hook(partial(on_neurons, f"m{layer}"))
        elif dictionary := graphs[0].dictionaries.get(f"m{layer}"):
            from sae_lens import SAE

            block.mlp.register_forward_hook(
                partial(through, SAE.load_from_disk(dictionary.folder), f"m{layer}")
            )

    def score_all() -> list[list[float]]:
        values = []
        model(corrupt, logits_to_keep=1, use_cache=False)
        for graph in graphs:
            units = [name.split(".") for name in graph.nodes or ()]
            for site in (f"m{layer}" for layer in range(12)):
                kept[site, "units"] = [
                    int(unit[1:]) for own, unit in units if own == site and unit != "error"
                ]
                kept[site, "error"] = list(range(768)) * ([site, "error"] in units)
            logits = model(clean, logits_to_keep=1, use_cache=False).logits[:, -1]
            values.append((-logits.gather(1, answers).diff()[:, 0]).tolist())
        return values

    return Measured(*timed(score_all), peak_mb())


def compare(folder: Path, name: str, draw: Callable[[random.Random], Graph]) -> list[object]:
    for number in range(N_CIRCUITS):
        draw(random.Random(number)).to_json(folder / name / f"{number}.json")
    fast, slow = (alone(way, str(folder / name)) for way in (ours, plain_hooks))
    if not (gap := float((torch.tensor(fast.values) - torch.tensor(slow.values)).abs().max())) <= TOLERANCE:
        raise SystemExit(f"{name}: the values disagree by {gap}.")
    return [name, fast.seconds, slow.seconds, slow.seconds / fast.seconds, fast.peak_mb, slow.peak_mb, gap]


def neurons(rng: random.Random) -> Graph:
    return Graph([f"m{n // 3072}.n{n % 3072}" for n in rng.sample(range(12 * 3072), SIZE)], background=["a*"])


def features(sites: dict[str, str], errors: bool, rng: random.Random) -> Graph:
    names = [f"m{LAYERS[n // WIDTH]}.f{n % WIDTH}" for n in rng.sample(range(len(LAYERS) * WIDTH), SIZE)]
    return Graph(names + [f"{site}.error" for site in sites if errors], background=["*"], dictionaries=sites)


def main() -> None:
    print_machine()
    with TemporaryDirectory() as name:
        folder = Path(name)
        relu, top_k = (alone(write_dictionaries, folder, kind) for kind in ("standard", "topk"))
        draws = {
            "neurons": neurons,
            "ReLU features": partial(features, relu, False),
            "ReLU features and errors": partial(features, relu, True),
            "TopK features": partial(features, top_k, False),
        }
        header = ["200", "seconds", "hooks'", "ratio", "peak MB", "hooks'", "largest difference"]
        rows = (compare(folder, name, draw) for name, draw in draws.items())  # type: ignore[arg-type]
        print_table(f"{N_CIRCUITS} circuits on {N_EXAMPLES} pairs, under patching", header, rows)


if __name__ == "__main__":
    main()
