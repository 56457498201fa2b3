"""The page: its figures, and the template that sets them out. It loads nothing."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from circuitkit.report.details import Details
from circuitkit.report.figures.canvas import THEMED, Panel, file_stem
from circuitkit.report.figures.circuit_plots import CircuitPanels, circuit_panels
from circuitkit.report.figures.effect_plots import steering_panels
from circuitkit.report.figures.map_plots import map_panels, routing_panels
from circuitkit.report.figures.overview_plots import (
    curve_panels,
    score_panels,
    training_panels,
    verdict_panels,
)
from circuitkit.report.page import explorer, listings
from circuitkit.report.paths import without_folders
from circuitkit.report.summary import Names, Setting, setting_of
from circuitkit.report.tables import overview
from circuitkit.report.tables.latex import as_latex
from circuitkit.report.tables.table import as_csv
from circuitkit.report.words import (
    attribution_graphs,
    audit,
    effects,
    findings,
    judgements,
    mechanisms,
    methods,
    names,
    notes,
    numbers,
    routing,
)

FOLDER = Path(__file__).parent
_MODULES = (
    audit,
    attribution_graphs,
    effects,
    explorer,
    findings,
    judgements,
    listings,
    mechanisms,
    names,
    notes,
    numbers,
    overview,
    routing,
)


@dataclass(frozen=True)
class Page:
    details: Details
    scores: list[Panel]
    verdicts: list[Panel]
    curves: list[Panel]
    maps: dict[Setting, dict[str, list[Panel]]]  # by heading
    routing: dict[Setting, list[Panel]]
    circuits: dict[Names, CircuitPanels]  # for each featured circuit

    @property
    def panels(self) -> list[Panel]:
        maps = (panel for kinds in self.maps.values() for panels in kinds.values() for panel in panels)
        own = (panel for panels in self.circuits.values() for panel in panels.all)
        of_routing = (panel for panels in self.routing.values() for panel in panels)
        return [*self.scores, *self.verdicts, *self.curves, *maps, *of_routing, *own]

    def html(self, whole: bool) -> str:
        """Return a whole document, or the part that a notebook embeds."""
        summary = self.details.summary
        runs = {run["study"]: run for run in summary.runs}
        script = "".join((FOLDER / name).read_text("utf-8") for name in ("page.js", "explorer.js"))
        environment = Environment(
            loader=FileSystemLoader(FOLDER),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            finalize=_shareable,
        )
        environment.filters |= {
            "sentence": _with_code,
            "themed": _themed,
            "as_csv": as_csv,
            "as_latex": as_latex,
            "json": json.dumps,
        }
        environment.globals |= {module.__name__.rpartition(".")[2]: module for module in _MODULES}
        return environment.get_template("page.html").render(
            page=self,
            details=self.details,
            summary=summary,
            methods=[methods.paragraph(runs[x["study"]], x, summary.entries) for x in self.details.choices],
            whole=whole,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )


def _shareable(value: object) -> object:
    """Prompts are data, and stay whole: the template escapes them itself, which makes them `Markup`."""
    return without_folders(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _with_code(sentence: str) -> Markup:
    """Set what stands between backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(without_folders(sentence)))))


def _themed(svg: str) -> Markup:
    """Let the page's theme change a figure's ink and paper. Only the styles of its tags are touched."""

    def variable(colour: re.Match[str]) -> str:
        return f"var(--{THEMED[colour[0]]}, {colour[0]})"

    return Markup(
        re.sub(r'<\w+ [^<>]*style="[^"]*"', lambda tag: re.sub("|".join(THEMED), variable, tag[0]), svg)
    )


def draw(details: Details) -> Page:
    models = {
        (run["study"], model["model"]): model for run in details.summary.runs for model in run["models"]
    }
    taken = {"scores", "verdicts", "distribution", "curves", "maps"}
    circuits = {
        one.entry.names: circuit_panels(file_stem(one.entry.label, taken), one, models[one.entry.names[:2]])
        for one in details.featured
    }
    maps = {
        setting: map_panels([row for row in details.maps if setting_of(row) == setting], taken)
        for setting in dict.fromkeys(map(setting_of, details.maps))
    }
    curves = [*curve_panels(details.curves), *training_panels(details.training)]
    of_routing = {
        key: list(routing_panels(x, taken)) for key, x in routing.by_setting(details.summary).items()
    }
    return Page(
        details,
        [*score_panels(details), *steering_panels(details.summary, taken)],
        list(verdict_panels(details)),
        curves,
        maps,
        of_routing,
        circuits,
    )
