"""The mean of each site's value, and of those of its units that some circuit lists."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from circuitkit.circuits.units import UnitSite
from circuitkit.engine import dense
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.network import Network
from circuitkit.engine.units.coders import Coder
from circuitkit.engine.units.cross_layer import Ahead
from circuitkit.errors import InputError
from circuitkit.prompts.example import Example


class UnitMeans:
    """A group's are computed when they are asked for, and only so many groups are kept as fit the budget."""

    def __init__(
        self,
        model: Network,
        wanted: Mapping[Coder, Tensor],
        prompts: Sequence[Example],
        positional: bool,
        budget: int,
    ) -> None:
        """`wanted` has the numbers of each site's units, in order."""
        self.model, self.wanted, self.positional, self._budget = model, wanted, positional, budget
        self._groups = defaultdict(list)
        for prompt in prompts:
            self._groups[prompt.group].append(prompt)
        self._width = sum(
            2 * len(coder.parts.bias) + len(numbers) * coder.unit_size for coder, numbers in wanted.items()
        )
        a_group = model.dtype.itemsize * self._width * self._n_slots(prompts)
        self.of_group = lru_cache(max(1, budget // 4 // a_group))(self._of_group)

    def _n_slots(self, prompts: Sequence[Example]) -> int:
        return max(len(prompt.clean) for prompt in prompts) if self.positional else 1

    def _slot(self, example: Example, index: int) -> int:
        return example.mean_position(index) if self.positional else 0

    @torch.no_grad()
    def _of_group(self, group: str) -> dict[UnitSite, Tensor]:
        """Each is [slot, column]: the site's value, its units decoded, and then the wanted units."""
        prompts, totals = self._groups[group], dict[UnitSite, Tensor]()
        n_slots, widest = self._n_slots(prompts), max(coder.n_values for coder in self.wanted)
        work = partial(self._sums, n_slots)
        for _, sums in map_batches(self.model, prompts, work, 4 * widest, self._budget // 2):
            totals = {site: part.add_(totals.get(site, 0)) for site, part in sums.items()}
        return {site: total[:, 1:] / total[:, :1] for site, total in totals.items()}

    def _sums(self, n_slots: int, batch: list[Example]) -> dict[UnitSite, Tensor]:
        """Each is [slot, column]: the number of tokens, and then their sums."""
        model, layout = self.model, Layout(batch, self.model.device)
        tally, grid = torch.zeros(n_slots, layout.n_rows, dtype=model.dtype), layout.grid.tolist()
        cells = [
            (self._slot(e, i), rows[i])
            for e, rows in zip(batch, grid, strict=True)
            for i in range(len(e.clean))
        ]
        tally.index_put_(tuple(torch.tensor(cells).T), tally.new_ones(()), accumulate=True)
        adder, sums, ahead = tally.to(model.device), {}, Ahead()
        for layer, run in enumerate(dense.clean_run(model, layout)):
            for coder, numbers in self.wanted.items():
                if coder.site.layer == layer:
                    read, value = coder.seen_in(run)
                    covered = coder.covered(layout)
                    own = adder if covered is None else adder * covered.T
                    units = torch.tensordot(own, coder.units(read), dims=1)
                    sums[coder.site] = torch.cat(
                        [
                            own.sum(1, keepdim=True),
                            own @ value,
                            coder.decoded(units, None, ahead),
                            units[:, numbers].flatten(1),
                        ],
                        dim=1,
                    )
        return sums

    def at(self, coder: Coder, layout: Layout, numbers: Tensor) -> list[Tensor]:
        """For each live row, return the site's value, its units decoded, and these units."""
        width, device = len(coder.parts.bias), layout.device
        starts = 2 * width + coder.unit_size * torch.searchsorted(self.wanted[coder], numbers)
        own = (starts[:, None] + torch.arange(coder.unit_size, device=device)).flatten()
        columns = torch.cat([torch.arange(2 * width, device=device), own])
        places = zip(layout.owner[: layout.n_live].tolist(), layout.position.tolist(), strict=False)
        cells = defaultdict(list)  # by group: each row, and its slot
        for row, (owner, position) in enumerate(places):
            example = layout.examples[owner]
            cells[example.group].append((row, self._slot(example, position)))
        means = coder.parts.bias.new_empty(layout.n_live, len(columns))
        for group, pairs in cells.items():
            rows, slots = indices(pairs, device).T
            means[rows] = self.of_group(group)[coder.site][slots[:, None], columns]
        if (covered := coder.covered(layout)) is not None:
            means = means.where(covered[: layout.n_live], 0)
            if means.isnan().any():
                raise InputError(
                    f"the dictionary at `{coder.site.name}` has no mean at some position: the mean set has "
                    "only tokens there that it was not trained on. Add prompts to the mean set."
                )
        value, decoded, units = means.split([width, width, len(own)], dim=1)
        return [value, decoded, units.unflatten(1, (len(numbers), *coder.unit_shape))]
