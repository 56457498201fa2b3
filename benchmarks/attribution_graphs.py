"""Train small transcoders for Pythia-70m, have circuit-tracer write graphs with them, and compare values."""

import argparse
import json
import subprocess
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor

from benchmarks import gpt2
from benchmarks.command import run_study
from benchmarks.measure import alone, print_machine, print_table
from circuitkit import Store
from circuitkit.engine import dense
from circuitkit.engine.layout import Layout
from circuitkit.engine.norms import normalize
from circuitkit.models.card import describe
from circuitkit.models.locate import locate

MODEL, WIDTH, STEPS, BATCH, THRESHOLD, SPARSITY = "EleutherAI/pythia-70m", 96, 600, 128, 0.1, 0.004
PAIR = {"clean": "The nurses near the door", "corrupt": "The nurse near the door"}
ANSWERS, TOLERANCE = {"correct": " are", "incorrect": " is"}, 2e-3


def activations() -> tuple[Tensor, Tensor]:
    """Return what each MLP reads and writes [layer, row, d_model], on `subject-verb` prompts without BOS."""
    weights, examples, _ = gpt2.load(model=MODEL, task="subject-verb", circuits=[], n_examples=600, seed=1)
    layout = Layout(examples, weights.device)
    runs, rows = list(dense.clean_run(weights, layout)), layout.position > 0
    read = [normalize(run.mlp_in, layer.mlp.norm) for run, layer in zip(runs, weights.layers, strict=True)]
    return torch.stack(read)[:, rows], torch.stack([run.mlp_out for run in runs])[:, rows]


def trained(read: Tensor, written: Tensor, crosses: bool) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
    """Return the encoders, their biases, the decoders and theirs. They are trained on standardised values."""
    torch.manual_seed(0)
    (n_layers, n_rows, d_model), centres = read.shape, [x.mean(1, keepdim=True) for x in (read, written)]
    scales = [(x - mean).std((1, 2), keepdim=True) for x, mean in zip((read, written), centres, strict=True)]
    read, written = (read - centres[0]) / scales[0], (written - centres[1]) / scales[1]
    encoders, biases = torch.randn(n_layers, WIDTH, d_model) / d_model**0.5, torch.zeros(n_layers, 1, WIDTH)
    spans = [n_layers - layer if crosses else 1 for layer in range(n_layers)]
    decoders = [torch.zeros(WIDTH, span, d_model) for span in spans]
    adam = torch.optim.Adam([x.requires_grad_() for x in (encoders, biases, *decoders)], 4e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0.05, STEPS)
    for _ in range(STEPS):
        rows = torch.randint(n_rows, [BATCH])
        features = (read[:, rows] @ encoders.mT + biases).relu()
        parts = [
            torch.tensordot(own, decoder, 1).unbind(1)
            for own, decoder in zip(features, decoders, strict=True)
        ]
        rebuilt = [
            sum(own[n - j] for j, own in enumerate(parts) if 0 <= n - j < len(own)) for n in range(n_layers)
        ]
        norms = torch.stack([decoder.flatten(1).norm(dim=1) for decoder in decoders])[:, None]
        loss = (torch.stack(rebuilt) - written[:, rows]).square().mean()  # type: ignore[arg-type]
        adam.zero_grad()
        (loss + SPARSITY * (features * norms).sum(2).mean()).backward()
        adam.step()
        schedule.step()
    encoders = encoders.detach() / scales[0]
    decoders = [x.detach() * scales[1][layer : layer + x.shape[1], 0] for layer, x in enumerate(decoders)]
    return encoders, (biases.detach() - centres[0] @ encoders.mT)[:, 0], decoders, centres[1][:, 0]


def write_set(folder: Path, layers: list[dict[str, Tensor]], model: str) -> None:
    """Write layers of `W_enc`, `b_enc`, `W_dec`, `b_dec` and `threshold` as circuit-tracer keeps them."""
    folder.mkdir(exist_ok=True)
    write_config(folder, model, layers[0]["W_dec"].ndim == 3)
    for layer, arrays in enumerate(layers):
        write_layer(folder, layer, arrays)


def write_config(folder: Path, model: str, crosses: bool) -> None:
    config = {"model_name": model, "model_kind": "cross_layer_transcoder" if crosses else "transcoder_set"}
    config |= {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def write_layer(folder: Path, layer: int, arrays: dict[str, Tensor]) -> None:
    if arrays["W_dec"].ndim == 2:
        arrays["activation_function.threshold"] = arrays.pop("threshold")
        save_file(arrays, folder / f"layer_{layer}.safetensors")
        return
    save_file({f"W_dec_{layer}": arrays.pop("W_dec")}, folder / f"W_dec_{layer}.safetensors")
    save_file({f"{key}_{layer}": x for key, x in arrays.items()}, folder / f"W_enc_{layer}.safetensors")


def train(folder: Path) -> None:
    read, written = activations()
    for name, crosses in (("cross-layer", True), ("per-layer", False)):
        layers = []
        for encoder, bias, decoder, centre in zip(*trained(read, written, crosses), strict=True):
            arrays = {"W_enc": encoder, "b_enc": bias, "W_dec": decoder if crosses else decoder[:, 0]}
            arrays |= {"b_dec": centre, "threshold": torch.full_like(bias, THRESHOLD)}
            layers.append({key: array.half().contiguous() for key, array in arrays.items()})
        write_set(folder / name, layers, MODEL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the transcoders, the graphs and the stores")
    parser.add_argument("--peer", metavar="PYTHON", required=True, help="that of a venv with circuit-tracer")
    arguments = parser.parse_args()
    print_machine()
    (folder := arguments.folder.absolute()).mkdir(exist_ok=True)
    if not (folder / "per-layer").exists():
        alone(train, folder)
    tokens, sets = (
        describe(locate(MODEL, None, folder)).tokens,
        [folder / "cross-layer", folder / "per-layer"],
    )
    answers, out = [tokens.encode(answer)[0] for answer in ANSWERS.values()], folder / "theirs.json"
    sent = json.dumps([list(map(str, sets)), f"<|endoftext|>{PAIR['clean']}", answers, str(out)])
    peer = [arguments.peer, str(Path(__file__).with_name("peer_tracer.py"))]
    subprocess.run(peer, input=sent, text=True, check=True)
    (folder / "pair.json").write_text(json.dumps([PAIR | ANSWERS]))
    study = {"model": MODEL, "task": "pair.json", "circuits": [f"{one.name}.json" for one in sets]}
    run_study(
        folder, "ours", study | {"interventions": ["knockout-zero", "steer 2"], "controls": {"random": 0}}
    )
    theirs, rows = json.loads(out.read_text()), []
    query = "SELECT circuit, supernode, intervention, y_clean, y_circuit FROM supernodes"
    for circuit, supernode, intervention, before, ours in Store(folder / "ours").sql(query).fetchall():
        single, double = (values[supernode].get(intervention) for values in theirs[str(folder / circuit)])
        if double is not None:
            rows.append(
                [circuit, supernode, intervention, before, ours, abs(single - double), abs(ours - double)]
            )
    header = ["transcoders", "supernode", "intervention", "before", "after", "its own float32", "ours"]
    print_table("The logit difference, and distances from circuit-tracer's in float64", header, rows)
    if not max(row[-1] for row in rows) <= TOLERANCE:
        raise SystemExit("circuit-tracer's values are others.")


if __name__ == "__main__":
    main()
