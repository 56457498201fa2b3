"""Progress on stderr: a bar on a terminal; in a log, a line every half minute and one at the end."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich import progress
from rich.console import Console

LINE_SECONDS = 30.0
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, force_jupyter=False)
_watcher: ContextVar[Callable[[int], None] | None] = ContextVar("watcher", default=None)


def advance(amount: int) -> None:
    """Move the bar that is open in this process, if there is one."""
    if watcher := _watcher.get():
        watcher(amount)


@contextmanager
def progress_bar(title: str, total: int | None, quiet: bool = False) -> Iterator[None]:
    if quiet:
        yield
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=stderr, refresh_per_second=2, redirect_stdout=False) as bar:
        line, ended = bar.add_task(title, total=total), threading.Event()
        watching = _watcher.set(lambda amount: bar.advance(line, amount))
        if not stderr.is_terminal:
            threading.Thread(target=_log, args=(bar.tasks[0], ended), daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            _watcher.reset(watching)
        bar.update(line, total=total or 1, completed=total or 1)


def _log(line: progress.Task, ended: threading.Event) -> None:
    while not ended.wait(LINE_SECONDS):
        elapsed = line.elapsed or 0
        text = f"{line.description}: {timedelta(seconds=round(elapsed))} so far"
        if line.total and line.completed:
            left = timedelta(seconds=round(elapsed * max(line.total / line.completed - 1, 0)))
            text += f", {line.percentage:.0f}% done, about {left} left"
        stderr.print(text, soft_wrap=True)
