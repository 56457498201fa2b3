"""Comparing two drawings of a page. SQL adds in no fixed order, so a figure's points move by last digits."""

import re

SLACK = 1e-3  # in points
_SHAPE = re.compile(rb"<(?:path|use|g|text|rect) [^>]*>")
_NUMBER = re.compile(rb"(?<![\w#.])-?[0-9]+(?:\.[0-9]+)?(?![\w.])")


def is_same_page(theirs: bytes, ours: bytes) -> bool:
    (their_text, their_numbers), (our_text, our_numbers) = map(_apart, (theirs, ours))
    if their_text != our_text or len(their_numbers) != len(our_numbers):
        return False
    return all(abs(a - b) <= SLACK for a, b in zip(their_numbers, our_numbers, strict=True))


def _apart(page: bytes) -> tuple[bytes, list[float]]:
    """Return the page without the coordinates of its shapes, and those."""
    numbers = [float(number) for shape in _SHAPE.findall(page) for number in _NUMBER.findall(shape)]
    return _SHAPE.sub(lambda shape: _NUMBER.sub(b"0", shape[0]), page), numbers
