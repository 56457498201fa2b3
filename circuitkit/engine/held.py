"""What a batch of examples needs before any circuit runs on it, kept from one call to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from circuitkit.prompts.example import Example

T = TypeVar("T")


@dataclass
class Held:
    """Batches beyond `room` bytes are prepared again at each call."""

    room: int = 0
    subject: object = None  # all that decides what is prepared, besides the batch
    overflowed: bool = False
    _kept: dict[str, tuple[int, Any]] = field(default_factory=dict, repr=False)

    def only(self, subject: object) -> "Held":
        if subject != self.subject:
            self.subject, self.overflowed, self._kept = subject, False, {}
        return self

    def get(self, batch: Sequence[Example], size: int, prepare: Callable[[], T]) -> T:
        if (key := repr(batch)) not in self._kept:
            if size + sum(size for size, _ in self._kept.values()) > self.room:
                self.overflowed = True
                return prepare()
            self._kept[key] = size, prepare()
        kept: T = self._kept[key][1]
        return kept
