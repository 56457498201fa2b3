"""What a batch of examples needs before any circuit runs on it, kept from one call to the next."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from circuitkit.prompts.example import Example

T = TypeVar("T")


@dataclass
class Warm:
    """Batches beyond `room` bytes are prepared again at each call."""

    room: int = 0
    subject: object = None  # all that decides what is prepared, besides the batch
    overflowed: bool = False
    _kept: dict[str, tuple[int, Any]] = field(default_factory=dict, repr=False)

    def only(self, subject: object, room: int) -> "Warm":
        if (subject, room) != (self.subject, self.room):
            self.subject, self.room, self.overflowed, self._kept = subject, room, False, {}
        return self

    @contextmanager
    def offered(self) -> Iterator[None]:
        """To the jobs that run in this process meanwhile, so that they stay plain data."""
        token = CALLERS.set(self)
        try:
            yield
        finally:
            CALLERS.reset(token)

    def get(self, batch: Sequence[Example], size: int, prepare: Callable[[], T]) -> T:
        if (key := repr(batch)) not in self._kept:
            if size + sum(size for size, _ in self._kept.values()) > self.room:
                self.overflowed = True
                return prepare()
            self._kept[key] = size, prepare()
        kept: T = self._kept[key][1]
        return kept


CALLERS: ContextVar[Warm | None] = ContextVar("warm", default=None)
