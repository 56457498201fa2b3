"""One circuit under one intervention, at every token. It holds one layer of activations at a time."""

from collections.abc import Sequence

from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import Where
from circuitkit.engine import dense, memory
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.circuits import GatedCircuit
from circuitkit.engine.layout import Layout
from circuitkit.engine.past import Past
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import Splitter
from circuitkit.prompts.example import Example


class WholeModel:
    """The unmodified model, on the clean prompts."""

    floats_a_row = 0

    def __init__(self, splitter: Splitter) -> None:
        self.model, self.budget = splitter.model, splitter.budget

    @property
    def remembered_floats(self) -> int:
        """Count what the key-value cache holds for one token."""
        return sum(layer.attention.remembered_floats for layer in self.model.layers)

    def draws(self, example: Example) -> list[Example]:
        return [example]

    def lay_out(self, examples: Sequence[Example], past: Past | None = None) -> Layout:
        return Layout(examples, self.model.device, past=past)

    def final_stream(self, layout: Layout) -> Tensor:
        """Return [row, d_model]: what the logits read."""
        return dense.final_stream(self.model, layout)


class Intervened(WholeModel):
    """Its stream is right only at the positions `output`."""

    def __init__(self, splitter: Splitter, circuit: Circuit, replacer: Replacer, output: Where) -> None:
        super().__init__(splitter)
        self._replacer, self._gated = replacer, GatedCircuit(splitter, replacer.live(circuit), output)
        sizes, self._n_wired = self.model.sizes, self._gated.circuit.n_nodes * bool(self._gated.wiring)
        self.floats_a_row = splitter.floats_a_row + 2 * memory.layer_floats(sizes)
        if self._n_wired:
            self.floats_a_row += memory.pool_floats(sizes, self._n_wired + 2, 6 * sizes.shape.n_heads)
            self.floats_a_row += 2 * self._gated.circuit.n_edges

    @property
    def remembered_floats(self) -> int:
        """A corrupt run has a cache of its own. So may each head that has edges."""
        how, whole = self._replacer.intervention, super().remembered_floats
        own = self._n_wired * whole // len(self.model.layers) if self._n_wired else whole
        return own + whole * (how.paired or how.donors)

    def draws(self, example: Example) -> list[Example]:
        return self._replacer.draws(example)

    def lay_out(self, examples: Sequence[Example], past: Past | None = None) -> Layout:
        return self._replacer.lay_out(examples, self.model, all_live=True, past=past)

    def final_stream(self, layout: Layout) -> Tensor:
        return self._gated.final_stream(GatedBatch.of(self.model, layout, self._replacer, for_one=True))
