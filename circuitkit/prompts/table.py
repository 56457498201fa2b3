"""Prompts as a table of text, whatever they were read from."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from circuitkit.errors import InputError, shown

MAX_ROWS = 1_000_000
MAX_NESTING = 8
Cell = str | tuple[str, ...]


class NotText(str):
    """This is how an object, a date or a truth value prints.

    It can group rows, and cannot be a prompt or an answer.
    """


class PositionColumn(str):
    """A `pos_<name>` column's name, which remembers the letter case that reports are to show."""

    typed: str


@dataclass(frozen=True)
class Row:
    example: int  # its number, from 0, in every message, view and report
    origin: str  # where to find it in its file, such as "line 7", unless its number says that
    cells: dict[str, Cell]

    @property
    def place(self) -> str:
        return _place(self.example, self.origin)


def _place(example: int, origin: str) -> str:
    return f"example {example}, {origin}" if origin else f"example {example}"


@dataclass(frozen=True)
class Table:
    source: str
    columns: list[str]
    rows: list[Row]


def column_name(text: object) -> str:
    """Letter case and the spelling of a gap do not matter."""
    typed = re.sub(r"[\s-]+", "_", str(text).strip())
    if not (name := typed.casefold()).startswith("pos_"):
        return name
    column = PositionColumn(name)
    column.typed = getattr(text, "typed", typed)
    return column


def as_typed(column: str) -> str:
    return column.typed if isinstance(column, PositionColumn) else column


def column_names(header: Iterable[object]) -> list[str]:
    names = [column_name(text) or f"column_{number}" for number, text in enumerate(header, 1)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"two columns are named {shown(twice)}. Rename or remove one.")
    return names


def check_count(n_rows: int) -> None:
    if n_rows > MAX_ROWS:
        raise InputError(
            f"there are over {MAX_ROWS:,} rows, which is the limit. Split them into several tasks."
        )


def is_blank(cell: Cell) -> bool:
    return not (cell.strip() if isinstance(cell, str) else cell)


def as_text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def from_records(source: str, records: Iterable[tuple[str, Any]]) -> Table:
    """Build a table from (origin, dict) pairs. Rows with nothing in them are skipped."""
    rows: list[Row] = []
    for origin, record in records:
        try:
            if not isinstance(record, Mapping):
                raise InputError(f"{shown(record)} is no row. Give an object of column names and values.")
            fields = list(_fields(record))
            cells = dict(zip(column_names(n for n, _ in fields), (cell for _, cell in fields), strict=True))
            if not all(map(is_blank, cells.values())):
                rows.append(Row(len(rows), origin, cells))
            check_count(len(rows))
        except InputError as error:
            raise InputError(f"{source}, {_place(len(rows), origin)}: {error}") from None
    return Table(source, list(dict.fromkeys(name for row in rows for name in row.cells)), rows)


def from_python(data: Any, source: str = "the prompts") -> Table:
    """Read a list of prompts or dicts, a dict of columns, or a table, such as pandas's or Arrow's."""
    if hasattr(data, "iloc"):
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    elif convert := next((m for m in ("to_pylist", "to_dicts", "to_list") if hasattr(data, m)), None):
        data = getattr(data, convert)()
    elif isinstance(data, Mapping):
        data = _transposed(source, data)
    if isinstance(data, str) or not isinstance(data, Iterable):
        raise InputError(f"{source}: {shown(data)} is no table. Give a list of rows, each a dict.")
    rows = list(data)
    are_prompts = all(isinstance(row, str) for row in rows)
    return from_records(source, (("", {"clean": row} if are_prompts else row) for row in rows))


def _transposed(source: str, columns: Mapping[Any, Any]) -> list[Mapping[Any, Any]]:
    if not all(isinstance(values, list | tuple | Mapping) for values in columns.values()):
        return [columns]
    keyed = {k: v if isinstance(v, Mapping) else dict(enumerate(v)) for k, v in columns.items()}
    labels = next(iter(keyed.values()), {}).keys()
    if any(values.keys() != labels for values in keyed.values()):
        raise InputError(f"{source}: the columns do not have the same rows. Give each a value for every row.")
    return [{name: values[label] for name, values in keyed.items()} for label in labels]


def _fields(record: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Cell]]:
    """A nested field is also a column of its own, `outer.inner`."""
    for name, value in record.items():
        yield f"{prefix}{as_typed(name)}", _cell(value)
        if isinstance(value, Mapping) and depth < MAX_NESTING:
            yield from _fields(value, f"{prefix}{name}.", depth + 1)


def _cell(value: Any) -> Cell:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_text, value)) if isinstance(value, list | tuple) else _text(value)


def _text(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas's mark of a gap
        return ""
    plain = isinstance(value, str | int | float | Decimal) and not isinstance(value, bool)
    text = value if isinstance(value, str) else str(value)
    if not plain or value in (math.inf, -math.inf):
        text = NotText(text)
    try:
        text.encode()
    except UnicodeError:
        raise InputError(f"{shown(text)} holds half of a Unicode character. Correct the text.") from None
    return text


def places(rows: Iterable[Row]) -> str:
    """Name every one of the rows, as in `examples 0-3, 7; lines 2-5, 9`."""
    rows = list(rows)
    text = _numbered("example", [row.example for row in rows])
    if (word := rows[0].origin.partition(" ")[0]) in ("line", "row"):
        text += "; " + _numbered(word, [int(row.origin.split()[1]) for row in rows])
    return text


def _numbered(word: str, numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    several = len(runs) > 1 or runs[0][0] != runs[0][1]
    return f"{word}{'s' * several} " + ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in runs)
