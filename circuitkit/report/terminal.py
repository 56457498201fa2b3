"""The report as text for a terminal."""

import io
import re
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from circuitkit.report.summary import Summary, setting_of
from circuitkit.report.tables import overview
from circuitkit.report.tables.table import Cell, Table
from circuitkit.report.words import (
    attribution_graphs,
    audit,
    effects,
    findings,
    judgements,
    mechanisms,
    names,
    notes,
    routing,
)
from circuitkit.report.words.numbers import number

_COLOURS = {"strong": "green", "moderate": "yellow", "low": "red", "unjudged": "magenta"}
_COLOURS |= {"pass": "green", "none found": "green", "fail": "red"}
MAX_PROBLEMS, MAX_HEADS, TEXT_WIDTH = 20, 8, 100


def plain(value: object) -> Text:
    """Return a user's text, with no markup and no control character left to act on the terminal."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value)))


def console(file: io.StringIO | None = None) -> Console:
    """Output to a file or pipe is not wrapped."""
    screen = Console(file=file, markup=False, highlight=False, emoji=False, force_jupyter=False)
    if not screen.is_terminal:
        screen.width = 1_000_000
    return screen


def new_table(*headers: str) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    return table


def say(screen: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Print a paragraph. On a terminal it is wrapped to a width that is easy to read."""
    width = min(screen.width, TEXT_WIDTH) if screen.is_terminal else None
    screen.print(Padding.indent(plain(text), indent), style=style, width=width)


def show_table(screen: Console, table: Table) -> None:
    shown = new_table(*table.header)
    for row in table.rows:
        shown.add_row(*map(_cell, row))
    screen.print(shown, "")


def _cell(cell: Cell) -> Text:
    """A tone colours the line under the number, which names it."""
    lines = [plain(line) for line in (cell.text, *cell.below)]
    lines[min(1, len(lines) - 1)].stylize(_COLOURS.get(cell.tone, ""))
    return Text("\n").join(lines)


def _paragraphs(screen: Console, texts: Iterable[str], style: str = "", indent: int = 0) -> None:
    """Print these one under another, and then an empty line if there were any."""
    for text in (texts := list(filter(None, texts))):
        say(screen, text, style, indent)
    if texts:
        screen.print()


def show(summary: Summary, screen: Console) -> None:
    headline, *others = findings.finding(summary)
    _paragraphs(screen, [headline], "bold")
    _paragraphs(screen, others)
    for part in (
        _the_model,
        _scores,
        _graphs,
        _replies,
        _comparisons,
        _audits,
        _mechanisms,
        _routing,
        _problems,
    ):
        part(summary, screen)
    for run in summary.runs:
        say(screen, findings.cache(run), "dim")


def _the_model(summary: Summary, screen: Console) -> None:
    if len(summary.performance) > 1:
        say(screen, "How each whole model does on the clean and the corrupt prompts", "bold")
        show_table(screen, overview.of_performance(summary))
    else:
        _paragraphs(
            screen, map(findings.performance, summary.performance or [x.main for x in summary.entries[:1]])
        )
    _paragraphs(screen, notes.example_sets(summary))


def _scores(summary: Summary, screen: Console) -> None:
    if summary.entries:
        say(screen, overview.scores_title(summary), "bold")
        if summary.interventions_with_f:
            _paragraphs(screen, [judgements.FAITHFULNESS])
            show_table(screen, overview.of_scores(summary))
        if effects.shown(summary):
            _paragraphs(screen, [effects.key(summary)])
            show_table(screen, overview.of_effects(summary))
        key = judgements.intervention_key(summary.scores)
        meanings = [f"{name}: {meaning}" for name, meaning in key.items()]
        _paragraphs(screen, [*meanings, *judgements.table_key(summary.entries)], "dim")
        _paragraphs(screen, [findings.shortened(summary), *notes.of_circuits(summary)])
    _paragraphs(
        screen,
        (
            f"{names.place(row)}: this graph has scores and marks no circuit. The areas under its curves "
            "of F "
            f"against size are CPR {number(row['cpr'])} (higher is better) and CMD {number(row['cmd'])} "
            "(lower "
            "is better)."
            for row in summary.unmarked
        ),
    )


def _graphs(summary: Summary, screen: Console) -> None:
    for title, parts in attribution_graphs.sections(summary):
        say(screen, title, "bold")
        for text, grid in parts:
            _paragraphs(screen, [text])
            if grid:
                show_table(screen, Table.of_grid(grid))


def _replies(summary: Summary, screen: Console) -> None:
    for entry in (entry for entry in findings.leading(summary)[:1] if entry.replies):
        say(screen, f"What the model says, with and without the intervention on {entry.label}", "bold")
        _paragraphs(screen, ["The page has more texts, and the view `generations` has them all."])
        for first, *_ in entry.replies.values():
            say(screen, f"{effects.replies_title(first)}. This is example {first['example']}:")
            texts = {"prompt:": first["prompt"], "before:": first["clean_text"], "after: ": first["text"]}
            _paragraphs(screen, (f"{name} {text}" for name, text in texts.items()), indent=4)


def _comparisons(summary: Summary, screen: Console) -> None:
    if verdicts := overview.of_verdicts(summary):
        say(screen, "Do patching and ablation agree?", "bold")
        _paragraphs(screen, [verdicts[1]])
        show_table(screen, verdicts[0])
    if summary.across_models:
        say(screen, "Across models", "bold")
        _paragraphs(screen, [overview.ACROSS_MODELS])
        show_table(screen, overview.of_models(summary))


def _audits(summary: Summary, screen: Console) -> None:
    for card in (card for entry in summary.entries for card in audit.cards(entry)):
        say(screen, card.title, "bold")
        _paragraphs(screen, [card.sentence])
        for row in card.rows:
            screen.print(
                plain(f"{audit.title(row)}:"), Text(row["outcome"], _COLOURS.get(row["outcome"], ""))
            )
            say(screen, f"{row['note']} {audit.measured(row)}".strip(), "dim", indent=4)
        screen.print()


def _mechanisms(summary: Summary, screen: Console) -> None:
    for setting in dict.fromkeys(map(setting_of, summary.strongest)):
        examples = summary.other_examples[setting]["the maps"]
        say(
            screen,
            f"Maps of {names.model(setting[1])} on {summary.task_in_words(setting[2])}, over "
            f"{names.examples(examples)}",
            "bold",
        )
        _paragraphs(screen, [mechanisms.MAPS])
        _paragraphs(screen, mechanisms.strongest(summary.strongest, setting))
    for setting in dict.fromkeys(map(setting_of, summary.heads)):
        heads = sorted(
            (x for x in summary.heads if setting_of(x) == setting), key=lambda x: -abs(x["effect"] or 0)
        )
        say(
            screen,
            f"What each node of {names.model(setting[1])} does on the clean prompts of "
            f"{summary.task_in_words(setting[2])}",
            "bold",
        )
        lines = [f"{head['node']}: {mechanisms.head_line(head, [])}" for head in heads[:MAX_HEADS]]
        more = f"The page and the views `attention` and `direct_effects` have all {len(heads)} nodes."
        _paragraphs(screen, [*lines, more * (len(heads) > MAX_HEADS)])


def _routing(summary: Summary, screen: Console) -> None:
    for setting, experts in routing.by_setting(summary).items():
        say(screen, routing.title(summary, setting), "bold")
        _paragraphs(screen, routing.sentences(experts))
        if table := overview.of_rerouting(summary, setting):
            _paragraphs(screen, [routing.REROUTING])
            show_table(screen, table)


def _problems(summary: Summary, screen: Console) -> None:
    problems = {
        "failures": [f"Failed: {names.place(row)}: {row['cause']}" for row in summary.failures],
        "alerts": [f"Expectation not met: {findings.alert(summary, row)}" for row in summary.alerts],
    }
    for view, lines in problems.items():
        more = f"The view `{view}` lists all {len(lines):,}."
        _paragraphs(screen, [*lines[:MAX_PROBLEMS], more * (len(lines) > MAX_PROBLEMS)], "red")
