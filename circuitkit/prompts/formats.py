"""Prompt files. To add a format, add a reader to READERS."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError, at, shown
from circuitkit.files import MB, parse_json, read_bytes, read_text
from circuitkit.prompts import delimited, workbook
from circuitkit.prompts.columns import LOOSE_NAMES
from circuitkit.prompts.table import Table, check_count, column_name, from_python, from_records

MAX_BYTES = 256 * MB
# Takes the path, its encoding, and the column names by which a header is known.
Reader = Callable[[Path, str, Collection[str]], Table]


def read_table(path: Path, encoding: str, wanted: Collection[str]) -> Table:
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path}: not a kind of prompt file. Save it as one of: {', '.join(READERS)}.")
    return READERS[path.suffix.lower()](path, encoding, wanted)


def _text(path: Path, encoding: str) -> str:
    return read_text(path, MAX_BYTES, encoding, "Save it as UTF-8, or set `task.encoding` (cp1252, utf-16).")


def _read_delimited(path: Path, encoding: str, wanted: Collection[str]) -> Table:
    return delimited.parse(str(path), _text(path, encoding), wanted)


def _read_text(path: Path, encoding: str, wanted: Collection[str]) -> Table:
    """Read a table if it has a header of several columns, and else a prompt from each line."""
    text = _text(path, encoding)
    lines = [(n, line) for n, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip()]
    if not lines or delimited.has_header([line for _, line in lines], wanted):
        return delimited.parse(str(path), text, wanted)
    if all("\t" in line.strip() for _, line in lines):
        raise InputError(
            f"{path}: every line has a tab, as in a table, and none is a header with a column "
            f"`{next(iter(wanted))}`. Name the columns, or map yours in `task.columns`."
        )
    first = column_name(lines[0][1])
    column, prompts = (first, lines[1:]) if first in wanted else ("clean", lines)
    return from_records(str(path), ((f"line {number}", {column: line}) for number, line in prompts))


def _read_json(path: Path, encoding: str, wanted: Collection[str]) -> Table:
    """Read one document or JSON Lines, whatever the suffix says."""
    text = _text(path, encoding)
    first, _, rest = text.strip().partition("\n")
    if not first or (
        rest and first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip()[0] == "{"
    ):
        return from_records(str(path), _json_lines(path, text))
    with at(path):
        data = parse_json(text)
    fields = {column_name(key): value for key, value in data.items()} if isinstance(data, dict) else {}
    table, indices = _rows_in(str(path), data, wanted), fields.get("word_idxs") or {}
    if not isinstance(indices, dict):
        raise InputError(f'{path}: `word_idxs` is {shown(indices)}. Write it as {{"S1": 4, "end": 14}}.')
    shared = {column_name(f"pos_{name.strip()}"): str(index) for name, index in indices.items()}
    rows = [replace(row, cells={**shared, **row.cells}) for row in table.rows]
    return replace(table, columns=list(dict.fromkeys([*table.columns, *shared])), rows=rows)


def _rows_in(source: str, data: Any, wanted: Collection[str]) -> Table:
    """They are the document itself, or are keyed by id, or lie under one key beside notes on them."""
    if not isinstance(data, dict) or _has_column(data, wanted):
        return from_python(data, source)
    if _is_keyed_by_id(data, wanted):
        rows = ((f"id {shown(key)}", _with_id(key, row)) for key, row in data.items())
        return from_records(source, rows)
    keys = [key for key in data if column_name(key) == "prompts"]
    for names in (set(wanted).difference(LOOSE_NAMES), wanted):  # notes, too, may have a column `text`
        keys = keys or [key for key, value in data.items() if _holds_rows(value, names)]
    keys = keys or [
        key for key, value in data.items() if isinstance(value, list) and dict in map(type, value)
    ]
    if len(keys) > 1:
        raise InputError(
            f"{source}: there are rows under {' and '.join(map(shown, keys[:5]))}. Keep one list, or join "
            "them with a column for `split.column`."
        )
    return _rows_in(source, data[keys[0]], wanted) if keys else from_python(data, source)


def _has_column(record: Any, wanted: Collection[str]) -> bool:
    outermost = {name.partition(".")[0] for name in wanted} | set(wanted)
    return isinstance(record, dict) and any(column_name(key) in outermost for key in record)


def _is_keyed_by_id(data: dict[str, Any], wanted: Collection[str]) -> bool:
    """Where the prompt under a key is itself a list, that key holds columns."""
    rows = [row for row in data.values() if _has_column(row, wanted)]
    prompts = (cell for row in rows for key, cell in row.items() if column_name(key) in wanted)
    holds_columns = any(isinstance(cell, list) and not all(map(_is_number, cell)) for cell in prompts)
    return bool(rows) and not holds_columns and all(isinstance(row, dict) for row in data.values())


def _is_number(cell: Any) -> bool:
    return isinstance(cell, str) and cell.isdecimal()


def _holds_rows(value: Any, wanted: Collection[str]) -> bool:
    members = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return _has_column(value, wanted) or any(_has_column(member, wanted) for member in members)


def _with_id(key: str, row: dict[str, Any]) -> dict[str, Any]:
    return row if not row or "id" in map(column_name, row) else {"id": key, **row}


def _json_lines(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with at(f"{path}, line {number}"):
                record = parse_json(line)
            yield f"line {number}", record


def _read_parquet(path: Path, encoding: str, wanted: Collection[str]) -> Table:
    import pyarrow
    from pyarrow import parquet

    content = read_bytes(path, MAX_BYTES)
    with at(path):
        try:
            file = parquet.ParquetFile(io.BytesIO(content))
            check_count(file.metadata.num_rows)
            rows = file.read().to_pylist()
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"this is not a whole Parquet file ({error}). Write it again.") from None
    return from_python(rows, str(path))


READERS: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv"), _read_delimited),
    ".txt": _read_text,
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _read_json),
    ".parquet": _read_parquet,
    ".xlsx": lambda path, encoding, wanted: workbook.parse(str(path), read_bytes(path, MAX_BYTES), wanted),
}
