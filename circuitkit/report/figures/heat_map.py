"""A grid of coloured cells, each of which says on the page what it shows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.patches import Rectangle

from circuitkit.report.figures.canvas import EFFECTS, Panel, panel

MOST_COLUMNS, MOST_ROWS = 21, 40  # that have room for a label
DARK, LIGHT = "#111111", "#fefefe"  # for marks on the cells, which are the same in a dark theme


class HeatCell(NamedTuple):
    value: float
    text: str  # what a reader is told on pointing at it
    is_outlined: bool = False
    has_dot: bool = False


@dataclass(frozen=True)
class HeatMap:
    rows: Sequence[str]  # their labels, from the top down
    columns: Sequence[str]
    cells: Mapping[tuple[int, int], HeatCell]  # by row and column
    x_label: str
    y_label: str
    meaning: str  # of the colours. With none, there is no colour bar.
    largest: float | None  # the end of a scale about 0. With none, the scale is from 0 to 1.

    def panel(self, name: str, title: str, caption: str = "") -> Panel:
        height = min(1.7 + 0.15 * len(self.rows), 8) + 0.07 * max(map(len, self.columns)) * self._is_upright
        texts = [
            [self.cells[y, x].text if (y, x) in self.cells else "" for x in range(len(self.columns))]
            for y in range(len(self.rows))
        ]
        return replace(panel(name, title, height, self._draw, caption), cells=texts)

    @property
    def _is_upright(self) -> bool:
        """Say whether the columns' labels must be turned to fit."""
        return sum(len(name) + 1 for name in self.columns) > 36

    def _draw(self, axes: Axes) -> None:
        grid = numpy.full((len(self.rows), len(self.columns)), numpy.nan)
        for place, cell in self.cells.items():
            grid[place] = cell.value
        colours, scale = (
            ("Greys", Normalize(0, 1))
            if self.largest is None
            else (EFFECTS, CenteredNorm(0, self.largest or 1))
        )
        image = axes.imshow(grid, colours, scale, aspect="auto", interpolation="none")
        axes.patch.set_gid("cells")  # the page finds the cell under the pointer by this
        outlined = [
            Rectangle((x - 0.42, y - 0.42), 0.84, 0.84)
            for (y, x), cell in self.cells.items()
            if cell.is_outlined
        ]
        axes.add_collection(
            PatchCollection(outlined, facecolor="none", edgecolor=DARK, rasterized=len(outlined) > 500)
        )
        if dotted := [(x, y) for (y, x), cell in self.cells.items() if cell.has_dot]:
            xs, ys = zip(*dotted, strict=True)
            axes.scatter(xs, ys, s=7, c=DARK, edgecolors=LIGHT, linewidths=0.4)
        _ticks(axes.set_xticks, self.columns, MOST_COLUMNS, rotation=90 * self._is_upright)
        _ticks(axes.set_yticks, self.rows, MOST_ROWS)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        if self.meaning:
            bar = axes.figure.colorbar(image, ax=axes, location="top", aspect=35, pad=0.02)
            bar.ax.tick_params(labelsize=8)
            bar.ax.locator_params(nbins=6)
            bar.set_label(self.meaning, size=8)


def _ticks(set_ticks: Callable[..., object], names: Sequence[str], most: int, **style: object) -> None:
    """Set as many ticks as have room, the last among them."""
    places = range(len(names) - 1, -1, -math.ceil(len(names) / most))[::-1]
    set_ticks(places, [names[place] for place in places], size=8, **style)
