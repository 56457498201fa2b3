"""A circuit's picture, for a file or a paper."""

import textwrap
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path

from circuitkit.report.figures.canvas import GREY, INK, TONES, Panel, render
from circuitkit.report.graphs.layout import BOX_HEIGHT, FONT_SIZE, MARGIN, Curve, Layout, Point, lay_out
from circuitkit.report.graphs.picture import Picture
from circuitkit.report.graphs.scene import DASHES, Scene, first_count, foldings, scene
from circuitkit.report.paths import without_folders

POINTS_A_PIXEL = 0.7
TITLE_HEIGHT, LINE_HEIGHT, LETTER = 26, 16, 6.6  # pixels


def picture_panel(name: str, title: str, picture: Picture, about_scores: str = "") -> Panel:
    return Panel(name, title, partial(render, name, partial(_figure, title, picture, about_scores)))


def _figure(title: str, picture: Picture, about_scores: str) -> Figure:
    shown = scene(picture, first_count(picture), next(iter(foldings(picture).values())))
    layout = lay_out(shown)
    width = max(layout.width, 9 * len(title))
    caption = textwrap.wrap(
        without_folders(f"{shown.caption} {layout.warning} {about_scores}"), int(width / LETTER)
    )
    bottom = layout.height + LINE_HEIGHT * len(caption) + MARGIN
    figure = Figure(figsize=(width * POINTS_A_PIXEL / 72, (TITLE_HEIGHT + bottom) * POINTS_A_PIXEL / 72))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(bottom, -TITLE_HEIGHT))
    axes.set_axis_off()
    axes.text(MARGIN, -TITLE_HEIGHT / 2, title, size=10, weight="bold", va="center")
    axes.text(MARGIN, layout.height, "\n".join(caption), size=8, color=GREY, va="top")
    _draw(axes, shown, layout)
    return figure


def _draw(axes: Axes, shown: Scene, layout: Layout) -> None:
    font = {
        "size": FONT_SIZE * POINTS_A_PIXEL,
        "family": "monospace",
        "ha": "center",
        "va": "center_baseline",
    }
    for number, (arrow, curve) in enumerate(zip(shown.arrows, layout.curves, strict=True)):
        _arrow(axes, curve, arrow.tone, arrow.input, f"edge-{number}")
    for box, frame in zip(shown.boxes, layout.frames, strict=True):
        _box(axes, frame.corner, frame.width, BOX_HEIGHT, box.tone)
        axes.text(
            frame.x,
            frame.y,
            without_folders(frame.label),
            font,
            color=GREY if box.tone == "background" else INK,
        )
    for heading in layout.headings:
        axes.text(heading.x, heading.y, heading.label, font, weight="bold")
    for entry, (x, y) in zip(shown.key, layout.key, strict=True):
        if entry.is_box:
            _box(axes, (x, y - 6), 30, 12, entry.tone)
        else:
            _arrow(axes, Curve.sample(x, y), entry.tone, entry.input)
        axes.text(x + 38, y, entry.text, size=8, va="center_baseline")


def _arrow(axes: Axes, curve: Curve, tone: str, input: str, name: str | None = None) -> None:
    path = Path(curve.points, [Path.MOVETO, *[Path.CURVE4] * (len(curve.points) - 1)])
    dashes = (0, [length / curve.width for length in DASHES[input]]) if input in DASHES else "-"
    width = curve.width * POINTS_A_PIXEL
    axes.add_artist(
        PathPatch(path, fill=False, color=TONES[tone], linewidth=width, linestyle=dashes, gid=name)
    )
    axes.add_artist(Polygon(curve.head, color=TONES[tone], linewidth=0))


def _box(axes: Axes, corner: Point, width: float, height: float, tone: str) -> None:
    colour, style = INK if tone == "unscored" else TONES[tone], "round,pad=0,rounding_size=4"
    outline = FancyBboxPatch(corner, width, height, style, fill=False, edgecolor=colour)
    outline.set(
        linewidth=1.4 if tone in ("helps", "hurts") else 0.7, linestyle=":" if tone == "background" else "-"
    )
    axes.add_artist(outline)
