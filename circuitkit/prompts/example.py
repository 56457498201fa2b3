"""One tokenized prompt pair: what the engine reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from circuitkit.circuits.positions import Place, Position
from circuitkit.prompts.pairing import counterparts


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
    # For a pair of unequal lengths that is aligned: each clean token's index into `corrupt`.
    counterparts: tuple[int, ...] = ()
    from_end: bool = False  # whether its positional means are counted from the last token
    donors: tuple[tuple[int, ...], ...] = ()  # the prompts that `resample` takes, each as long as `clean`
    original: "Example | None" = None  # of a pair of unequal lengths that is `swapped`
    cells: str = ""  # what a metric of texts reads of its row, as JSON

    @property
    def aligned(self) -> bool:
        return len(self.clean) == len(self.corrupt) or bool(self.counterparts)

    def mean_position(self, index: int) -> int:
        """Say which of the positional means a token belongs to.

        An answer's tokens take the prompt's last one's.

        The first token is like no other, so it has its own even where the rest are counted from the end.
        """
        index = min(index, self.length - 1)
        return self.length - index if self.from_end and index else index

    @property
    def length(self) -> int:
        """Return the length of the clean prompt alone."""
        return len(self.clean) - self.tail

    def index(self, position: Position) -> int:
        """Return the position as an index into `clean`."""
        if self.original:
            return self.original.counterparts[self.original.index(position)]
        if position.name == "end":
            return self.length - 1 + position.offset
        return self.start + (self.positions[position.name] if position.name else 0) + position.offset

    def indices(self, place: Place) -> list[int]:
        """Return the indices of a position, or of a range, which may be empty."""
        if self.original:
            return [self.original.counterparts[index] for index in self.original.indices(place)]
        if isinstance(place, Position):
            return [self.index(place)]
        first, last, *skipped = map(self.index, place.anchors)
        return [index for index in range(first, last + 1) if index not in skipped]

    def has(self, place: Place) -> bool:
        """Say whether it lies in the prompt. A range may end just before it starts, and no earlier."""
        if not all(anchor.name in ("", "end", *self.positions) for anchor in place.anchors):
            return False
        if isinstance(place, Position):
            return self.start <= self.index(place) < len(self.clean)
        return self.start <= self.index(place.first) <= self.index(place.last) + 1 <= len(self.clean)

    def swapped(self) -> "Example":
        """Return the example with its prompts the other way round.

        A position goes to its token's counterpart.
        """
        swapped = replace(self, clean=self.corrupt, corrupt=self.clean)
        if not self.counterparts:
            return swapped
        paired = counterparts(swapped.clean[: swapped.length], self.clean[: self.length])
        return replace(swapped, counterparts=(*paired, *range(self.length, len(self.clean))), original=self)

    def with_donor(self, donor: tuple[int, ...]) -> "Example":
        """Return the example with a donor in place of its corrupt prompt."""
        return replace(self, corrupt=donor, counterparts=(), donors=())
