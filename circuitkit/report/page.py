"""The report as one HTML page, which loads nothing. Its one script draws the circuits."""

import base64
import hashlib
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from circuitkit.audit import AUDIT
from circuitkit.report import card, mechanisms, methods, words
from circuitkit.report.canvas import Panel, file_stem
from circuitkit.report.caveats import caveats
from circuitkit.report.circuit_plots import CircuitPanels, circuit_panels
from circuitkit.report.details import Details
from circuitkit.report.explorer import explorer_data
from circuitkit.report.map_plots import map_panels
from circuitkit.report.overview_plots import curve_panels, score_panels, training_panels, verdict_panels
from circuitkit.report.paths import without_folders
from circuitkit.report.summary import Names

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Page:
    details: Details
    scores: list[Panel]
    verdicts: list[Panel]
    curves: list[Panel]
    maps: dict[tuple[str, str, str], list[Panel]]  # by study, model and task
    circuits: dict[Names, CircuitPanels]  # for each featured circuit

    @property
    def panels(self) -> list[Panel]:
        maps = (panel for panels in self.maps.values() for panel in panels)
        own = (panel for panels in self.circuits.values() for panel in panels.all)
        return [*self.scores, *self.verdicts, *self.curves, *maps, *own]

    def html(self, whole: bool) -> str:
        """Return a whole document, or the part that a notebook embeds."""
        details, script = self.details, (FOLDER / "explorer.js").read_text("utf-8")
        runs = {run["study"]: run for run in details.summary.runs}
        paragraphs = [
            methods.paragraph(runs[choices["study"]], choices, details.summary.entries)
            for choices in details.choices
        ]
        environment = Environment(
            loader=FileSystemLoader(FOLDER),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            finalize=_shareable,
        )
        return environment.get_template("page.html").render(
            page=self,
            summary=details.summary,
            methods=paragraphs,
            words=words,
            card=card,
            caveats=caveats,
            mechanisms=mechanisms,
            explorer_data=explorer_data,
            tests=AUDIT,
            whole=whole,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )


def _shareable(value: object) -> object:
    """Prompts are data, and stay whole: the template escapes them itself, which makes them `Markup`."""
    return without_folders(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def draw(details: Details) -> Page:
    models = {
        (run["study"], model["model"]): model for run in details.summary.runs for model in run["models"]
    }
    taken = {"scores", "verdicts", "distribution", "curves", "maps"}
    circuits = {
        featured.entry.names: circuit_panels(
            file_stem(featured.entry.label, taken),
            featured,
            models[featured.entry.names.study, featured.entry.names.model],
        )
        for featured in details.featured
    }
    maps = {
        setting: list(
            map_panels([row for row in details.maps if mechanisms.setting_of(row) == setting], taken)
        )
        for setting in dict.fromkeys(map(mechanisms.setting_of, details.maps))
    }
    scores, verdicts = list(score_panels(details)), list(verdict_panels(details))
    curves = [*curve_panels(details.curves), *training_panels(details.training)]
    return Page(details, scores, verdicts, curves, maps, circuits)
