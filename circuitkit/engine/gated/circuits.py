"""A circuit as gates of 0 and 1."""

from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import END, EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import INPUT
from circuitkit.engine import memory
from circuitkit.engine.gated import edges, nodes
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.weights import Weights


class GatedCircuit:
    def __init__(self, weights: Weights, circuit: Circuit, output: Where = END) -> None:
        self.weights, self.circuit = weights, circuit
        if circuit.edges is None:
            self._wiring, kept = None, circuit.nodes | 1 << INPUT
            self._places = [
                circuit.places.get(node, EVERYWHERE) if kept >> node & 1 else NOWHERE
                for node in range(weights.shape.logits)
            ]
        else:
            self._wiring, self._places = (
                edges.Wiring(weights, circuit, output),
                [EVERYWHERE] * circuit.n_edges,
            )

    def floats_a_row(self, length: int) -> int:
        """With gradients."""
        return memory.gated_floats(self.weights.sizes, length, self.circuit.n_nodes if self._wiring else 0)

    def final_stream(self, batch: GatedBatch) -> Tensor:
        """[live row, d_model]"""
        gates = batch.layout.marks(self._places).to(self.weights.dtype)
        if self._wiring:
            return edges.final_stream(self.weights, self._wiring, batch, gates)
        return nodes.final_stream(self.weights, batch, self.circuit.nodes, gates)
