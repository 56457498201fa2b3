"""auto-circuit's ACDC, run by the Python of its own venv.

It reads a line of JSON with the tokens, and answers with the seconds of one trial. A whole run tries every
edge and takes days, so it is given evenly spaced edges, and the time of a run with no edge is taken off.
"""

import json
import sys
import time
from contextlib import redirect_stdout
from types import SimpleNamespace

import torch
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.prune_algos.ACDC import acdc_prune_scores
from auto_circuit.utils.graph_utils import patchable_model

SAMPLE = 16


def main() -> None:
    clean, corrupt = map(torch.tensor, json.loads(input()))
    with redirect_stdout(sys.stderr):
        model = patchable_model(
            load_tl_model("gpt2", torch.device("cpu")), True, "last_seq", separate_qkv=True
        )
        edges = sorted(model.edges, key=lambda edge: (edge.dest.layer, edge.name))
        times = []
        for tried in ([], [], [edges[(2 * n + 1) * len(edges) // (2 * SAMPLE)] for n in range(SAMPLE)]):
            model.edges, began = tried, time.perf_counter()
            acdc_prune_scores(model, [SimpleNamespace(clean=clean, corrupt=corrupt)], None, [-2], [5.75])
            times.append(time.perf_counter() - began)
    print(json.dumps((times[2] - min(times[:2])) / SAMPLE))


if __name__ == "__main__":
    main()
