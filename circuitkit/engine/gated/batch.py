"""What the circuits on one batch share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from circuitkit.circuits.units import UnitSite
from circuitkit.engine import dense
from circuitkit.engine.components import Activations
from circuitkit.engine.edits import Edit, Hook, Live
from circuitkit.engine.layout import Layout, RowSet
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import OfUnits, Replacer
from circuitkit.engine.units.cross_layer import Ahead
from circuitkit.engine.units.splitter import UnitReplacement


class _InTurn(Sequence[Activations]):
    """A run that is computed as far as it is read, from its first layer on. It holds one layer at a time."""

    def __init__(self, layers: Iterator[Activations], n_layers: int) -> None:
        self._layers, self._n_layers, self._number = layers, n_layers, -1

    def __len__(self) -> int:
        return self._n_layers

    def __getitem__(self, number: Any) -> Any:
        wanted = number % self._n_layers
        assert wanted >= self._number
        while self._number < wanted:
            self._latest, self._number = next(self._layers), self._number + 1
        return self._latest


@dataclass(frozen=True)
class GatedBatch:
    model: Network
    layout: Layout
    input_change: Tensor  # [live row, d_model]: the embedding less its replacement
    base: Sequence[Activations]  # the replacement run
    of_units: OfUnits | None
    strength: float | None = None  # of steering, whose `base` has the means
    kept_units: dict[UnitSite, UnitReplacement] = field(default_factory=dict)  # for the next circuit
    kept_ahead: Ahead = field(default_factory=Ahead)  # what those write to later layers
    # It is told the layer, the rows and the input of each MLP that a circuit computes.
    watch: Callable[[int, RowSet, Tensor], None] | None = None

    @classmethod
    def of(cls, model: Network, layout: Layout, replacer: Replacer, for_one: bool = False) -> "GatedBatch":
        """A batch `for_one` pass keeps no layer of the replacement run that the pass is done with."""
        embedded, layers, of_units = replacer.run(model, layout)
        change = (model.embed(layout.clean) - embedded)[: layout.n_live]
        base = _InTurn(layers, len(model.layers)) if for_one else list(layers)
        return cls(model, layout, change, base, of_units, replacer.intervention.strength)

    def watching(self, layer: int, rows: RowSet) -> Iterator[Edit]:
        """The edit must come before the MLP's own, so that it is reached only if the MLP is computed."""

        def tell(live: Live) -> Tensor:
            assert self.watch
            self.watch(layer, rows, live.read)
            return live.value

        if self.watch and self.model.shape.has_mlp(layer):
            yield Edit(layer, Hook.MLP_OUT, tell)

    @cached_property
    def own(self) -> Sequence[Activations]:
        """Return the unmodified model's run, from which a circuit that replaces little can start."""
        return list(dense.clean_run(self.model, self.layout))
