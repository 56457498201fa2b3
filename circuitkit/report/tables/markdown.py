"""The report's tables as Markdown, in which names stay text."""

import re
from collections.abc import Sequence

from circuitkit.report.summary import Summary
from circuitkit.report.tables import scores
from circuitkit.report.words import audit


def markdown(summary: Summary, columns: Sequence[str] = ()) -> str:
    header, *rows = scores.grid(summary, columns)
    said = " ".join(map(_text, [*scores.below_table(summary, header), *scores.further_notes(summary)]))
    tests = [
        [entry.label, audit.title(row), card.intervention, audit.score(row), row["outcome"]]
        for entry in summary.entries
        for card in audit.cards(entry)
        for row in card.rows
    ]
    audits = [_table(["circuit", "test", "intervention", "score", "outcome"], tests)] if tests else []
    return "\n\n".join([_table(header, rows), said, *audits]) + "\n"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(cell: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#:@])", r"\\\1", " ".join(cell.splitlines()))
