"""Mean activations over a set of prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from circuitkit.engine import dense, ops
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.weights import Weights
from circuitkit.prompts.example import Example


@dataclass(frozen=True)
class Means:
    """A table with a slot for each position of each group, and after them one for the whole group."""

    table: Tensor  # [slot, width]: the embedding, then for each layer z, raw z if it differs, and the MLP
    groups: dict[str, tuple[int, int]]  # group -> its first slot, and how many positions it reaches

    def slots(self, layout: Layout, positional: bool) -> Tensor:
        """[row]: the slot that replaces each row."""
        firsts = []
        for example in layout.examples:
            first, reach = self.groups[example.group]
            if positional and len(example.clean) > reach:
                raise ValueError(
                    f"mean-positional needs position {reach}, which no prompt of the mean set reaches. "
                    "Add a prompt as long as the longest one evaluated."
                )
            firsts.append(first if positional else first + reach)
        slots = indices(firsts, layout.device)[layout.owner]
        return slots + layout.position if positional else slots


def widths(weights: Weights) -> list[int]:
    """The widths of the parts of a slot."""
    heads = [weights.shape.n_heads * weights.d_head] * (2 if weights.coupled else 1)
    return [weights.d_model, *[*heads, weights.d_model] * len(weights.blocks)]


@torch.inference_mode()
def compute_means(weights: Weights, prompts: Sequence[Example], budget: int | None = None) -> Means:
    """Means over each example's `clean` tokens, within its `group`."""
    reaches: dict[str, int] = {}
    for prompt in prompts:
        reaches[prompt.group] = max(reaches.get(prompt.group, 0), len(prompt.clean))
    groups, n_slots = {}, 0
    for group, reach in reaches.items():
        groups[group] = (n_slots, reach)
        n_slots += reach + 1
    width = sum(widths(weights))
    sums = torch.zeros(n_slots, width, dtype=torch.float64)
    counts = torch.zeros(n_slots, 1, dtype=torch.float64)

    def add_up(batch: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
        layout = Layout(batch, weights.device)
        tokens = [(i, t) for i, example in enumerate(batch) for t in range(len(example.clean))]
        slots, slot = torch.tensor([groups[batch[i].group][0] + t for i, t in tokens]).unique(
            return_inverse=True
        )
        tally = torch.zeros(len(slots), layout.n_rows, dtype=weights.dtype)  # how often a slot takes a row
        row = layout.grid.cpu()[tuple(torch.tensor(tokens).T)]
        tally.index_put_((slot, row), tally.new_ones(()), accumulate=True)
        adder = tally.to(weights.device)
        embedded = ops.embed(weights, layout.clean)
        parts = [adder @ embedded]
        for layer in dense.forward(weights, embedded, layout):
            heads = (layer.z, layer.raw_z) if weights.coupled else (layer.z,)
            parts += [*(adder @ z.transpose(0, 1).flatten(1) for z in heads), adder @ layer.mlp_out]
        return slots, torch.cat(parts, dim=1).cpu(), tally.sum(1, keepdim=True)

    for _, (slots, total, count) in map_batches(weights, prompts, add_up, 3 * width, budget):
        sums.index_add_(0, slots, total.double())
        counts.index_add_(0, slots, count.double())
    for first, reach in groups.values():
        sums[first + reach] = sums[first : first + reach].sum(0)
        counts[first + reach] = counts[first : first + reach].sum(0)
    return Means(sums.div_(counts).to(weights.dtype).to(weights.device), groups)
