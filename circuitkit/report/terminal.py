"""The report as text for a terminal."""

import io
import re
from collections import defaultdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from circuitkit.report import words
from circuitkit.report.summary import Entry, Summary

_COLOURS = {"strong": "green", "moderate": "yellow", "low": "red", None: "magenta"}
MAX_FAILURES = 10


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
    groups = defaultdict(list)
    for entry in summary.entries:
        groups[entry.names[:3]].append(entry)
    for (study, model, task), entries in groups.items():
        score = entries[0].main
        screen.print(plain(f"{study}: {model} on {task}"), style="bold")
        baselines = (
            f"{words.number(score['y_clean'], 3)} clean, {words.number(score['y_corrupt'], 3)} corrupt"
        )
        screen.print(
            plain(f"{score['metric']}: {baselines}, over {words.counted(score['n_examples'], 'example')}")
        )
        screen.print()
        screen.print(_table(entries, summary.interventions, score["n_examples"]))
        for entry in entries:
            if entry.main["found"]:
                screen.print(plain(f"{entry.names[3]}: {entry.main['found']}."))
        screen.print()
    if summary.entries:
        screen.print(
            "F with its 95% interval, its band, and the verdict of patching with that "
            f"ablation.\n{words.UNCERTAIN}",
            style="dim",
        )
    if note := words.shortened(summary):
        screen.print(f"{words.finding(summary)[0]} {note}")
    for failure in summary.failures[:MAX_FAILURES]:
        place = ", ".join(
            filter(None, (failure[name] for name in ("model", "task", "circuit", "intervention")))
        )
        screen.print(plain(f"Failed: {place or failure['study']}: {failure['cause']}"), style="red")
    if len(summary.failures) > MAX_FAILURES:
        screen.print(f"The view `failures` lists all {len(summary.failures):,}.", style="red")
    for run in summary.runs:
        counts = f"{run['computed']:,} computed, {run['cached']:,} cached"
        if derived := run["derived_computed"] + run["derived_cached"]:
            counts += (
                f"; {run['derived_computed']:,} of {derived:,} controls, knockouts and curve points computed"
            )
        screen.print(plain(f"Run {run['run_id']} of {run['study']}: {counts}."), style="dim")


def _table(entries: list[Entry], interventions: list[str], n_examples: int) -> Table:
    interventions = [name for name in interventions if any(name in entry.scores for entry in entries)]
    table = new_table("circuit", *interventions)
    for entry in entries:
        name = Text("\n").join(
            [plain(entry.names[3]), Text(words.size(entry.main).replace(" (", "\n("), "dim")]
        )
        table.add_row(name, *(_cell(entry, intervention, n_examples) for intervention in interventions))
    return table


def _cell(entry: Entry, intervention: str, n_examples: int) -> Text:
    if (score := entry.scores.get(intervention)) is None:
        return Text("missing")
    lines = [
        Text.assemble((words.faithfulness(score), "bold"), " ", words.interval(score)),
        Text(words.band(score), _COLOURS[score["band"]]),
    ]
    if verdict := words.verdict(entry.verdicts.get(intervention)):
        lines.append(Text(verdict))
    if score["n_examples"] != n_examples:
        lines.append(Text(words.counted(score["n_examples"], "example")))
    if (control := entry.controls.get(intervention)) and control["p_value"] is not None:
        lines.append(Text(f"random {words.number(control['random_mean'])}, p = {control['p_value']:.2g}"))
    if area := entry.areas.get(intervention):
        lines.append(Text(f"CPR {words.number(area['cpr'])}, CMD {words.number(area['cmd'])}"))
    return Text("\n").join(lines)
