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

    @property
    def aligned(self) -> bool:
        return len(self.clean) == len(self.corrupt)

    def index(self, position: Position) -> int:
        """The position as an index into `clean`."""
        if position.name == "end":
            return len(self.clean) - 1 + position.offset
        return self.start + (self.positions[position.name] if position.name else 0) + position.offset
