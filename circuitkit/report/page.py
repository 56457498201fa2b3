"""The report as one HTML page, which has no script and loads nothing."""

from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from circuitkit.report import methods, words
from circuitkit.report.canvas import Panel
from circuitkit.report.circuit_plots import circuit_panels
from circuitkit.report.details import Details
from circuitkit.report.overview_plots import score_panels, verdict_panels


@dataclass(frozen=True)
class Page:
    details: Details
    scores: list[Panel]
    verdicts: list[Panel]
    circuits: list[list[Panel]]  # for each featured circuit

    @property
    def panels(self) -> list[Panel]:
        return [*self.scores, *self.verdicts, *(panel for panels in self.circuits for panel in panels)]

    def html(self, whole: bool) -> str:
        """A whole document, or the part that a notebook embeds."""
        details = self.details
        runs = {run["study"]: run for run in details.summary.runs}
        paragraphs = [methods.paragraph(runs[choices["study"]], choices) for choices in details.choices]
        loader = FileSystemLoader(Path(__file__).parent)
        environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        return environment.get_template("page.html").render(
            page=self, summary=details.summary, methods=paragraphs, words=words, whole=whole
        )


def draw(details: Details) -> Page:
    models = {
        (run["study"], model["model"]): model for run in details.summary.runs for model in run["models"]
    }
    circuits = [
        list(circuit_panels(number, one, models[one.entry.names[0], one.entry.names[1]]))
        for number, one in enumerate(details.featured, 1)
    ]
    return Page(details, list(score_panels(details)), list(verdict_panels(details)), circuits)
