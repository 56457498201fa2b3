"""Replacing some of a site's units, and what stands in for them under each intervention."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import NOWHERE
from circuitkit.circuits.units import ERROR, Numbers, Units, UnitSite
from circuitkit.engine.batches import default_budget
from circuitkit.engine.components import Activations
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.network import Network
from circuitkit.engine.units.coders import Load, coder_of, no_dictionaries
from circuitkit.engine.units.cross_layer import Ahead, PassAhead
from circuitkit.engine.units.means import UnitMeans
from circuitkit.prompts.example import Example


class SiteGates(NamedTuple):
    numbers: Tensor  # [unit], in order, without the error
    units: Tensor  # [live row, unit]
    error: Tensor | None  # [live row, 1]; None if it has the gate of the `others`
    others: Tensor | None  # [live row, 1]: of the units that are not listed; None if it is 0
    feeds_error: bool = False  # whether its features cross to a layer whose error has a gate

    @property
    def needs_every_unit(self) -> bool:
        return self.error is not None or self.feeds_error


class UnitReplacement(NamedTuple):
    """Each is by live row, or has one row for all."""

    value: Tensor
    decoded: Tensor | None  # all of its units. It may be left out, unless the error is to be told from them.
    units: Tensor  # those asked for


class Splitter:
    """The sites of some circuits, on one model."""

    def __init__(
        self,
        model: Network,
        wanted: Mapping[UnitSite, Numbers],
        load: Load = no_dictionaries,
        mean_set: Sequence[Example] = (),
        budget: int | None = None,
    ) -> None:
        """`wanted` has every unit that may be given a gate."""
        self.model, self._mean_set, self.budget = model, mean_set, budget or default_budget(model)
        self.coders = {site: coder_of(model, site, load) for site in wanted}
        self.wanted = {self.coders[site]: indices(x[x != ERROR], model.device) for site, x in wanted.items()}
        self._means: dict[bool, UnitMeans] = {}  # by whether they are positional

    @property
    def floats_a_row(self) -> int:
        """Count one site's units for a moment, and what a batch keeps of each site's replacement."""
        widest = max((coder.n_values for coder in self.coders.values()), default=0)
        values = {site.name: len(coder.parts.bias) for site, coder in self.coders.items()}
        ahead = sum({site.name: values[site.name] for site in self.coders if site.cross_layer_set}.values())
        return 4 * widest + sum(map(len, self.wanted.values())) + sum(values.values()) + 6 * ahead

    @property
    def floats_with_gradients(self) -> int:
        return self.floats_a_row + 6 * sum(coder.n_values for coder in self.coders.values())

    def mixed(
        self,
        site: UnitSite,
        gates: SiteGates,
        read: Tensor,
        value: Tensor | None,
        replaced: UnitReplacement,
        ahead: PassAhead,
    ) -> Tensor:
        """Return the site's value, with each unit as far from its replacement as its gate is open.

        `value` is needed only where the error or the other units have a gate.
        """
        coder, mixed, others = self.coders[site], replaced.value, 0 if gates.others is None else gates.others
        if gates.others is not None:
            assert value is not None
            mixed = mixed + others * (value - replaced.value)
        every = coder.units(read) if gates.needs_every_unit else None
        decoded = None if every is None else coder.decoded(every, None, ahead.every)
        if gates.error is not None:
            assert value is not None and decoded is not None and replaced.decoded is not None
            error_change = value - decoded - (replaced.value - replaced.decoded)
            mixed = mixed + (gates.error - others) * error_change
        if len(gates.numbers):
            units = coder.units(read, gates.numbers) if every is None else every[:, gates.numbers]
            changes = units - replaced.units
            mixed = mixed + coder.written(changes, gates.units - others, gates.numbers, ahead.listed)
        elif site.cross_layer_set:  # the features of earlier layers write here too
            mixed = mixed + coder.decoded(read[:, :0], gates.numbers, ahead.listed)
        return mixed.expand(len(read), -1)

    def means(self, positional: bool) -> UnitMeans:
        if not self._mean_set:
            raise ValueError("The means of units need the mean set.")
        if positional not in self._means:
            self._means[positional] = UnitMeans(
                self.model, self.wanted, self._mean_set, positional, self.budget
            )
        return self._means[positional]

    def first_constants(self, prompts: Sequence[Example]) -> list[Tensor]:
        """Return their means over all tokens, as `UnitSources.constants` reads them."""
        if not self.coders:
            return []
        every = {
            coder: torch.arange(site.width, device=self.model.device) for site, coder in self.coders.items()
        }
        prompts = [replace(prompt, group="") for prompt in prompts]
        means, parts = UnitMeans(self.model, every, prompts, False, self.budget).of_group(""), []
        for site, coder in self.coders.items():
            value, decoded, units = means[site].split([*[len(coder.parts.bias)] * 2, coder.n_values], dim=1)
            parts += [units, value - decoded - coder.parts.bias]
        return parts


class UnitSources(NamedTuple):
    """The replacements that an intervention can choose from, for some of a site's units on one batch."""

    splitter: Splitter
    site: UnitSite
    gates: SiteGates
    layout: Layout
    base: Activations  # that layer of the replacement run
    kept: dict[UnitSite, UnitReplacement]  # for the batch's next circuit
    kept_ahead: Ahead  # what the features that are in `kept` write to later layers
    own_ahead: PassAhead

    def of_run(self) -> UnitReplacement:
        coder, numbers = self.splitter.coders[self.site], self.gates.numbers
        live, kept = slice(self.layout.n_live), self.kept.get(self.site)
        if (
            coder.parts.is_elementwise
            and not self.gates.needs_every_unit
            and not (kept and kept.decoded is not None)
        ):
            if not kept:
                value = coder.seen_in(self.base, live)[1]
                kept = self.kept[self.site] = UnitReplacement(value, None, value[:, :0])
            read = coder.read_in(self.base, kept.value, live)
            return kept._replace(units=coder.units(read, numbers)) if len(numbers) else kept
        if not kept or kept.decoded is None:
            read, value = coder.seen_in(self.base, live)
            every = coder.units(read)
            kept = UnitReplacement(
                value, coder.decoded(every, None, self.kept_ahead), every[:, self.splitter.wanted[coder]]
            )
            self.kept[self.site] = kept
        return kept._replace(units=kept.units[:, torch.searchsorted(self.splitter.wanted[coder], numbers)])

    def means(self, positional: bool) -> UnitReplacement:
        coder = self.splitter.coders[self.site]
        return UnitReplacement(*self.splitter.means(positional).at(coder, self.layout, self.gates.numbers))

    def constants(self, table: Tensor | None) -> UnitReplacement:
        """`table` [1, width] has each site's units and then its error. With None, they are all 0."""
        coders, coder = self.splitter.coders, self.splitter.coders[self.site]
        sizes = [size for one in coders.values() for size in (one.n_values, len(one.parts.bias))]
        table = self.base.out.new_zeros(1, sum(sizes)) if table is None else table
        units, error = table.split(sizes, dim=1)[2 * list(coders).index(self.site) :][:2]
        units = units.unflatten(1, (-1, *coder.unit_shape))
        decoded = coder.decoded(units, None, self.own_ahead.constants)
        value = decoded + coder.parts.bias + error * bool(self.site.dictionary)
        return UnitReplacement(value, decoded, units[:, self.gates.numbers])


def units_in(circuits: Iterable[Circuit]) -> dict[UnitSite, Numbers]:
    """Return by site all the units that any of the circuits lists."""
    wanted: dict[UnitSite, Numbers] = {}
    for units in (circuit.units for circuit in circuits if circuit.units):
        for site in units.listed:
            wanted[site] = numpy.union1d(wanted.get(site, units.numbers(site)), units.numbers(site))
    return wanted


def listed_at(units: Units, site: UnitSite, layout: Layout) -> Tensor:
    """Return [live row, unit]: whether each of a site's listed units is listed at that token."""
    numbers = units.numbers(site)
    listed = layout.marks([NOWHERE]).repeat(1, len(numbers))
    for where, some in units.listed[site].items():
        listed[:, indices(numpy.searchsorted(numbers, some), layout.device)] |= layout.marks([where])
    return listed
