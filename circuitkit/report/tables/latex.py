"""The report's tables as LaTeX, in which names stay text."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from string import ascii_lowercase
from typing import TypeVar

from circuitkit.report.paths import without_folders
from circuitkit.report.summary import ScoredCircuit, Summary, is_read_by_change
from circuitkit.report.tables import scores as score_table
from circuitkit.report.tables.table import Grid
from circuitkit.report.words import audit, effects, judgements, names, numbers
from circuitkit.report.words.notes import caveats

T = TypeVar("T")

# What fits on a page of the class `article`, whose text is the narrowest in common use.
MOST_INTERVENTIONS, MOST_CIRCUITS, MOST_TESTS = 4, 10, 20
_NUMERIC = ("n", "F", "p", "random", "empty", "above empty", "flipped")
_WRAPPED = r"p{{{}\linewidth}}"
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\N{MICRO SIGN}": r"$\mu$",
    "\N{GREEK SMALL LETTER FINAL SIGMA}": r"$\varsigma$",
    "\N{RIGHTWARDS ARROW}": r"$\to$",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "\N{LATIN SMALL LETTER SHARP S}": r"\ss{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0308\u030a\u030c\u0327", "`'^~=\"rvc", strict=True))
# LaTeX has no command for the Greek letters that look like Latin ones.
_GREEK = "alpha beta epsilon zeta eta iota kappa mu nu omicron rho tau chi"
_AS_LATIN = dict(zip(_GREEK.split(), "ABEZHIKMNOPTX", strict=True))


def latex(summary: Summary, columns: Sequence[str] = ()) -> str:
    """Write a table of circuits by intervention or, with `columns`, with a row for each score."""
    comments = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {_latex(note)}" for note in score_table.further_notes(summary)),
    ]
    scores = [_with_columns(summary, columns)] if columns else _by_intervention(summary)
    return "\n".join([*comments, *scores, *_audits(summary)])


def as_latex(grid: Grid) -> str:
    """Write any table, with nothing under it."""
    header, *rows = (_line(map(_cell, row)) for row in grid)
    start = rf"\begin{{tabular}}{{{'l' * len(grid[0])}}}"
    return "\n".join([start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", "\\end{tabular}\n"])


def _with_columns(summary: Summary, columns: Sequence[str]) -> str:
    header, *rows = score_table.grid(summary, columns)
    sides = "".join("r" if name in _NUMERIC else "l" for name in header)
    lines = [_line(map(_cell, row)) for row in rows]
    return _table(sides, [_cell(name) for name in header], lines, score_table.below_table(summary, header))


def _by_intervention(summary: Summary) -> Iterator[str]:
    """Write as many tables as it takes for each to fit a page."""
    for some in _chunks(summary.interventions, MOST_INTERVENTIONS) or [[]]:
        for entries in _chunks(summary.entries, MOST_CIRCUITS) or [[]]:
            scores = [entry.scores[name] for entry in entries for name in some if name in entry.scores]
            reasons = dict.fromkeys(filter(None, map(judgements.why_unjudged, scores)))
            marks = dict(zip(reasons, ascii_lowercase, strict=False))
            lines = [_circuit_line(entry, some, marks) for entry in entries]
            notes = [
                *score_table.settings(summary),
                "Each cell has F, its 95% interval, and its number of examples.",
            ]
            notes += [f"({mark}) Not judged: {why}." for why, mark in marks.items()]
            notes += caveats(entries)
            header = ["circuit", *(_stacked([_cell(name)]) for name in some)]
            yield _table(_WRAPPED.format(0.2) + "c" * len(some), header, lines, notes)


def _circuit_line(entry: ScoredCircuit, interventions: Sequence[str], marks: Mapping[str, str]) -> str:
    """`marks` has a letter for each reason why a score is not judged."""

    def cell(name: str) -> str:
        if (score := entry.scores.get(name)) is None:
            return "missing"
        value, why = _cell(numbers.shown_f(score)), judgements.why_unjudged(score)
        asides = [
            numbers.shown_interval(score)
            or (score["status"] if score["change"] is None else judgements.change_in_metric(score)),
            f"n = {score['n_examples']:,}",
        ]
        asides += [f"above empty {numbers.number(score['above_empty'])}"] * judgements.empty_matters(score)
        asides += [judgements.change_in_metric(score)] * (numbers.has_f(score) and is_read_by_change(score))
        asides += [f"side effect {effects.side_effect(entry, name)}"] * (name in entry.side_effects)
        lines = [f"{value}$^{marks[why]}$" if why else value]
        lines += [rf"{{\scriptsize {_cell(aside)}}}" for aside in asides]
        return _stacked(lines)

    name = rf"\raggedright {_breakable(entry.label)}\newline{{\scriptsize {names.size(entry)}}}"
    return _line([name, *map(cell, interventions)])


def _stacked(lines: Sequence[str]) -> str:
    """Return a cell of fixed width, so that the table fits whatever it holds."""
    return r"\parbox[t]{0.17\linewidth}{\centering " + r"\\".join(lines) + r"\strut}"


def _audits(summary: Summary) -> Iterator[str]:
    for entry in summary.entries:
        for one in audit.cards(entry):
            for rows in _chunks(one.rows, MOST_TESTS):
                lines = [
                    _line(map(_cell, (audit.title(row), audit.score(row), row["outcome"]))) for row in rows
                ]
                sides, note = (
                    _WRAPPED.format(0.32) + _WRAPPED.format(0.38) + "l",
                    f"{entry.label}, {one.intervention}.",
                )
                yield _table(sides, ["test", "score", "outcome"], lines, [note])


def _table(sides: str, header: Sequence[str], lines: Sequence[str], notes: Sequence[str]) -> str:
    note = rf"\scriptsize {_breakable(' '.join(notes))}"
    below = rf"\multicolumn{{{len(header)}}}{{{_WRAPPED.format(0.9)}}}{{{note}}} \\"
    body = [r"\toprule", _line(header), r"\midrule", *lines, r"\bottomrule", below]
    start = r"{\small\setlength{\tabcolsep}{4pt}\noindent"
    return "\n".join([start, rf"\begin{{tabular}}{{{sides}}}", *body, "\\end{tabular}}\n"])


def _chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cell(text: str) -> str:
    return re.sub(r"(^|[ }])-(?=\d)", r"\1$-$", _latex(text))


def _breakable(text: str) -> str:
    """A long name may wrap anywhere."""
    pieces = re.split(r"(?<=\S{12})(?=\S{4})", without_folders(text))
    return r"\allowbreak{}".join(map(_latex, pieces))


def _latex(text: str) -> str:
    """Escape a text into ASCII, for pdflatex. A character that it has no command for is written as its
    code.
    """

    def character(letter: str) -> str:
        if letter in _LATEX or (letter.isascii() and letter.isprintable()):
            return _LATEX.get(letter, letter)
        base, *marks = list(unicodedata.normalize("NFD", letter))
        if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(base, "")):
            name = greek[2].lower().replace("lamda", "lambda")
            if greek[1] == "CAPITAL":
                return _AS_LATIN.get(name) or f"$\\{name.title()}$"
            return "$o$" if name == "omicron" else f"$\\{name}$"
        if base.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
            return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
        return f"{{[}}U+{ord(letter):04X}{{]}}"

    return "".join(map(character, unicodedata.normalize("NFC", " ".join(text.splitlines()))))
