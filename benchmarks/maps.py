"""The stream and head maps beside TransformerLens's own patching functions, on the same prompts."""

import argparse
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import gpt2
from benchmarks.measure import print_machine, print_table, timed
from benchmarks.quiet import quiet_libraries
from benchmarks.scoring import score_circuits
from circuitkit.backends.fast.weights import Weights
from circuitkit.circuits.positions import Position
from circuitkit.circuits.sites import Site
from circuitkit.engine.replacement import Replacer
from circuitkit.interventions import DENOISING
from circuitkit.metrics.functions import logit_diff
from circuitkit.prompts.example import Example

TOLERANCE = 1e-3


def ours(weights: Weights, examples: list[Example], sites: list[Site]) -> Tensor:
    return score_circuits(weights, examples, sites, Replacer(DENOISING.name), logit_diff).mean(1)


@torch.no_grad()
def theirs(model: Any, examples: list[Example], sites: list[Site]) -> Tensor:
    """`get_act_patch_resid_pre` and `get_act_patch_attn_head_out_by_pos` are this call, for every index."""
    import pandas
    from transformer_lens import patching

    clean, corrupt = (torch.tensor([getattr(e, side) for e in examples]) for side in ("clean", "corrupt"))
    answers = torch.tensor([(*example.correct, *example.incorrect) for example in examples])

    def metric(logits: Tensor) -> Tensor:
        correct, incorrect = logits[:, -1].gather(1, answers).T
        return (correct - incorrect).mean()

    indices = [[site.layer, examples[0].index(*site.anchors)] for site in sites]
    name, setter = "resid_post", patching.layer_pos_patch_setter
    if sites[0].node is not None:
        name, setter = "z", patching.layer_pos_head_vector_patch_setter
        for index, site in zip(indices, sites, strict=True):
            index.append(site.shape.nodes[site.node or 0].head)
    _, cache = model.run_with_cache(clean)
    return patching.generic_activation_patch(
        model, corrupt, cache, metric, setter, name, index_df=pandas.DataFrame(indices)
    )


def main() -> None:
    from transformer_lens.model_bridge import TransformerBridge

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=8)
    parser.add_argument("--heads", type=int, default=12, help="of each layer (default: all 12)")
    options = parser.parse_args()
    print_machine()
    weights, examples, _ = gpt2.load(n_examples=options.examples)
    with quiet_libraries():
        model = TransformerBridge.boot_transformers(gpt2.MODEL, device="cpu")
    shape, rows = weights.shape, []
    positions = [Position("", index) for index in range(len(examples[0].clean) - 1)]
    heads = [node for layer in range(shape.n_layers) for node in shape.heads(layer)[: options.heads]]
    maps = {
        "stream": [Site.of_stream(shape, layer, at) for at in positions for layer in range(shape.n_layers)],
        "heads": [Site.of_node(shape, node, at) for at in positions for node in heads],
    }
    for name, sites in maps.items():
        our_values, fast = timed(partial(ours, weights, examples, sites))
        their_values, slow = timed(partial(theirs, model, examples, sites))
        if not (gap := float((our_values - their_values).abs().max())) <= TOLERANCE:
            raise SystemExit(f"The {name} maps disagree by {gap}.")
        rows.append([name, len(sites), fast, slow, slow / fast, gap])
    header = ["map", "cells", "seconds", "TransformerLens's", "ratio", "largest difference"]
    print_table(f"Denoising at every token of {len(examples)} pairs", header, rows)


if __name__ == "__main__":
    main()
