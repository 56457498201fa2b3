"""How a task's texts are generated."""

from typing import NamedTuple

from circuitkit.files import digest


class Decoding(NamedTuple):
    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0

    def seed_of(self, prompt: tuple[int, ...]) -> int:
        """An example's seed follows from its clean prompt, and not from its row or its batch."""
        return int(digest("sampling", self.seed, prompt)[:15], 16)
