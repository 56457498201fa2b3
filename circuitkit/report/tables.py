"""The tables of scores and of the audit, and their Markdown, in which names stay text."""

import re
from collections.abc import Callable, Sequence

from circuitkit.errors import InputError, choices, shown
from circuitkit.report import card, words
from circuitkit.report.caveats import caveats
from circuitkit.report.summary import ScoredCircuit, Summary, ViewRow

Table = list[list[str]]  # the header first


def _control(entry: ScoredCircuit, score: ViewRow, column: str, form: str) -> str:
    value = entry.controls.get(score["intervention"], {}).get(column)
    return "" if value is None else format(value, form)


def _in_units_of_f(score: ViewRow, column: str) -> str:
    return words.number(score[column] if words.has_f(score) else None)


def _verdict(entry: ScoredCircuit, score: ViewRow) -> str:
    parts = (say(entry, score["intervention"]) for say in (words.verdict, words.verdict_basis))
    return ", ".join(filter(None, parts))


def _held_out(entry: ScoredCircuit, score: ViewRow) -> str:
    return "" if not score["found"] else "yes" if score["found"].endswith("other examples") else "no"


# A column's name in `--columns` -> its heading, and its cell for a circuit's score.
COLUMNS: dict[str, tuple[str, Callable[[ScoredCircuit, ViewRow], str]]] = {
    "circuit": ("circuit", lambda entry, score: entry.label),
    "size": ("size", lambda entry, score: words.size(score)),
    "intervention": ("intervention", lambda entry, score: score["intervention"]),
    "n": ("n", lambda entry, score: str(score["n_examples"])),
    "f": ("F", lambda entry, score: words.shown_f(score)),
    "interval": ("95% interval", lambda entry, score: words.shown_interval(score)),
    "band": ("band", lambda entry, score: words.band(score)),
    "verdict": ("verdict", _verdict),
    "change": ("change in metric", lambda entry, score: words.change_amount(score)),
    "flipped": (
        "flipped",
        lambda entry, score: "" if score["n_flipped"] is None else str(score["n_flipped"]),
    ),
    "empty": ("empty", lambda entry, score: _in_units_of_f(score, "empty_score")),
    "above_empty": ("above empty", lambda entry, score: _in_units_of_f(score, "above_empty")),
    "random": ("random", lambda entry, score: _control(entry, score, "random_mean", "z.2f")),
    "p": ("p", lambda entry, score: _control(entry, score, "p_value", ".2g")),
    "held_out": ("held out", _held_out),
    **{name: (name, lambda entry, score, name=name: score[name]) for name in ("model", "task", "metric")},
}
_ALWAYS, _IF_ANY = list(COLUMNS)[:8], ("random", "p", "held_out")


def scores(summary: Summary, columns: Sequence[str]) -> Table:
    """Return the rows of the scores, by default with the columns that the terminal would show."""
    pairs = [(entry, score) for entry in summary.entries for score in entry.scores.values()]
    names = [name.strip().lower().replace("-", "_") for name in columns]
    for name in names:
        if name not in COLUMNS:
            raise InputError(f"unknown column {shown(name)}. {choices(name, COLUMNS)}")
    if not names:
        empty = ["empty", "above_empty"] if any(words.beside_empty(score) for _, score in pairs) else []
        names = [
            *_ALWAYS,
            *([] if all(words.has_f(score) for _, score in pairs) else ["change", "flipped"]),
            *empty,
            *(name for name in _IF_ANY if any(COLUMNS[name][1](*pair) for pair in pairs)),
        ]
    return [
        [COLUMNS[name][0] for name in names],
        *([COLUMNS[name][1](*pair) for name in names] for pair in pairs),
    ]


def _audit(summary: Summary) -> list[Table]:
    header = ["circuit", "test", "intervention", "score", "outcome"]
    rows = [
        [entry.label, card.title(row), one.intervention, card.score(row), row["outcome"]]
        for entry in summary.entries
        for one in card.cards(entry)
        for row in one.rows
    ]
    return [[header, *rows]] if rows else []


def settings(summary: Summary) -> list[str]:
    named = (
        f"{e.names.model} on {e.names.task}, with the metric {e.main['metric']}." for e in summary.entries
    )
    alone = (f"{row['model']} on {row['task']}. {words.performance(row)}" for row in summary.performance)
    return list(dict.fromkeys(named if summary.entries else alone))


def example_counts(entries: Sequence[ScoredCircuit]) -> list[str]:
    """State the numbers of examples, for a table that has no column of them."""
    counts: dict[int, list[str]] = {}
    for entry in entries:
        for name, score in entry.scores.items():
            counts.setdefault(score["n_examples"], []).append(f"{entry.label} under {name}")
    if len(counts) == 1:
        return [f"Each score is over {words.counted(next(iter(counts)), 'example')}."]
    usual = max(counts, key=lambda n: len(counts[n]), default=0)
    others = [f"n = {n:,} for {words.listed(scores)}" for n, scores in counts.items() if n != usual]
    return [f"Each score is over {words.counted(usual, 'example')}, except: {'; '.join(others)}."] * bool(
        counts
    )


def instead_of_f(entries: Sequence[ScoredCircuit]) -> list[str]:
    """State what stands for F, for a table that has no column for the change, or for the reason."""
    return [
        f"Under {name}, {entry.label} {words.change_in_metric(score)}: {score['why_no_band']}."
        for entry in entries
        for name, score in entry.scores.items()
        if not words.has_f(score) and score["change"] is not None
    ]


def below_table(summary: Summary, header: Sequence[str]) -> list[str]:
    """Return what must go wherever the table goes."""
    entries = summary.entries
    counts = [] if COLUMNS["n"][0] in header else example_counts(entries)
    changes = [] if COLUMNS["change"][0] in header else instead_of_f(entries)
    return [*settings(summary), *counts, *changes, *caveats(entries)]


def notes(summary: Summary) -> list[str]:
    edits = [f"{entry.label}: {words.edit(entry)}" for entry in summary.entries if entry.edits]
    edits += [f"{entry.label}: {text}" for entry in summary.entries for text in words.remarks(entry)]
    audits = [f"{entry.label}: {one.sentence}" for entry in summary.entries for one in card.cards(entry)]
    problems = [
        f"{words.counted(len(found), noun)}: see the view `{noun}s`."
        for noun, found in (("failure", summary.failures), ("alert", summary.alerts))
        if found
    ]
    return list(filter(None, [words.UNCERTAIN, words.shortened(summary), *edits, *audits, *problems]))


def markdown(summary: Summary, columns: Sequence[str] = ()) -> str:
    def text(cell: str, special: str = r"\\`*_\[\]<>|&~$!#:@") -> str:
        return re.sub(f"([{special}])", r"\\\1", " ".join(cell.splitlines()))

    def table(header: list[str], *cells: list[str]) -> str:
        lines = [header, ["---"] * len(header), *(map(text, row) for row in cells)]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    header, *rows = scores(summary, columns)
    said = " ".join(map(text, [*below_table(summary, header), *notes(summary)]))
    return "\n\n".join([table(header, *rows), said, *(table(*cards) for cards in _audit(summary))]) + "\n"
