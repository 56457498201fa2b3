"""Replacing some of a site's units, and what stands in for them under each intervention."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.units import ERROR, Numbers, UnitSite
from circuitkit.engine.batches import default_budget
from circuitkit.engine.dense import Activations
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.means import widths
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.coders import Coder, Load, no_dictionaries
from circuitkit.engine.units.means import UnitMeans
from circuitkit.engine.weights import Weights
from circuitkit.errors import InputError
from circuitkit.interventions import ZERO
from circuitkit.prompts.example import Example


class SiteGates(NamedTuple):
    numbers: Tensor  # [unit], in order, without the error
    units: Tensor  # [live row, unit]
    error: Tensor | None  # [live row, 1]; None if it has the gate of the `others`
    others: Tensor | None  # [live row, 1]: of the units that are not listed; None if it is 0


class StandIn(NamedTuple):
    """Each is by live row, or has one row for all."""

    value: Tensor
    decoded: Tensor | None  # all of its units. It may be left out, unless the error is to be told from them.
    units: Tensor  # those asked for


class Splitter:
    """The sites of some circuits, on one model."""

    def __init__(
        self,
        weights: Weights,
        wanted: Mapping[UnitSite, Numbers],
        load: Load = no_dictionaries,
        mean_set: Sequence[Example] = (),
        budget: int | None = None,
    ) -> None:
        """`wanted` has every unit that may be given a gate."""
        self.weights, self._mean_set, self._budget = weights, mean_set, budget or default_budget(weights)
        self.coders = {site: Coder(weights, site, load) for site in wanted}
        self._wanted = {
            self.coders[site]: indices(x[x != ERROR], weights.device) for site, x in wanted.items()
        }
        self._means: dict[bool, UnitMeans] = {}  # by whether they are positional

    @property
    def floats_a_row(self) -> int:
        """One site's units for a moment, and what a batch keeps of each site's replacement."""
        widest = max((site.width for site in self.coders), default=0)
        return 4 * widest + sum(len(numbers) + self.weights.d_model for numbers in self._wanted.values())

    @property
    def floats_with_gradients(self) -> int:
        return self.floats_a_row + 6 * sum(site.width for site in self.coders)

    def mixed(
        self, site: UnitSite, gates: SiteGates, read: Tensor, value: Tensor | None, stand_in: StandIn
    ) -> Tensor:
        """The site's value, with each unit as far from its stand-in as its gate is open.

        `value` is needed only where the error or the other units have a gate.
        """
        coder, mixed, others = self.coders[site], stand_in.value, 0 if gates.others is None else gates.others
        if gates.others is not None:
            assert value is not None
            mixed = mixed + others * (value - stand_in.value)
        every = None if gates.error is None else coder.units(read)
        if every is not None and gates.error is not None:
            assert value is not None and stand_in.decoded is not None
            error_change = value - coder.decoded(every) - (stand_in.value - stand_in.decoded)
            mixed = mixed + (gates.error - others) * error_change
        if len(gates.numbers):
            units = coder.units(read, gates.numbers) if every is None else every[:, gates.numbers]
            mixed = mixed + coder.decoded((gates.units - others) * (units - stand_in.units), gates.numbers)
        return mixed.expand(len(read), -1)

    def stand_in(
        self,
        site: UnitSite,
        gates: SiteGates,
        replacer: Replacer,
        layout: Layout,
        base: Activations,
        kept: dict[UnitSite, StandIn],
    ) -> StandIn:
        """`base` is that layer of the replacement run, and `kept` is for the batch's next circuit."""
        coder, how, numbers = self.coders[site], replacer.intervention, gates.numbers
        if how.means:
            return StandIn(*self._means_of(how.positional).at(coder, layout, numbers))
        if how.trained or how is ZERO:
            units, error = self._constants(replacer)[site]
            decoded = coder.decoded(units)
            return StandIn(decoded + coder.parts.bias + error, decoded, units[:, numbers])
        if not (how.paired or how.donors):
            raise InputError(
                f"`{how.name}` has no replacement for neurons or features. Use another intervention."
            )
        if site not in kept and coder.parts.is_elementwise and gates.error is None:
            read, value = coder.seen_in(base, slice(layout.n_live))
            return StandIn(value, None, coder.units(read, numbers) if len(numbers) else value[:, :0])
        if site not in kept:
            read, value = coder.seen_in(base, slice(layout.n_live))
            every = coder.units(read)
            kept[site] = StandIn(value, coder.decoded(every), every[:, self._wanted[coder]])
        return kept[site]._replace(
            units=kept[site].units[:, torch.searchsorted(self._wanted[coder], numbers)]
        )

    def _means_of(self, positional: bool) -> UnitMeans:
        if not self._mean_set:
            raise ValueError("The means of units need the mean set.")
        if positional not in self._means:
            self._means[positional] = UnitMeans(
                self.weights, self._wanted, self._mean_set, positional, self._budget
            )
        return self._means[positional]

    def _constants(self, replacer: Replacer) -> dict[UnitSite, tuple[Tensor, Tensor]]:
        """Each site's units and error. Trained ones follow the nodes' in the table; the others are 0."""
        sizes = [size for site, coder in self.coders.items() for size in (site.width, len(coder.parts.bias))]
        table = self.weights.final_norm.weight.new_zeros(1, sum(sizes))
        if replacer.intervention.trained and replacer.means:
            table = replacer.means.table[:, sum(widths(self.weights)) :]
        parts = table.split(sizes, dim=1)
        errors = (error * bool(site.dictionary) for site, error in zip(self.coders, parts[1::2], strict=True))
        return dict(zip(self.coders, zip(parts[::2], errors, strict=True), strict=True))

    def first_constants(self, prompts: Sequence[Example]) -> list[Tensor]:
        """Their means over all tokens, as `_constants` reads them."""
        if not self.coders:
            return []
        every = {
            coder: torch.arange(site.width, device=self.weights.device) for site, coder in self.coders.items()
        }
        prompts = [replace(prompt, group="") for prompt in prompts]
        means, parts = UnitMeans(self.weights, every, prompts, False, self._budget).of_group(""), []
        for site, coder in self.coders.items():
            value, decoded, units = means[site].split([*[len(coder.parts.bias)] * 2, site.width], dim=1)
            parts += [units, value - decoded - coder.parts.bias]
        return parts


def units_in(circuits: Iterable[Circuit]) -> dict[UnitSite, Numbers]:
    """By site, all that any of them lists."""
    wanted: dict[UnitSite, Numbers] = {}
    for units in (circuit.units for circuit in circuits if circuit.units):
        for site in units.listed:
            wanted[site] = numpy.union1d(wanted.get(site, units.numbers(site)), units.numbers(site))
    return wanted
