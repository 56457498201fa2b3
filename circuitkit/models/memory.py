"""The memory that a model will need, worked out before it loads."""

from typing import NamedTuple

from circuitkit.files import MB
from circuitkit.models.card import Card

LIBRARIES, CPU_BUDGET = 700 * MB, 400 * MB


class Needs(NamedTuple):
    weights: int
    activations: int

    def main_memory(self, on_gpu: bool) -> int:
        return LIBRARIES + self.weights + (0 if on_gpu else self.activations)


def needs(card: Card, dtype: str, memory_mb: int | None) -> Needs:
    return Needs(
        4 * (card.sizes["matrices"] + card.sizes["others"]), memory_mb * MB if memory_mb else CPU_BUDGET
    )
