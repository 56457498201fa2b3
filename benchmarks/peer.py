"""auto-circuit on the workload, run by the Python of its own venv. JSON in on stdin, and out on stdout.

Only its forward passes are timed: the corrupt activations and the edge masks are prepared beforehand.
All 64 pairs go in one batch, which is its fastest.
"""

import json
import re
import sys
import time

import torch
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.utils.ablation_activations import src_ablations
from auto_circuit.utils.graph_utils import patch_mode, patchable_model

ROUNDS = 2


def their_name(edge: str) -> str:
    edge = re.sub(r"a(\d+)\.h(\d+)", r"A\1.\2", re.sub(r"m(\d+)", r"MLP \1", edge))
    edge = re.sub(r"<(.)>", lambda match: f".{match[1].upper()}", edge)
    return edge.replace("input", "Resid Start").replace("logits", "Resid End")


@torch.inference_mode()
def main() -> None:
    request = json.load(sys.stdin)
    clean, corrupt, answers = (torch.tensor(request[key]) for key in ("clean", "corrupt", "answers"))
    model = patchable_model(load_tl_model("gpt2", torch.device("cpu")), True, "last_seq", separate_qkv=True)
    replaced, results = src_ablations(model, corrupt), []
    for edges in request["circuits"]:
        patched = {edge.name for edge in model.edges} - set(map(their_name, edges))
        times = []
        with patch_mode(model, replaced, patched):
            for _ in range(ROUNDS):
                began = time.perf_counter()
                logits = model(clean)[:, -1]
                times.append(time.perf_counter() - began)
        correct, incorrect = logits.gather(1, answers).T
        results.append([min(times), (correct - incorrect).tolist()])
    print(json.dumps(results))


if __name__ == "__main__":
    main()
