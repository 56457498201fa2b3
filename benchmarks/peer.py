"""auto-circuit on the workload, run by the Python of its own venv.

It answers each line of JSON with one: first the tokens and answers, then any number of circuits.
Only its forward passes are timed: the corrupt activations and the edge masks are prepared beforehand.
All 64 pairs go in one batch, which is its fastest.
"""

import json
import re
import sys
import time
from contextlib import redirect_stdout

import torch
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.utils.ablation_activations import src_ablations
from auto_circuit.utils.graph_utils import patch_mode, patchable_model


def their_name(edge: str) -> str:
    edge = re.sub(r"a(\d+)\.h(\d+)", r"A\1.\2", re.sub(r"m(\d+)", r"MLP \1", edge))
    edge = re.sub(r"<(.)>", lambda match: f".{match[1].upper()}", edge)
    return edge.replace("input", "Resid Start").replace("logits", "Resid End")


@torch.inference_mode()
def main() -> None:
    clean, corrupt, answers = map(torch.tensor, json.loads(input()))
    with redirect_stdout(sys.stderr):
        loaded = load_tl_model("gpt2", torch.device("cpu"))
    model = patchable_model(loaded, True, "last_seq", separate_qkv=True)
    replaced = src_ablations(model, corrupt)
    print("null", flush=True)
    for line in sys.stdin:
        patched = {edge.name for edge in model.edges} - set(map(their_name, json.loads(line)))
        with patch_mode(model, replaced, patched):
            began = time.perf_counter()
            logits = model(clean)[:, -1]
            seconds = time.perf_counter() - began
        correct, incorrect = logits.gather(1, answers).T
        print(json.dumps([seconds, (correct - incorrect).tolist()]), flush=True)


if __name__ == "__main__":
    main()
