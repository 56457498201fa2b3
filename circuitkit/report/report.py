"""`Report`: a store's scores as text, Markdown, LaTeX, a page or plots. It loads no model."""

import io
from collections.abc import Callable, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from duckdb import DuckDBPyConnection

from circuitkit.errors import InputError
from circuitkit.files import write_bytes, write_text
from circuitkit.report import terminal
from circuitkit.report.changes import since_previous
from circuitkit.report.details import detail
from circuitkit.report.summary import ReportFilter, Summary, summarize
from circuitkit.report.tables.latex import latex
from circuitkit.report.tables.markdown import markdown
from circuitkit.store.places import resolve
from circuitkit.store.store import Store, read

if TYPE_CHECKING:
    from circuitkit.report.page.page import Page

T = TypeVar("T")
DEFAULT_LIMIT = 50
FORMATS = ("svg", "pdf", "png")


class Report:
    """The latest finished run of every study in a store, of one `study`, or the run `run_id`.

    It shows the `circuits` and `interventions` named, or all; of more than `limit`, those with F nearest 1.
    """

    def __init__(
        self,
        store: str | PathLike[str] = "results",
        *,
        study: str | None = None,
        run_id: str | None = None,
        circuits: Sequence[str] = (),
        limit: int = DEFAULT_LIMIT,
        interventions: Sequence[str] = (),
    ) -> None:
        if limit < 1:
            raise InputError(f"a limit of {limit} shows nothing. Use 1 or more.")
        self._location, self.run_id = resolve(store), run_id
        self.store = self._location if "://" in self._location else Path(self._location)
        lists = ([names] if isinstance(names, str) else list(names) for names in (circuits, interventions))
        self._choice = ReportFilter(study, next(lists), next(lists), limit)

    def _read(self, queries: Callable[[DuckDBPyConnection], T]) -> T:
        return read(Store(self._location).location, queries, [self.run_id] if self.run_id else [])

    def _summarize(self, database: DuckDBPyConnection) -> Summary:
        return summarize(database, self._choice)

    @cached_property
    def _summary(self) -> Summary:
        return self._read(self._summarize)

    @cached_property
    def _page(self) -> "Page":
        from circuitkit.report.page.page import draw  # matplotlib is slow to import

        named = bool(self._choice.circuits)
        details = self._read(lambda database: detail(database, self._summarize(database), named))
        details.changes = since_previous(self._location, details.summary.runs)
        return draw(details)

    def show(self) -> None:
        """Print the report, in colour on a terminal."""
        terminal.show(self._summary, terminal.console())

    def markdown(self, columns: Sequence[str] = ()) -> str:
        return markdown(self._summary, columns)

    def latex(self, columns: Sequence[str] = ()) -> str:
        return latex(self._summary, columns)

    def save_html(self, path: str | PathLike[str]) -> None:
        write_text(Path(path), self._page.html(whole=True))

    def save_svg(self, folder: str | PathLike[str]) -> list[Path]:
        """Write each of the page's plots as a file, and return their paths."""
        return self.save_figures(folder, ["svg"])

    def save_figures(self, folder: str | PathLike[str], formats: Sequence[str] = FORMATS) -> list[Path]:
        """Write each of the page's figures in each format, and return their paths."""
        for format in (formats := [formats] if isinstance(formats, str) else formats):
            if format not in FORMATS:
                raise InputError(f"unknown format {format!r}. Use one of: {', '.join(FORMATS)}.")
        files = {
            Path(folder, f"{panel.name}.{format}"): panel for panel in self._page.panels for format in formats
        }
        for path, panel in files.items():
            write_bytes(path, panel.svg.encode() if path.suffix == ".svg" else panel.render(path.suffix[1:]))
        return list(files)

    def __repr__(self) -> str:
        terminal.show(self._summary, terminal.console(text := io.StringIO()))
        return text.getvalue()

    def _repr_html_(self) -> str:
        return self._page.html(whole=False)
