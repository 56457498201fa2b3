"""What a gated pass starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from circuitkit.circuits.units import UnitSite
from circuitkit.engine import ops
from circuitkit.engine.dense import Activations
from circuitkit.engine.layout import Layout
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import StandIn
from circuitkit.engine.weights import Weights


@dataclass(frozen=True)
class GatedBatch:
    layout: Layout
    replacer: Replacer
    input_change: Tensor  # [live row, d_model]: the embedding less its replacement
    base: Sequence[Activations]  # the replacement run
    stand_ins: dict[UnitSite, StandIn] = field(default_factory=dict)  # that `Splitter` keeps

    @classmethod
    def of(cls, weights: Weights, layout: Layout, replacer: Replacer) -> "GatedBatch":
        replacement = replacer.run(weights, layout)
        change = ops.embed(weights, layout.clean) - replacement.embedded
        return cls(layout, replacer, change[: layout.n_live], list(replacement.layers))
