"""A program: a few batched steps a layer, with their indices already on the device.

`compile` writes one, and `sparse` runs it. Wherever sums, projections or heads are counted, each stands for
as many in a row as the program has copies.
"""

from dataclasses import dataclass

from torch import Tensor

from circuitkit.backends.fast.trace import Trace
from circuitkit.circuits.positions import Where


@dataclass(frozen=True)
class Sums:
    """Some readers' inputs: each is the replacement run's stream, plus or minus some slots."""

    where: Where
    slots: Tensor  # [term]
    signs: Tensor | None  # [term]; None if all are added
    starts: Tensor  # [sum * copy]: where each one's terms begin


@dataclass(frozen=True)
class Projection:
    """One batched matmul over a run of sums, each of which feeds the same number of q, k or v."""

    sums: slice
    matrices: Tensor  # [sum, width]: into w_qkv
    is_whole: bool  # whether that is all of w_qkv, in order, which then needs no copy
    entries: slice  # where the results go in the step's table


@dataclass(frozen=True)
class Read:
    sums: Sums
    projections: list[Projection]


@dataclass(frozen=True)
class Heads:
    """These heads are in one layer, and are computed at the same positions."""

    nodes: list[int]
    where: Where
    numbers: Tensor  # [head]: in their layer


@dataclass(frozen=True)
class Attend:
    heads: Heads
    entries: Tensor  # [3, head * copy]: each one's q, k and v in the step's table


@dataclass(frozen=True)
class Normed:
    """Heads that a norm after attention reads."""

    heads: Heads
    kept: Tensor  # [head, copy]: where this is 0, the norm reads the replacement


@dataclass(frozen=True)
class Write:
    """One batched matmul into a run of bundles, each of which has the same number of heads."""

    heads: Heads
    slots: slice
    placed: bool  # whether the slots must be 0 at other positions


@dataclass(frozen=True)
class AttentionStep:
    layer: int
    table: Tensor  # [entry * copy]: the base run's q, k or v that each entry starts as
    reads: list[Read]
    attends: list[Attend]
    loads: list[int]  # the heads whose z an earlier circuit left
    normed: list[Normed]
    writes: list[Write]


@dataclass(frozen=True)
class Mlps:
    """A layer's MLP, in circuits that compute it at the same positions."""

    nodes: list[int]
    inputs: Sums


@dataclass(frozen=True)
class MlpStep:
    layer: int
    computed: list[Mlps]
    slots: dict[int, slice]  # by node, with those whose output an earlier circuit left


@dataclass(frozen=True)
class SumStep:
    """Keeps a long sum in a slot, for later sums to start from."""

    sums: Sums
    slot: int


Step = AttentionStep | MlpStep | SumStep


@dataclass(frozen=True)
class Program:
    trace: Trace
    steps: list[Step]
    output: Sums  # what the logits read, in each circuit
    n_slots: int

    @property
    def most_sums(self) -> int:
        """Return the most sums that a layer's heads read at once."""
        reads = (read for step in self.steps if isinstance(step, AttentionStep) for read in step.reads)
        return max((len(read.sums.starts) for read in reads), default=0)
