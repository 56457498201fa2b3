"""What stands in for each output outside the circuit: the run in which everything is replaced."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit, check_suits, complement
from circuitkit.engine import dense
from circuitkit.engine.components import Activations
from circuitkit.engine.edits import Edit, Hook
from circuitkit.engine.layout import Layout
from circuitkit.engine.means import Means, widths
from circuitkit.engine.network import Network
from circuitkit.engine.past import Past
from circuitkit.interventions import INTERVENTIONS, Intervention
from circuitkit.prompts.example import Example

if TYPE_CHECKING:
    from circuitkit.engine.units.splitter import UnitReplacement, UnitSources

OfUnits = Callable[["UnitSources"], "UnitReplacement"]


class Replacement(NamedTuple):
    embedded: Tensor  # [row, d_model]
    layers: Iterator[Activations]  # each is computed when it is asked for
    of_units: OfUnits | None  # None if neurons and features have no replacement


class Outputs(NamedTuple):
    """What a layer's heads and MLP write, in the terms of `Activations`."""

    raw_z: Tensor
    z: Tensor
    mlp_out: Tensor


@dataclass(frozen=True)
class Replacer:
    """An intervention, by name, with what it needs."""

    name: str
    means: Means | None = None
    process_weights: bool = True  # whether zeros spare a head's constant part

    @property
    def intervention(self) -> Intervention:
        return INTERVENTIONS[self.name]

    def draws(self, example: Example) -> list[Example]:
        """Return the runs that an example's value is the mean of."""
        if not self.intervention.donors:
            return [example]
        if not example.donors:
            raise ValueError(f"The intervention {self.name!r} needs a donor for each example.")
        return [example.with_donor(donor) for donor in example.donors]

    def prompt(self, example: Example) -> tuple[int, ...]:
        """Return the prompt that the model runs on."""
        return example.corrupt if self.intervention.on_corrupt else example.clean

    def lay_out(
        self,
        examples: Sequence[Example],
        model: Network,
        apart: bool = False,
        all_live: bool = False,
        past: Past | None = None,
    ) -> Layout:
        """Its `clean` is the prompt that the model runs on."""
        how = self.intervention
        examples = [example.swapped() for example in examples] if how.on_corrupt else examples
        all_live |= any(model.is_long(len(x.clean)) != model.is_long(len(x.corrupt)) for x in examples)
        return Layout(examples, model.device, how.paired or how.donors, apart, all_live, past)

    def live(self, circuit: Circuit) -> Circuit:
        """Return what is computed, and not replaced. Steering replaces nothing, and is given the circuit."""
        how = self.intervention
        check_suits(circuit, how)
        return complement(circuit) if how.is_splice and not how.steers else circuit

    def run(self, model: Network, layout: Layout) -> Replacement:
        return self.intervention.replace(Sources(model, layout, self))


@dataclass(frozen=True)
class Sources:
    """The replacements that an intervention can choose from."""

    model: Network
    layout: Layout
    replacer: Replacer

    def corrupt_run(self) -> Replacement:
        """Take the model's own outputs on the corrupt prompts, each row's at its counterpart."""
        model, layout = self.model, self.layout
        if not any(example.counterparts for example in layout.examples):
            embedded = model.embed(layout.corrupt)
            return Replacement(embedded, dense.forward(model, embedded, layout), lambda units: units.of_run())
        other, rows = layout.of_corrupt, layout.counterparts()
        embedded = model.embed(other.clean)
        layers = (seen.at(rows) for seen in dense.forward(model, embedded, other))
        # A counterpart brings its learned position with it, so that the empty circuit is the corrupt run.
        own_positions = model.with_positions(torch.zeros_like(embedded[rows]), layout)
        moved = model.with_positions(embedded, other)[rows] - own_positions
        return Replacement(moved, layers, lambda units: units.of_run())

    def zeros(self) -> Replacement:
        """With `process_weights`, a head keeps its constant part."""
        zero, n_rows = torch.zeros_like(self.model.final_norm.weight), self.layout.n_rows

        def outputs(layer: int) -> Outputs:
            z = self.model.layers[layer].attention.constant_z(zero) * self.replacer.process_weights
            z = z[:, None].expand(-1, n_rows, -1)
            return Outputs(z, z, zero.expand(n_rows, -1))

        return self.given(zero.expand(n_rows, -1), outputs, lambda units: units.constants(None))

    def means(self, positional: bool) -> Replacement:
        return self._from_table(
            self._means.slots(self.layout, positional), lambda units: units.means(positional)
        )

    def constants(self) -> Replacement:
        """Trained constants are a table of means with one slot. Those of units follow the nodes'."""
        of_units = self._means.table[:, sum(widths(self.model)) :]
        return self._from_table(torch.zeros_like(self.layout.owner), lambda units: units.constants(of_units))

    @property
    def _means(self) -> Means:
        if self.replacer.means is None:
            raise ValueError(f"The intervention {self.replacer.name!r} needs means.")
        return self.replacer.means

    def _from_table(self, slots: Tensor, of_units: OfUnits) -> Replacement:
        model = self.model
        embedded, *columns = self._means.table[:, : sum(widths(model))].split(widths(model), dim=1)
        n_columns = len(columns) // len(model.layers)

        def outputs(layer: int) -> Outputs:
            *of_heads, mlp_out = columns[layer * n_columns : (layer + 1) * n_columns]
            z, *raw_z = (model.layers[layer].attention.by_head(x[slots]).contiguous() for x in of_heads)
            return Outputs(raw_z[0] if raw_z else z, z, mlp_out[slots] / model.scale(layer))

        return self.given(embedded[slots] / model.scale(0), outputs, of_units)

    def given(
        self, embedded: Tensor, outputs: Callable[[int], Outputs], of_units: OfUnits | None = None
    ) -> Replacement:
        """Make the run in which `input` is `embedded`, and each layer writes these outputs."""
        of_layer = lru_cache(maxsize=1)(outputs)

        def edit(layer: int, hook: Hook, field: int) -> Edit:
            return Edit(layer, hook, lambda live: of_layer(layer)[field])

        hooks = list(enumerate((Hook.Z, Hook.Z_NORMED, Hook.MLP_OUT)))
        edits = [edit(layer, hook, field) for layer in range(len(self.model.layers)) for field, hook in hooks]
        return Replacement(embedded, dense.forward(self.model, embedded, self.layout, edits), of_units)
