"""CSV and TSV as people and spreadsheets save them. Every cell stays text, spaces included."""

import csv
import io
from collections.abc import Collection, Sequence

from circuitkit.errors import InputError, at, shown
from circuitkit.prompts.columns import LOOSE_NAMES, ROLES
from circuitkit.prompts.table import Cell, Row, Table, check_count, column_name, column_names

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50


def parse(source: str, text: str, wanted: Collection[str]) -> Table:
    """The header is the first line that has one of the `wanted` column names."""
    lines = io.StringIO(text, newline="")
    skipped, separator, header = _find_header(source, lines, wanted)
    with at(f"{source}, line {skipped}"):
        names = column_names(header)
    needed = max(number for number, name in enumerate(header, 1) if name.strip())
    reader = csv.reader(lines, delimiter=separator, strict=True)
    rows: list[Row] = []
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
                    raise InputError(
                        f"this row has {len(cells)} cells and the header has {needed}. Put double quotes "
                        f"round any text that contains {separator!r}, and remove notes from under the table."
                    )
                if cells == header:
                    raise InputError("this row repeats the header. Remove it.")
                if any(cell.strip() for cell in cells[needed:]):
                    raise InputError(
                        "this row has text to the right of the last named column. Quote or name it."
                    )
                named: dict[str, Cell] = dict(zip(names[:needed], cells, strict=False))
                rows.append(Row(len(rows), f"line {line}", named))
                check_count(len(rows))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{source}, line {line}: {error}. Close each quote, and write a " in a cell as "".'
        ) from None
    except InputError as error:
        raise InputError(f"{source}, line {line}: {error}") from None
    _check_padding(source, dict(zip(names[:needed], header, strict=False)), rows, wanted)
    return Table(source, names[:needed], rows)


def has_header(lines: Sequence[str], wanted: Collection[str]) -> bool:
    """Say whether a line names several columns. A word such as `text` may be in any prompt, so it counts only
    in the first line.
    """
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        names = set(wanted).difference(LOOSE_NAMES) if number else wanted
        if any(sum(bool(cell.strip()) for cell in cells) > 1 for _, cells in _splits_with(line, names)):
            return True
    return False


def _splits_with(line: str, wanted: Collection[str]) -> list[tuple[str, list[str]]]:
    """Return each separator, with the line's cells, by which one cell is a `wanted` name."""
    splits = [(s, next(csv.reader([line[:100_000]], delimiter=s), [])) for s in SEPARATORS]
    return [(s, cells) for s, cells in splits if any(column_name(c).strip('"') in wanted for c in cells)]


def _find_header(source: str, lines: io.StringIO, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    first = ""
    alone = None  # a lone known name is a header only where no wider one follows: it may be a title
    for number in range(1, MAX_TITLE_LINES + 1):
        line = lines.readline()
        first = first or line.strip()
        if found := _splits_with(line, wanted):
            separator, cells = max(found, key=lambda split: len(split[1]))
            if sum(bool(cell.strip()) for cell in cells) > 1:
                return number, separator, cells
            alone = alone or (lines.tell(), (number, separator, cells))
    if alone:
        lines.seek(alone[0])
        return alone[1]
    if not first:
        raise InputError(f"{source}: the file is empty. Add a header and a row for each prompt pair.")
    raise InputError(
        f"{source}: no line is a header with a column `{next(iter(wanted))}`; the first is {shown(first)}. "
        "Name the columns clean, corrupt, correct and incorrect, or map yours in `task.columns`."
    )


def _check_padding(source: str, header: dict[str, str], rows: list[Row], wanted: Collection[str]) -> None:
    """Spaces typed round every separator cannot be told from spaces that belong to the prompts."""
    for edge in (slice(None, 1), slice(-1, None)):
        padded = [name for name, text in header.items() if text[edge].isspace()]
        if padded and rows and all(str(rows[0].cells[name])[edge].isspace() for name in padded):
            raise InputError(
                f"{source}, {rows[0].place}: the header and this row have spaces beside their separators, "
                "and a space in a prompt or an answer changes its tokens. Remove the spaces that are not "
                "data."
            )
    first, *others = header
    spaced = (all(str(row.cells[name]).startswith(" ") for name in others) for row in rows)
    if (
        rows
        and {*wanted, *ROLES["corrupt"]} & set(others)
        and not str(rows[0].cells[first])[:1].isspace()
        and all(spaced)
    ):
        raise InputError(
            f"{source}, {rows[0].place}: in every row a space follows each separator, and a space before a "
            "prompt changes its tokens. Remove the spaces that are not data."
        )
