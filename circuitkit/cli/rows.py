"""A query's rows on stdout, as a table, CSV or JSON."""

import csv
import json
import math
import sys
from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Any

from circuitkit.errors import InputError
from circuitkit.report import terminal
from circuitkit.report.tables.table import for_spreadsheet

QueryRows = Iterator[tuple[Any, ...]]
MAX_TABLE_ROWS = 1000


def _table(names: list[str], rows: QueryRows) -> None:
    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.6g}"
        return _json(value) if isinstance(value, list | dict) else "NULL" if value is None else str(value)

    table, screen = terminal.new_table(*names), terminal.console()
    for row in islice(rows, MAX_TABLE_ROWS):
        table.add_row(*(terminal.plain(text(value)) for value in row))
    screen.width = 1_000_000  # squeezing twenty columns into a terminal leaves none readable
    screen.print(table)
    if more := sum(1 for _ in rows):
        screen.print(f"... and {more:,} more rows. `--format csv` gives them all.")


def write(cursor: Any, format: str) -> None:
    WRITERS[format]([column[0] for column in cursor.description], iter(cursor.fetchone, None))


def _csv(names: list[str], rows: QueryRows) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_cell, names))
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, list | dict):
        return _json(value)
    return for_spreadsheet(value) if isinstance(value, str) else value


def _json_array(names: list[str], rows: QueryRows) -> None:
    if len(set(names)) < len(names):
        raise InputError("two columns have the same name, and a JSON object holds one. Rename one with AS.")
    print("[", end="")
    for number, row in enumerate(rows):
        print(",\n" * (number > 0) + _json(dict(zip(names, row, strict=True))), end="")
    print("]")


def _json(value: object) -> str:
    """Strict JSON has no word for infinity or NaN. Parsers read 1e999 as infinity; NaN becomes null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(key))}: {_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null" if math.isnan(value) else "1e999" if value > 0 else "-1e999"
    if isinstance(value, Decimal):
        return str(value)
    return json.dumps(value.isoformat() if isinstance(value, date) else value, default=str)


WRITERS = {"table": _table, "csv": _csv, "json": _json_array}
