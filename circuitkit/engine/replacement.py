"""What stands in for each output outside the circuit: the run in which everything is replaced."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit, complement
from circuitkit.circuits.shape import VALUE
from circuitkit.engine import dense, ops
from circuitkit.engine.dense import Activations, Outputs
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.means import Means, widths
from circuitkit.engine.weights import Attention, Weights
from circuitkit.interventions import INTERVENTIONS, Intervention
from circuitkit.prompts.example import Example


@dataclass(frozen=True)
class Replacement:
    embedded: Tensor  # [row, d_model]
    layers: Iterator[Activations]  # each is computed when it is asked for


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
        """The runs that an example's value is the mean of."""
        if not self.intervention.donors:
            return [example]
        if not example.donors:
            raise ValueError(f"The intervention {self.name!r} needs a donor for each example.")
        return [example.with_donor(donor) for donor in example.donors]

    def lay_out(self, examples: Sequence[Example], device: torch.device, apart: bool = False) -> Layout:
        """Its `clean` is the prompt that the model runs on."""
        how = self.intervention
        examples = [example.swapped() for example in examples] if how.on_corrupt else examples
        return Layout(examples, device, paired=how.paired or how.donors, apart=apart)

    def live(self, circuit: Circuit) -> Circuit:
        """What is computed, and not replaced."""
        return complement(circuit) if self.intervention.is_splice else circuit

    def run(self, weights: Weights, layout: Layout) -> Replacement:
        return self.intervention.replace(StandIns(weights, layout, self))


@dataclass(frozen=True)
class StandIns:
    """What an intervention chooses from."""

    weights: Weights
    layout: Layout
    replacer: Replacer

    def corrupt_run(self) -> Replacement:
        """The model's own outputs on the corrupt prompts, each row's taken at its counterpart."""
        weights, layout = self.weights, self.layout
        if not any(example.counterparts for example in layout.examples):
            embedded = ops.embed(weights, layout.corrupt)
            return Replacement(embedded, dense.forward(weights, embedded, layout))
        other, rows = layout.counterparts()
        embedded = ops.embed(weights, other.clean)
        layers = (seen.at(rows) for seen in dense.forward(weights, embedded, other))
        # A counterpart brings its learned position with it, so that the empty circuit is the corrupt run.
        own_positions = ops.with_positions(weights, torch.zeros_like(embedded[rows]), layout)
        return Replacement(ops.with_positions(weights, embedded, other)[rows] - own_positions, layers)

    def zeros(self) -> Replacement:
        weights, n_rows = self.weights, self.layout.n_rows
        zero = torch.zeros(weights.d_model, dtype=weights.dtype, device=weights.device).expand(n_rows, -1)

        def outputs(layer: int) -> Outputs:
            z = constant_z(weights.layers[layer].attention, self.replacer.process_weights)
            z = z[:, None].expand(-1, n_rows, -1)
            return Outputs(z, z, zero)

        return self.given(zero, outputs)

    def means(self, positional: bool) -> Replacement:
        return self._from_table(self._means.slots(self.layout, positional))

    def constants(self) -> Replacement:
        """They are a table of means with one slot."""
        return self._from_table(torch.zeros_like(self.layout.owner))

    @property
    def _means(self) -> Means:
        if self.replacer.means is None:
            raise ValueError(f"The intervention {self.replacer.name!r} needs means.")
        return self.replacer.means

    def _from_table(self, slots: Tensor) -> Replacement:
        weights = self.weights
        embedded, *columns = self._means.table[:, : sum(widths(weights))].split(widths(weights), dim=1)
        n_columns = len(columns) // len(weights.layers)

        def by_head(column: Tensor) -> Tensor:
            return column[slots].unflatten(1, (-1, weights.d_head)).transpose(0, 1).contiguous()

        def outputs(layer: int) -> Outputs:
            *heads, mlp_out = columns[layer * n_columns : (layer + 1) * n_columns]
            z = by_head(heads[0])
            return Outputs(by_head(heads[1]) if weights.coupled else z, z, mlp_out[slots])

        return self.given(embedded[slots], outputs)

    def given(self, embedded: Tensor, outputs: Callable[[int], Outputs]) -> Replacement:
        """The run in which `input` is `embedded`, and each layer writes these outputs."""
        return Replacement(embedded, dense.forward(self.weights, embedded, self.layout, _Given(outputs)))


class _Given(dense.Hooks):
    def __init__(self, outputs: Callable[[int], Outputs]) -> None:
        self._outputs = outputs

    def replacement(self, layer: int) -> Outputs:
        return self._outputs(layer)


def constant_z(attention: Attention, process_weights: bool) -> Tensor:
    """[head, d_head]. Attention weights sum to 1, so a constant in v passes to z unchanged."""
    heads = range(len(attention.w_out))
    values = indices([attention.projection(VALUE, head) for head in heads], attention.w_out.device)
    constant = attention.b_qkv[values]
    if attention.norm.bias is not None:
        constant = constant + attention.w_qkv[values].to(constant.dtype) @ attention.norm.bias
    return constant if process_weights else torch.zeros_like(constant)
