"""Figures: each can be drawn as SVG for the page, and as PDF or PNG for a paper."""

import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from circuitkit.interventions import INTERVENTIONS
from circuitkit.report.paths import without_folders
from circuitkit.statistics import MODERATE, STRONG

WIDTH = 4.4  # inches, which is narrow enough to read on a phone
INK, GREY, PAPER = "#1c2430", "#66707d", "#ffffff"
HELPS, HURTS = "#40309a", "#b3261e"  # of a node or an edge, in every figure. No intervention has either.
STRONG_SHADE, MODERATE_SHADE = "#dff2e4", "#fdf3d7"
# Each has a variable of this name in page.css, which a dark theme changes.
THEMED = {INK: "ink", GREY: "grey", PAPER: "paper", HELPS: "helps", HURTS: "hurts"}
THEMED |= {STRONG_SHADE: "strong-shade", MODERATE_SHADE: "moderate-shade"}
TONES = {"helps": HELPS, "hurts": HURTS, "unscored": GREY, "background": GREY}
EFFECTS = LinearSegmentedColormap.from_list("effects", [HURTS, "#f7f7f7", HELPS]).with_extremes(bad="#d9dde3")
MARKERS = "osD^vPX*"  # tell circuits apart, since colour is for interventions
_STYLE = {
    **{"svg.fonttype": "none", "pdf.fonttype": 42, "text.parse_math": False, "text.usetex": False},
    **{"font.size": 9, "axes.titlesize": 9, "axes.titlelocation": "left"},
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": GREY},
    **{"legend.frameon": False, "legend.fontsize": 8, "figure.titlesize": 10, "figure.titleweight": "bold"},
}
_UNDATED = {
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
    "pdf": {"CreationDate": None},
    "png": {},
}


@dataclass(frozen=True)
class Panel:
    name: str  # its file's stem
    title: str
    render: Callable[[str], bytes]  # takes svg, pdf or png
    caption: str = ""  # how to read it, for the page
    cells: list[list[str]] | None = None  # of a heat map: what each one shows, from the top row down

    @cached_property
    def svg(self) -> str:
        svg = self.render("svg").decode()
        return svg[svg.index("<svg") :]


def colour_of(intervention: str) -> str:
    return INTERVENTIONS[intervention].colour


def panel(name: str, title: str, height: float, draw: Callable[[Axes], None], caption: str = "") -> Panel:
    def figure() -> Figure:
        drawn = Figure(figsize=(WIDTH, height + 0.17 * title.count("\n")), layout="constrained")
        drawn.suptitle(title, x=0.01, ha="left")
        draw(drawn.subplots())
        return drawn

    return Panel(name, title.replace("\n", ": "), partial(render, name, figure), caption)


class _SteadyLayout(ConstrainedLayoutEngine):
    """The solver's last digits vary from call to call, and `verify` compares pages byte for byte."""

    def execute(self, fig: Figure) -> None:
        super().execute(fig)
        for axes in (axes for axes in fig.axes if axes.get_in_layout()):
            left, bottom, width, height = (round(x, 5) for x in axes.get_position(original=True).bounds)
            axes.set_position((left, bottom, width, height))
            axes.set_in_layout(True)


def render(name: str, figure: Callable[[], Figure], format: str) -> bytes:
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": name}), warnings.catch_warnings():  # type: ignore[arg-type]
        if format == "svg":
            warnings.filterwarnings("ignore", "Glyph")  # the viewer draws the text, with its own fonts
        dpi = 150 if format == "svg" else 300
        if isinstance(layout := (drawn := figure()).get_layout_engine(), ConstrainedLayoutEngine):
            drawn.set_layout_engine(_SteadyLayout(**layout.get()))
        drawn.savefig(output := io.BytesIO(), format=format, dpi=dpi, metadata=_UNDATED[format])
    return output.getvalue()


def shade_bands(axes: Axes, has_bands: bool = True) -> None:
    """Shade the bands behind an x axis of F, which is widened to show 0 to 1."""
    low, high = axes.get_xlim()
    low, high = min(low, -0.05), max(high, 1.1)
    if has_bands:
        axes.axvspan(MODERATE, STRONG, color=MODERATE_SHADE, zorder=0, linewidth=0)
        axes.axvspan(STRONG, high, color=STRONG_SHADE, zorder=0, linewidth=0)
    for mark in (0, 1):
        axes.axvline(mark, color=GREY, linewidth=0.6, linestyle=":", zorder=1)
    axes.set_xlim(low, high)


def name_rows(axes: Axes, names: list[str]) -> None:
    """Row i is at y = i, the first on top."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def label(text: str, limit: int = 44) -> str:
    """Return a user's name, on one line and short enough for a panel. The table has it whole."""
    text = "".join(character if character.isprintable() else " " for character in without_folders(text))
    return text if len(text) <= limit else f"{text[: limit // 2 - 1]}\u2026{text[-(limit // 2) :]}"


def file_stem(text: str, taken: set[str]) -> str:
    """Return a user's name as part of a file's, unlike any in `taken`, to which it is added."""
    first = stem = re.sub(r"[^\w.]+", "-", without_folders(text)).strip("-.")[:50] or "circuit"
    number = 1
    while stem.casefold() in taken:
        stem = f"{first}-{(number := number + 1)}"
    taken.add(stem.casefold())
    return stem
