"""What the circuits on one batch share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from circuitkit.circuits.units import UnitSite
from circuitkit.engine import dense
from circuitkit.engine.components import Activations
from circuitkit.engine.layout import Layout, RowSet
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import OfUnits, Replacer
from circuitkit.engine.units.splitter import UnitReplacement


@dataclass(frozen=True)
class GatedBatch:
    model: Network
    layout: Layout
    input_change: Tensor  # [live row, d_model]: the embedding less its replacement
    base: Sequence[Activations]  # the replacement run
    of_units: OfUnits | None
    kept_units: dict[UnitSite, UnitReplacement] = field(default_factory=dict)  # for the next circuit
    # It is told the layer, the rows and the input of each MLP that a circuit computes.
    watch: Callable[[int, RowSet, Tensor], None] | None = None

    @classmethod
    def of(cls, model: Network, layout: Layout, replacer: Replacer) -> "GatedBatch":
        embedded, layers, of_units = replacer.run(model, layout)
        return cls(
            model, layout, (model.embed(layout.clean) - embedded)[: layout.n_live], list(layers), of_units
        )

    @cached_property
    def own(self) -> Sequence[Activations]:
        """Return the unmodified model's run, from which a circuit that replaces little can start."""
        return list(dense.clean_run(self.model, self.layout))
