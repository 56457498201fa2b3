"""The error for bad input, and helpers that word it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Input that cannot be used. The message names the place and the fix."""


@contextmanager
def at(place: object) -> Iterator[None]:
    """Put `place` in front of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def shown(value: object, limit: int = 60) -> str:
    """Return a user's value, quoted and short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def choices(given: str, known: Iterable[str]) -> str:
    """Return the sentence that follows an unknown name."""
    names = list(known)
    close = difflib.get_close_matches(given[:100], names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(names)}."


def cause_of(error: BaseException) -> str:
    """Put an error in one line, for a record."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}".rstrip(": ")


def printable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which no record can."""
    return text.encode(errors="backslashreplace").decode()
