"""Marks of prompt pairs, by which a graph remembers what it was found on without holding the prompts."""

from collections.abc import Collection, Iterable

from circuitkit.files import digest
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.table import Cell

HALF = 12  # hexadecimal digits


def marks_of(encoder: Encoder, rows: Iterable[int]) -> frozenset[str]:
    """Each is a hash of the clean prompt, and then one of the pair with its sides swapped."""
    pairs = (pair_of(encoder, row) for row in rows)
    return frozenset(_hash(clean) + _hash(corrupt, clean) for clean, corrupt in pairs)


def unseen(encoder: Encoder, rows: Iterable[int], marks: Collection[str]) -> list[int]:
    """Return the rows that have another clean prompt, and are not a marked pair with its two sides
    swapped.
    """
    if not marks:
        return list(rows)
    cleans, swapped = {mark[:HALF] for mark in marks}, {mark[HALF:] for mark in marks}
    pairs = ((row, *pair_of(encoder, row)) for row in rows)
    return [
        row
        for row, clean, corrupt in pairs
        if _hash(clean) not in cleans and _hash(clean, corrupt) not in swapped
    ]


def pair_of(encoder: Encoder, row: int) -> tuple[Cell, Cell]:
    """Return the clean and the corrupt prompt, as they are typed."""
    cells = encoder.table.rows[row].cells
    return cells.get(encoder.roles["clean"], ""), cells.get(encoder.roles.get("corrupt", ""), "")


def _hash(*prompts: object) -> str:
    return digest(prompts)[:HALF]
