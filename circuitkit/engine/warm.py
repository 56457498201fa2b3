"""What a batch of examples needs before any circuit runs on it, kept from one call to the next."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

from circuitkit.prompts.example import Example

T = TypeVar("T")


class _Kept(NamedTuple):
    size: int  # in bytes
    prepared: Any


class BatchCache:
    """Batches beyond `room` bytes are prepared again at each call. A process's `BatchCache`s share that
    room.
    """

    def __init__(self, room: int = 0) -> None:
        self.room = self._offered_room = room
        self.subject: object = None  # all that decides what is prepared, besides the batch
        self.overflowed = False
        self._kept: dict[str, _Kept] = {}
        _ALL.add(self)

    @property
    def size(self) -> int:
        return sum(kept.size for kept in self._kept.values())

    def only(self, subject: object, room: int) -> "BatchCache":
        if room != self._offered_room:
            self.room = self._offered_room = room
            self.subject = None
        if subject != self.subject:
            self.subject, self.overflowed, self._kept = subject, False, {}
        return self

    def get(self, batch: Sequence[Example], size: int, prepare: Callable[[], T]) -> T:
        if (key := repr(batch)) not in self._kept:
            if size + sum(warm.size for warm in _ALL) > self.room:
                for other in set(_ALL) - {self}:
                    other._kept = {}
            if size + self.size > self.room:
                self.overflowed = True
                return prepare()
            self._kept[key] = _Kept(size, prepare())
        prepared: T = self._kept[key].prepared
        return prepared


_ALL: WeakSet[BatchCache] = WeakSet()


def evict(shrink: bool = False) -> bool:
    """Drop every warm batch of this process. Returns whether there was any.

    With `shrink`, as after running out of memory, each may then keep only half of what it had.
    """
    holding = [warm for warm in _ALL if warm.size]
    for warm in holding:
        if shrink:
            warm.room = warm.size // 2
        warm._kept = {}
    return bool(holding)
