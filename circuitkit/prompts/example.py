"""One tokenized prompt pair: what the engine reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from circuitkit.circuits.positions import Position


@dataclass(frozen=True, slots=True)
class Example:
    clean: tuple[int, ...]
    corrupt: tuple[int, ...]
    correct: tuple[int, ...] = ()
    incorrect: tuple[int, ...] = ()
    row: int = 0
    start: int = 0  # 1 where the clean prompt begins with BOS, which positions leave out
    positions: Mapping[str, int] = field(default_factory=dict)
    group: str = ""  # the group that its means are taken in
    whole: bool = False  # whether each answer is one run of tokens, not a choice of first tokens
    tail: int = 0  # how many of an answer's tokens are appended to both prompts

    @property
    def aligned(self) -> bool:
        return len(self.clean) == len(self.corrupt)

    @property
    def length(self) -> int:
        """Of the clean prompt alone."""
        return len(self.clean) - self.tail

    def index(self, position: Position) -> int:
        """The position as an index into `clean`."""
        if position.name == "end":
            return self.length - 1 + position.offset
        return self.start + (self.positions[position.name] if position.name else 0) + position.offset
