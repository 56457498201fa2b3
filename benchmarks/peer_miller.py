"""auto-circuit's own IOI edge circuit, with and without positions, run by the Python of its own venv."""

import json
import sys
from contextlib import redirect_stdout

import torch
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.metrics.official_circuits.circuits.ioi_official import ioi_true_edges
from auto_circuit.utils.ablation_activations import src_ablations
from auto_circuit.utils.graph_utils import patch_mode, patchable_model


@torch.inference_mode()
def main() -> None:
    *tensors, indices = json.loads(input())
    (clean, corrupt, answers), values = map(torch.tensor, tensors), dict[str, dict[str, list[float]]]()
    with redirect_stdout(sys.stderr):
        loaded = load_tl_model("gpt2", torch.device("cpu"))
    model = patchable_model(loaded, True, "last_seq", seq_len=clean.shape[1], separate_qkv=True)
    outputs = src_ablations(model, corrupt)  # [source, example, position, d_model]
    replacements = {"patching": outputs, "mean-positional": outputs.mean(1, keepdim=True).expand_as(outputs)}
    for circuit in ("placed", "whole"):
        patched = model.edges - ioi_true_edges(model, circuit == "placed", indices)
        for intervention, replaced in replacements.items():
            with patch_mode(model, replaced, patched):
                correct, incorrect = model(clean)[:, -1].gather(1, answers).T
            values.setdefault(circuit, {})[intervention] = (correct - incorrect).tolist()
    print(json.dumps(values))


if __name__ == "__main__":
    main()
