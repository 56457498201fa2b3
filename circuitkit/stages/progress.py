"""Progress on stderr: a bar on a terminal, and a line for each finished step in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

Advance = Callable[[int], None]
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, force_jupyter=False)


def no_progress(amount: int) -> None:
    """For work that nobody watches."""


@contextmanager
def progress_bar(title: str, total: int | None, quiet: bool = False) -> Iterator[Advance]:
    if quiet:
        yield no_progress
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=stderr, refresh_per_second=2, redirect_stdout=False) as bar:
        step = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(step, amount)
        bar.update(step, total=total or 1, completed=total or 1)
