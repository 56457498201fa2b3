"""Token positions, and the sets of them at which a node is kept or computed."""

import re
from typing import NamedTuple

from circuitkit.errors import InputError, shown

_POSITION = re.compile(r"(?P<index>[0-9]{1,9})|(?P<name>[^\W\d]\w*)\s*(?P<offset>[+-]\s*[0-9]{1,9})?")


class Position(NamedTuple):
    """`offset` tokens after a named token. The empty name is the first token after BOS."""

    name: str
    offset: int = 0

    def __str__(self) -> str:
        if not self.name:
            return str(self.offset)
        return f"{self.name}{self.offset:+d}" if self.offset else self.name

    @property
    def anchors(self) -> tuple["Position", ...]:
        return (self,)


class Span(NamedTuple):
    """Every token from `first` to `last`, but those `skipped`. It begins as a Position does, and sorts so."""

    name: str
    offset: int
    last: Position
    skipped: tuple[Position, ...] = ()

    @property
    def first(self) -> Position:
        return Position(self.name, self.offset)

    def __str__(self) -> str:
        return f"{self.first}..{self.last}" + "".join(f"~{position}" for position in self.skipped)

    @property
    def anchors(self) -> tuple[Position, ...]:
        """Return the positions that decide which tokens it has."""
        return (self.first, self.last, *self.skipped)


Place = Position | Span


def parse_position(text: str) -> Position:
    match = _POSITION.fullmatch(text.strip())
    if not match:
        raise InputError(
            f"{shown(text)} is not a position. Use `end`, a token index from 0, or a name with an "
            "optional offset, such as `S1+1`; or a range of them, such as `S1..S2`."
        )
    if match["index"]:
        return Position("", int(match["index"]))
    return Position(match["name"], int("".join((match["offset"] or "0").split())))


def parse_place(text: str) -> Place:
    first, dots, rest = text.partition("..")
    if not dots:
        return parse_position(text)
    start, (last, *skipped) = parse_position(first), map(parse_position, rest.split("~"))
    if start.name.casefold() == last.name.casefold() and start.offset > last.offset:
        raise InputError(f"the range {shown(text)} runs backwards. Swap its ends.")
    return Span(*start, last, tuple(sorted(skipped)))


def positions_in(text: str) -> list[Place]:
    """Read what follows an `@`: one position or range, or `!end!S1` for all but these."""
    text = text.strip()
    parts = text.split("!")[1:] if text.startswith("!") else [text] if text else []
    return [parse_place(part) for part in parts]


class Where(NamedTuple):
    """Some positions or, when `inverted`, all the others."""

    positions: frozenset[Place]
    inverted: bool = False

    def __invert__(self) -> "Where":
        return Where(self.positions, not self.inverted)

    def __or__(self, other: "Where") -> "Where":
        if self.inverted or other.inverted:
            _refuse_overlap(self.positions - other.positions, other.positions - self.positions)
        if self.inverted and other.inverted:
            return Where(self.positions & other.positions, inverted=True)
        if self.inverted:
            return Where(self.positions - other.positions, inverted=True)
        return other | self if other.inverted else Where(self.positions | other.positions)

    def __and__(self, other: "Where") -> "Where":
        return ~(~self | ~other)

    def __sub__(self, other: "Where") -> "Where":
        return self & ~other

    def covering(self, other: "Where") -> "Where":
        """Return a set that holds both, even where two names stand for one token."""
        return EVERYWHERE if self.inverted or other.inverted else self | other


def _refuse_overlap(ours: frozenset[Place], theirs: frozenset[Place]) -> None:
    """Names that differ are taken for different tokens. Of a range, that would often be false."""
    for spans, others in ((ours, theirs), (theirs, ours)):
        if others and (span := min((place for place in spans if isinstance(place, Span)), default=None)):
            raise InputError(
                f"whether the range `{span}` holds `{min(others)}` depends on the prompt, so neither can be "
                "taken from the other. Write both with the same positions."
            )


EVERYWHERE = Where(frozenset(), inverted=True)
NOWHERE = Where(frozenset())
END = Where(frozenset({Position("end")}))
