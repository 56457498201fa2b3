"""A table as the terminal and the page show it."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from circuitkit.report.paths import without_folders

Grid = list[list[str]]  # plain text, with the header first


class Cell(NamedTuple):
    text: str
    below: Sequence[str] = ()  # further lines, in smaller type
    tone: str = ""  # a band or an outcome, which gives it a colour
    is_prompt: bool = False  # if so, its spaces and slashes are data


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Cell]]
    copied: Grid | None = None  # what a reader copies, if its cells hold several numbers each

    @classmethod
    def of(cls, header: Iterable[str], rows: Iterable[Iterable[str | Cell]]) -> "Table":
        return cls(list(header), [[x if isinstance(x, Cell) else Cell(x) for x in row] for row in rows])

    @classmethod
    def of_grid(cls, grid: Grid) -> "Table":
        return cls.of(grid[0], grid[1:])

    @property
    def grid(self) -> Grid:
        """Return its text, with no path that would tell whose it is."""
        if self.copied:
            return [list(map(without_folders, row)) for row in self.copied]

        def text(cell: Cell) -> str:
            whole = " ".join([cell.text, *cell.below])
            return whole if cell.is_prompt else without_folders(whole)

        return [self.header, *(list(map(text, row)) for row in self.rows)]


def for_spreadsheet(text: str) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    is_formula = re.match(r"[\t\r]|\s*[=+@-]", text) and not re.fullmatch(r"\s*[+-][0-9.]+", text)
    return f"'{text}" if is_formula else text


def as_csv(grid: Grid) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        map(for_spreadsheet, row) for row in grid
    )
    return text.getvalue()
