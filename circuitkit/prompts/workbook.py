"""Prompts in an Excel workbook: the one sheet that has a header."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from circuitkit.errors import InputError, at
from circuitkit.files import MB
from circuitkit.prompts.delimited import MAX_TITLE_LINES
from circuitkit.prompts.table import NotText, Table, column_name, column_names, from_records

MAX_UNPACKED_BYTES = 512 * MB


def parse(source: str, content: bytes, wanted: Collection[str]) -> Table:
    from openpyxl import load_workbook

    try:
        if (
            sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
            > MAX_UNPACKED_BYTES
        ):
            raise InputError(
                f"{source}: it unpacks to over {MAX_UNPACKED_BYTES // MB} MB. Use a smaller one."
            )
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not read
            book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            headed = {sheet: line for sheet in book.worksheets if (line := _header_line(sheet, wanted))}
            if len(headed) != 1:
                sheets = ", ".join(sheet.title for sheet in headed or book.worksheets)
                raise InputError(
                    f"{source}: {len(headed) or 'none'} of its sheets ({sheets}) have a header with a column "
                    f"`{next(iter(wanted))}`. Keep one sheet of prompts, or map your columns in "
                    "`task.columns`."
                )
            return from_records(source, _records(source, *headed.popitem()))
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001 - a damaged part raises many kinds, and each means the same
        raise InputError(f"{source}: this is not a whole .xlsx workbook ({error}). Save it again.") from None


def _header_line(sheet: Any, wanted: Collection[str]) -> int | None:
    """A lone known name may be a title, so the widest line that has one is the header."""
    sheet.reset_dimensions()  # some writers state them wrongly, which would cut the table short
    lines = enumerate(islice(sheet.iter_rows(values_only=True), MAX_TITLE_LINES), 1)
    found = [(sum(map(bool, row)) > 1, -n) for n, row in lines if {*map(column_name, row)} & {*wanted}]
    return -max(found)[1] if found else None


def _records(source: str, sheet: Any, line: int) -> Iterator[tuple[str, dict[str, object]]]:
    rows = ([_value(cell) for cell in row] for row in sheet.iter_rows(min_row=line))
    header = next(rows)
    with at(f"{source}, row {line}"):
        names = column_names("" if name is None else name for name in header)
    for number, values in enumerate(rows, line + 1):
        if values == header or any(value is not None for value in values[len(names) :]):
            raise InputError(
                f"{source}, row {number}: this repeats the header, or is wider than it. Remove that."
            )
        yield f"row {number}", dict(zip(names, values, strict=False))


def _value(cell: Any) -> object:
    """Return a cell as the sheet shows it: 5 under the format 00 is `05`."""
    if cell.data_type == "e":
        return NotText(cell.value)
    if cell.data_type == "n" and cell.value is not None and float(cell.value).is_integer():
        return str(int(cell.value)).zfill(
            len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
        )
    return cell.value
