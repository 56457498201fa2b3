"""What is learned by gradient descent, with the weights frozen: masks, and the constants of `optimal`."""

from collections.abc import Sequence
from typing import NamedTuple

from circuitkit.circuits.catalog import Catalog


class MaskObjective(NamedTuple):
    """What a mask is trained for."""

    catalog: Catalog
    objective: str  # kl or metric
    n_steps: int
    seed: int
    background: Sequence[str] = ()
    avoided: Sequence[int] = ()  # entries of the catalog
