"""What is learned with the weights frozen: masks, directions, and the constants of `optimal`."""

from collections.abc import Sequence
from typing import NamedTuple

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.positions import Position
from circuitkit.files import digest
from circuitkit.prompts.example import Example


class MaskObjective(NamedTuple):
    """What a mask is trained for."""

    catalog: Catalog
    objective: str  # kl or metric
    n_steps: int
    seed: int
    background: Sequence[str] = ()
    avoided: Sequence[int] = ()  # entries of the catalog
    sizes: Sequence[int] = ()  # of the circuits that are asked for; none stands for every size


class DirectionSearch(NamedTuple):
    """What a direction is to be found on."""

    examples: list[Example]
    others: list[Example] | None  # the prompts to set them against; None for their own corrupt twins
    site: str | None  # None to choose a layer of the stream
    position: Position  # at which it is read
    is_placed: bool  # whether it is changed only there, and not at every token
    rank: int
    n_steps: int  # of training; 0 for a difference of means
    seed: int
    is_judged_by_metric: bool  # whether the task's metric chooses its layer

    def names_at(self, site: str) -> list[str]:
        return [f"{site}.d{row}{f'@{self.position}' * self.is_placed}" for row in range(self.rank)]

    @property
    def key(self) -> str:
        lists = [
            [(x.clean, x.corrupt, x.correct, x.incorrect, x.index(self.position)) for x in some or ()]
            for some in (self.examples, self.others)
        ]
        return digest(lists, *self[2:])
