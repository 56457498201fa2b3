"""The table with a row for each score, whose columns a user chooses, and the notes that go with it."""

from collections.abc import Callable, Sequence

from circuitkit.errors import InputError, choices, shown
from circuitkit.report.summary import ScoredCircuit, Summary, ViewRow, is_read_by_change
from circuitkit.report.tables.table import Grid
from circuitkit.report.words import audit, effects, findings, judgements, names, notes, numbers
from circuitkit.report.words.methods import example_counts


def _control(entry: ScoredCircuit, score: ViewRow, column: str, form: str) -> str:
    value = entry.controls.get(score["intervention"], {}).get(column)
    return "" if value is None else format(value, form)


def _in_units_of_f(score: ViewRow, column: str) -> str:
    return numbers.number(score[column] if numbers.has_f(score) else None)


def _verdict(entry: ScoredCircuit, score: ViewRow) -> str:
    """A verdict is on the row of its ablation, and names the pair if that is over fewer examples."""
    text, row = judgements.verdict(entry, score["intervention"]), entry.verdicts.get(score["intervention"])
    if not (text and row) or row["n_ablation"] == score["n_examples"]:
        return text
    pair = (
        f"{numbers.number(row['patching_score'])} patched and {numbers.number(row['ablation_score'])} ablated"
    )
    return f"{text}: {pair}, on {numbers.counted(row['n_ablation'], 'example')}"


def _band(entry: ScoredCircuit, score: ViewRow) -> str:
    return ": ".join(filter(None, (judgements.band(score), judgements.why_unjudged(score))))


def _held_out(entry: ScoredCircuit, score: ViewRow) -> str:
    return "" if not score["found"] else "yes" if score["found"].endswith("other examples") else "no"


# A column's name in `--columns` -> its heading, and its cell for a circuit's score.
COLUMNS: dict[str, tuple[str, Callable[[ScoredCircuit, ViewRow], str]]] = {
    "circuit": ("circuit", lambda entry, score: entry.label),
    "size": ("size", lambda entry, score: names.size(entry)),
    "intervention": ("intervention", lambda entry, score: score["intervention"]),
    "n": ("n", lambda entry, score: str(score["n_examples"])),
    "f": ("F", lambda entry, score: numbers.shown_f(score)),
    "interval": ("95% interval", lambda entry, score: numbers.shown_interval(score)),
    "band": ("band", _band),
    "verdict": ("verdict with patching", _verdict),
    "change": ("change in metric", lambda entry, score: numbers.change_amount(score)),
    "flipped": (
        "flipped",
        lambda entry, score: "" if score["n_flipped"] is None else str(score["n_flipped"]),
    ),
    "empty": ("empty", lambda entry, score: _in_units_of_f(score, "empty_score")),
    "above_empty": ("above empty", lambda entry, score: _in_units_of_f(score, "above_empty")),
    "random": ("random", lambda entry, score: _control(entry, score, "random_mean", "z.2f")),
    "p": ("p", lambda entry, score: _control(entry, score, "p_value", ".2g")),
    "random_change": ("random change", lambda entry, score: _control(entry, score, "random_change", "+z.2f")),
    "side_effect": ("side effect", lambda entry, score: effects.side_effect(entry, score["intervention"])),
    "held_out": ("held out", _held_out),
    **{name: (name, lambda entry, score, name=name: score[name]) for name in ("model", "task", "metric")},
}
_ALWAYS, _IF_ANY = list(COLUMNS)[:8], ("random", "p", "side_effect", "held_out")


def grid(summary: Summary, columns: Sequence[str]) -> Grid:
    """Return the rows of the scores, by default with the columns that the terminal would show."""
    pairs = [(entry, score) for entry in summary.entries for score in entry.scores.values()]
    chosen = [name.strip().lower().replace("-", "_") for name in columns]
    for name in chosen:
        if name not in COLUMNS:
            raise InputError(f"unknown column {shown(name)}. {choices(name, COLUMNS)}")
    chosen = chosen or [
        *(_ALWAYS if summary.interventions_with_f or not pairs else _ALWAYS[:4]),
        *["change", "flipped"] * any(is_read_by_change(x) or not numbers.has_f(x) for _, x in pairs),
        *["random_change"] * any(effects.beside_random(*pair) for pair in pairs),
        *["empty", "above_empty"] * any(judgements.empty_matters(score) for _, score in pairs),
        *(name for name in _IF_ANY if any(COLUMNS[name][1](*pair) for pair in pairs)),
    ]
    return [
        [COLUMNS[name][0] for name in chosen],
        *([COLUMNS[name][1](*pair) for name in chosen] for pair in pairs),
    ]


def settings(summary: Summary) -> list[str]:
    named = (
        f"{e.names.model} on {e.names.task}, with the metric {e.main['metric']}." for e in summary.entries
    )
    alone = (f"{row['model']} on {row['task']}. {findings.performance(row)}" for row in summary.performance)
    return list(dict.fromkeys(named if summary.entries else alone))


def _instead_of_f(entries: Sequence[ScoredCircuit]) -> list[str]:
    """State what stands for F, for a table that has no column for the change, or for the reason."""
    return [
        f"Under {name}, {entry.label} {judgements.change_in_metric(score)}. It has no F, because "
        f"{score['why_no_band']}."
        for entry in entries
        for name, score in entry.scores.items()
        if not numbers.has_f(score) and score["change"] is not None
    ]


def below_table(summary: Summary, header: Sequence[str]) -> list[str]:
    """Return what must go wherever the table goes."""
    entries = summary.entries
    counts = [] if COLUMNS["n"][0] in header else example_counts(entries)
    changes = [] if COLUMNS["change"][0] in header else _instead_of_f(entries)
    return [*settings(summary), *counts, *changes, *notes.caveats(entries)]


def further_notes(summary: Summary) -> list[str]:
    said = [
        f"{x.label}: {text}" for x in summary.entries for text in (notes.edit(x), *notes.remarks(x)) if text
    ]
    said += [f"{card.title}: {card.sentence}" for entry in summary.entries for card in audit.cards(entry)]
    said += [
        f"{numbers.counted(len(found), noun)}: see the view `{noun}s`."
        for noun, found in (("failure", summary.failures), ("alert", summary.alerts))
        if found
    ]
    return list(filter(None, [judgements.BANDS, findings.shortened(summary), *said]))
