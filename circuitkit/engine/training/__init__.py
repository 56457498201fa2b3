"""What is learned by gradient descent, with the weights frozen: masks, and the constants of `optimal`."""

from collections.abc import Sequence
from typing import NamedTuple


class Aim(NamedTuple):
    """What a mask is trained for."""

    nodes: bool
    objective: str  # kl or metric
    n_steps: int
    seed: int
    background: Sequence[str] = ()
    avoided: Sequence[int] = ()  # into `Shape.names`
