"""Mean activations over a set of prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from circuitkit.engine import Floats, dense
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.network import Network
from circuitkit.prompts.example import Example

Groups = dict[str, tuple[int, int]]  # a group -> its first slot, and how many positions it reaches


@dataclass(frozen=True)
class Means:
    """A table with a slot for each position of each group, and after them one for the whole group.

    Its values are on the model's own scale, at which one rate suits all constants that are trained from them.
    """

    table: Tensor  # [slot, width]: the embedding, then for each layer z, raw z if it differs, and the MLP
    groups: Groups

    @classmethod
    def stored(cls, table: Floats, groups: Groups, device: torch.device) -> "Means":
        return cls(torch.from_numpy(table).to(device), groups)

    def slots(self, layout: Layout, positional: bool) -> Tensor:
        """Return [row]: the slot that replaces each row."""
        slots = []
        for owner, position in zip(layout.owner.tolist(), layout.position.tolist(), strict=True):
            example = layout.examples[owner]
            first, reach = self.groups[example.group]
            if positional and example.length > reach:
                raise ValueError(
                    f"a positional mean needs position {reach}, which no prompt of the mean set reaches. "
                    "Add a prompt as long as the longest one evaluated."
                )
            slots.append(first + (example.mean_position(position) if positional else reach))
        return indices(slots, layout.device)


def widths(model: Network) -> list[int]:
    """Return the widths of the parts of a slot."""
    parts = [model.d_model]
    for heads in (layer.attention for layer in model.layers):
        parts += [*[heads.n_heads * heads.d_head] * (2 if model.coupled else 1), model.d_model]
    return parts


class MeanSums:
    """Running sums over each prompt's `clean` tokens, within its `group`. The last column counts them."""

    def __init__(self, model: Network, prompts: Sequence[Example], positional: bool = True) -> None:
        """Unless `positional`, every token goes to its group's first slot, which spares memory."""
        self.positional = positional
        reaches: dict[str, int] = {}
        for prompt in prompts:
            reaches[prompt.group] = max(reaches.get(prompt.group, 0), len(prompt.clean) if positional else 1)
        self.model, self.groups, n_slots = model, {}, 0
        for group, reach in sorted(reaches.items()):
            self.groups[group] = (n_slots, reach)
            n_slots += reach + 1
        self.sums = torch.zeros(n_slots, sum(widths(model)) + 1, dtype=torch.float64)

    @torch.no_grad()
    def add(self, prompts: Sequence[Example], budget: int | None = None) -> None:
        for _, (slots, total) in map_batches(
            self.model, prompts, self._sum, 3 * len(self.sums[0]) * self.positional, budget
        ):
            self.sums.index_add_(0, slots, total.double())

    def _sum(self, batch: list[Example]) -> tuple[Tensor, Tensor]:
        model, layout = self.model, Layout(batch, self.model.device)
        tokens = [(i, t) for i, example in enumerate(batch) for t in range(len(example.clean))]
        wanted = torch.tensor(
            [self.groups[batch[i].group][0] + batch[i].mean_position(t) * self.positional for i, t in tokens]
        )
        slots, slot = wanted.unique(return_inverse=True)
        tally = torch.zeros(len(slots), layout.n_rows, dtype=model.dtype)  # how often a slot takes a row
        row = layout.grid.cpu()[tuple(torch.tensor(tokens).T)]
        tally.index_put_((slot, row), tally.new_ones(()), accumulate=True)
        adder = tally.to(model.device)
        embedded = model.embed(layout.clean)
        parts = [adder @ embedded * model.scale(0)]
        for layer, seen in enumerate(dense.forward(model, embedded, layout)):
            heads = (seen.z, seen.raw_z) if model.coupled else (seen.z,)
            parts += [*(adder @ z.transpose(0, 1).flatten(1) for z in heads)]
            parts.append(adder @ seen.mlp_out * model.scale(layer))
        return slots, torch.cat([*parts, adder.sum(1, keepdim=True)], dim=1).cpu()

    def means(self) -> Means:
        """This uses up the sums."""
        for first, reach in self.groups.values():
            self.sums[first + reach] = self.sums[first : first + reach].sum(0)
        table = self.sums[:, :-1].div_(self.sums[:, -1:])
        return Means(table.to(self.model.dtype).contiguous().to(self.model.device), self.groups)


def compute_means(model: Network, prompts: Sequence[Example], budget: int | None = None) -> Means:
    sums = MeanSums(model, prompts)
    sums.add(prompts, budget)
    return sums.means()
