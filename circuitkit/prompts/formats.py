"""Prompt files. To add a format, add a reader to READERS."""

import io
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError, at, shown
from circuitkit.files import MB, parse_json, read_bytes, read_text
from circuitkit.prompts import delimited, workbook
from circuitkit.prompts.table import Row, Table, check_count, column_name, from_python, from_records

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


def _read_json(path: Path, encoding: str, wanted: Collection[str]) -> Table:
    """One document or JSON Lines, whatever the suffix says."""
    text = _text(path, encoding)
    first, _, rest = text.strip().partition("\n")
    if not first or (
        rest and first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip()[0] == "{"
    ):
        return from_records(str(path), _json_lines(path, text))
    with at(path):
        data = parse_json(text)
    fields = {column_name(key): value for key, value in data.items()} if isinstance(data, dict) else {}
    if "prompts" not in fields:
        return from_python(data, str(path))
    table, indices = from_python(fields["prompts"], str(path)), fields.get("word_idxs") or {}
    if not isinstance(indices, dict):
        raise InputError(f'{path}: `word_idxs` is {shown(indices)}. Write it as {{"S1": 4, "end": 14}}.')
    shared = {f"pos_{column_name(name)}": str(index) for name, index in indices.items()}
    rows = [Row(row.place, {**shared, **row.cells}) for row in table.rows]
    return replace(table, columns=list(dict.fromkeys([*table.columns, *shared])), rows=rows)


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
    **dict.fromkeys((".csv", ".tsv", ".txt"), _read_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _read_json),
    ".parquet": _read_parquet,
    ".xlsx": lambda path, encoding, wanted: workbook.parse(str(path), read_bytes(path, MAX_BYTES), wanted),
}
