"""Plots as SVG panels, each narrow enough to read on a phone."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitkit.interventions import INTERVENTIONS
from circuitkit.store.statistics import MODERATE, STRONG

WIDTH = 4.4  # inches
COLOURS = {name: one.colour for name, one in INTERVENTIONS.items()}
INK, GREY = "#1c2430", "#66707d"


@dataclass(frozen=True)
class Panel:
    name: str  # its file's stem: never a user's text
    title: str
    svg: str


def panel(name: str, title: str, height: float, draw: Callable[[Axes], None]) -> Panel:
    style = {
        **{"svg.fonttype": "none", "svg.hashsalt": name, "text.parse_math": False, "text.usetex": False},
        **{"font.size": 9, "axes.titlesize": 10, "axes.titleweight": "bold", "axes.titlelocation": "left"},
        **{"axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": GREY, "text.color": INK},
        **{"legend.frameon": False, "legend.fontsize": 8},
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the viewer draws the text, with its own fonts
        figure = Figure(figsize=(WIDTH, height), layout="constrained")
        axes = figure.subplots()
        axes.set_title(title)
        draw(axes)
        output = io.StringIO()
        figure.savefig(
            output, format="svg", dpi=150, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = output.getvalue()
    return Panel(name, title, svg[svg.index("<svg") :])


def shade_bands(axes: Axes) -> None:
    """Behind an x axis of F, which is widened to show 0 to 1."""
    low, high = axes.get_xlim()
    low, high = min(low, -0.05), max(high, 1.1)
    axes.axvspan(MODERATE, STRONG, color="#fdf3d7", zorder=0, linewidth=0)
    axes.axvspan(STRONG, high, color="#dff2e4", zorder=0, linewidth=0)
    for mark in (0, 1):
        axes.axvline(mark, color=GREY, linewidth=0.6, linestyle=":", zorder=1)
    axes.set_xlim(low, high)


def name_rows(axes: Axes, names: list[str]) -> None:
    """Row i is at y = i, the first on top."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def label(text: str, limit: int = 58) -> str:
    """A user's name, on one line and short enough for a panel. The table has it whole."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= limit else f"{text[: limit // 2 - 1]}\u2026{text[-(limit // 2) :]}"
