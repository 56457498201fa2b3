"""The report as text for a terminal."""

import io
import re

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from circuitkit.report import card, mechanisms, words
from circuitkit.report.caveats import caveats
from circuitkit.report.summary import ScoredCircuit, Summary

_COLOURS = {"strong": "green", "moderate": "yellow", "low": "red", "fail": "red"}
_COLOURS |= {"pass": "green", "none found": "green"}
MAX_PROBLEMS, MAX_HEADS, CARD_WIDTH = 20, 8, 80


def plain(value: object) -> Text:
    """A user's text, with no markup and no control character left to act on the terminal."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value)))


def console(file: io.StringIO | None = None) -> Console:
    """Output to a file or pipe is not wrapped."""
    screen = Console(file=file, markup=False, highlight=False, emoji=False, force_jupyter=False)
    if not screen.is_terminal:
        screen.width = 1_000_000
    return screen


def new_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    return table


def show(summary: Summary, screen: Console) -> None:
    performance = {(row["study"], row["model"], row["task"]): row for row in summary.performance}
    groups: dict[tuple[str, ...], list[ScoredCircuit]] = (
        {} if summary.entries else {names: [] for names in performance}
    )
    for entry in summary.entries:
        groups.setdefault(entry.names[:3], []).append(entry)
    for (study, model, task), entries in groups.items():
        screen.print(plain(f"{study}: {model} on {task}"), style="bold")
        screen.print(
            plain(words.performance(performance.get((study, model, task)) or entries[0].main)), end="\n\n"
        )
        for entry in entries:
            for one in card.cards(entry):
                _show_card(entry, one, screen)
        if entries:
            sizes = {score["n_examples"] for entry in entries for score in entry.scores.values()}
            overall = performance.get((study, model, task), entries[0].main)["n_examples"]
            screen.print(_table(entries, summary.interventions, sizes != {overall}))
        for entry in entries:
            if entry.main["found"]:
                screen.print(plain(f"{entry.names.circuit}: {entry.main['found']}."))
            if entry.edits:
                screen.print(plain(f"{entry.names.circuit}: {words.edit(entry)}"))
            for remark in words.remarks(entry):
                screen.print(plain(f"{entry.names.circuit}: {remark}"))
        for sentence in caveats(entries):
            screen.print(plain(sentence))
        for sentence in mechanisms.strongest(summary.strongest, (study, model, task)):
            screen.print(plain(sentence))
        heads = [head for head in summary.heads if mechanisms.setting_of(head) == (study, model, task)]
        for head in sorted(heads, key=lambda head: -abs(head["effect"] or 0))[:MAX_HEADS]:
            screen.print(plain(f"{head['node']}: {mechanisms.head_line(head, [])}."))
        if len(heads) > MAX_HEADS:
            screen.print(
                f"The page and the views `attention` and `direct_effects` have all {len(heads)} nodes."
            )
        screen.print()
    for area in summary.unmarked:
        areas = f"CPR {words.number(area['cpr'])}, CMD {words.number(area['cmd'])}"
        screen.print(
            plain(f"{words.place(area)}: {areas}. It marks no circuit, so it has curves and no score.")
        )
    if summary.entries:
        legend = "F with its 95% interval, its band, and the verdict of patching with that ablation."
        screen.print(f"{legend}\n{words.UNCERTAIN}", style="dim")
    if note := words.shortened(summary):
        screen.print(plain(f"{words.finding(summary)[0]} {note}"))
    problems = {
        "failures": [f"Failed: {words.place(row)}: {row['cause']}" for row in summary.failures],
        "alerts": [f"Expectation not met: {words.alert(row)}" for row in summary.alerts],
    }
    for view, lines in problems.items():
        for line in lines[:MAX_PROBLEMS]:
            screen.print(plain(line), style="red")
        if len(lines) > MAX_PROBLEMS:
            screen.print(f"The view `{view}` lists all {len(lines):,}.", style="red")
    for run in summary.runs:
        counts = f"{run['computed']:,} computed, {run['cached']:,} cached"
        if derived := run["derived_computed"] + run["derived_cached"]:
            counts += f"; {run['derived_computed']:,} of {derived:,} derived circuits' results computed"
        screen.print(plain(f"Run {run['run_id']} of {run['study']}: {counts}."), style="dim")


def _show_card(entry: ScoredCircuit, one: card.AuditCard, screen: Console) -> None:
    def say(text: Text, indent: int = 0) -> None:
        for line in text.wrap(screen, min(screen.width, CARD_WIDTH) - indent):
            line.rstrip()
            screen.print(Text(" " * indent) + line)

    say(Text(f"Audit of {plain(entry.names.circuit)}", "bold"))
    say(plain(one.sentence))
    screen.print()
    for row in one.rows:
        outcome = Text(f"{row['outcome']:<15}", _COLOURS.get(row["outcome"], ""))
        say(Text.assemble(plain(f"{card.title(row):<29}"), outcome, card.score(row)))
        say(Text(str(plain(row["note"])), "dim"), indent=4)
    screen.print()


def _table(entries: list[ScoredCircuit], interventions: list[str], with_counts: bool) -> Table:
    interventions = [name for name in interventions if any(name in entry.scores for entry in entries)]
    table = new_table("circuit", *interventions)
    for entry in entries:
        name = Text("\n").join(
            [plain(entry.names.circuit), Text(words.size(entry.main).replace(" (", "\n("), "dim")]
        )
        table.add_row(name, *(_cell(entry, intervention, with_counts) for intervention in interventions))
    return table


def _cell(entry: ScoredCircuit, intervention: str, with_count: bool) -> Text:
    if (score := entry.scores.get(intervention)) is None:
        return Text("missing")
    lines = [
        words.change_in_metric(score).replace(", and ", "; "),
        words.verdict(entry, intervention),
        words.verdict_basis(entry, intervention),
        words.beside_empty(score),
        words.background(score),
    ]
    if with_count:
        lines.append(words.counted(score["n_examples"], "example"))
    if (
        (control := entry.controls.get(intervention))
        and control["p_value"] is not None
        and score["meaningful"]
    ):
        lines.append(f"random {words.number(control['random_mean'])}, p = {control['p_value']:.2g}")
        lines.append(words.at_empty(control))
    if area := entry.areas.get(intervention):
        lines.append(f"CPR {words.number(area['cpr'])}, CMD {words.number(area['cmd'])}")
    first = Text.assemble((words.shown_f(score), "bold"), " ", words.shown_interval(score))
    band = Text(words.band(score), _COLOURS.get(score["band"], "magenta" * bool(words.why_unjudged(score))))
    return Text("\n").join([first, band, *map(plain, filter(None, lines))])
