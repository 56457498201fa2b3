"""How much memory activations take. Batches are cut by these estimates, and a study is checked against them.

Each `..._floats` is what some work holds for one row, that is, one token. Nothing here imports torch.
"""

from typing import NamedTuple

from circuitkit.circuits.shape import Shape
from circuitkit.circuits.units import MlpWidths
from circuitkit.files import MB

CPU_BUDGET = 400 * MB
KEPT_SUMS = 32  # that a parent holds for its trials


class Sizes(NamedTuple):
    shape: Shape
    d_model: int
    d_head: int
    d_mlp: int
    vocab: int
    coupled: bool = False  # as in `Network`
    float_bytes: int = 4

    @property
    def head_width(self) -> int:
        return self.shape.n_heads * self.d_head


def widest_mlp(d_mlp: MlpWidths, d_model: int) -> int:
    """A token's share of a mixture is taken for a dense MLP of the usual width."""
    return d_mlp if isinstance(d_mlp, int) else max(units.n_neurons or 4 * d_model for units in d_mlp)


def cpu_budget(mlp_bytes: int) -> int:
    """A large model needs long batches to pay for reading its weights, and its machine has the room."""
    return max(CPU_BUDGET, mlp_bytes // 2)


def example_bytes(sizes: Sizes, length: int, floats_a_row: int) -> int:
    """Count what is held throughout, what one layer needs for a moment, and the logits."""
    in_passing = 2 * layer_floats(sizes) + 3 * sizes.d_mlp + 3 * sizes.shape.n_heads * length
    return (length * (floats_a_row + in_passing) + 4 * sizes.vocab) * sizes.float_bytes


def layer_floats(sizes: Sizes) -> int:
    """Count one layer's `Activations`."""
    return 3 * sizes.d_model + (5 if sizes.coupled else 4) * sizes.head_width


def run_floats(sizes: Sizes) -> int:
    """Count every layer's `Activations`."""
    return sizes.shape.n_layers * layer_floats(sizes)


def shared_floats(sizes: Sizes) -> int:
    """Return the most that circuits keep for each other: the outputs of two whole forward passes."""
    return 2 * sizes.shape.n_layers * (sizes.d_model + sizes.head_width)


def pool_floats(sizes: Sizes, n_slots: int, n_sums: int) -> int:
    """Count a pool, and so many sums at once, each before and after its norm."""
    return (n_slots + 2 * n_sums) * sizes.d_model


def least_floats(sizes: Sizes) -> int:
    """Count a small circuit in a lean batch."""
    return pool_floats(sizes, n_slots=6, n_sums=1)


def warm_floats(sizes: Sizes) -> int:
    """Count a batch that any circuit may run on."""
    shape = sizes.shape
    return run_floats(sizes) + pool_floats(sizes, shape.logits, 3 * shape.n_heads) + shared_floats(sizes)


def parent_floats(sizes: Sizes, n_nodes: int) -> int:
    """Count the replacement run, the parent's outputs, and a slot for each node in it and in a trial."""
    return 5 * run_floats(sizes) // 3 + pool_floats(sizes, 2 * (n_nodes + 1) + KEPT_SUMS + 1, 0)


def site_floats(sizes: Sizes, n_sites: int) -> int:
    """Count two runs, and each site's q, k and v, and its keys and values as attention lays them out."""
    return 2 * run_floats(sizes) + n_sites * 5 * sizes.head_width + 3 * sizes.d_mlp


def gradient_floats(sizes: Sizes, length: int) -> int:
    """Count every source's output, a layer's gradients by reader, and all that is kept for the way back."""
    shape = sizes.shape
    a_layer = 4 * layer_floats(sizes) + 2 * sizes.d_mlp + 2 * shape.n_heads * length
    return (shape.logits + 9 * shape.n_heads) * sizes.d_model + shape.n_layers * a_layer


def gated_floats(sizes: Sizes, length: int) -> int:
    """Count the replacement run, and the way back."""
    a_layer = 5 * layer_floats(sizes) + 3 * sizes.d_mlp + 2 * sizes.shape.n_heads * length
    return sizes.shape.n_layers * a_layer


def wired_floats(sizes: Sizes, n_nodes: int, n_readers: int, n_edges: int) -> int:
    """Count what gradients over edges add: a node's output, a reader's input and its gradient, and an edge's
    gate, gradient and indices.
    """
    return (n_nodes + 2 * n_readers) * sizes.d_model + 8 * n_edges


def means_bytes(sizes: Sizes, n_slots: int) -> int:
    """Count the running sums in float64, a batch's share of them, and the finished table."""
    return (8 + 8 + 4) * n_slots * sizes.shape.n_layers * (sizes.d_model + sizes.head_width)
