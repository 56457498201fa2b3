"""Plots of one circuit."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PatchCollection
from matplotlib.colors import CenteredNorm
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from circuitkit.report import words
from circuitkit.report.canvas import COLOURS, GREY, INK, Panel, name_rows, panel, shade_bands
from circuitkit.report.details import Featured
from circuitkit.report.summary import Row
from circuitkit.store.statistics import STRONG

MAX_KNOCKOUTS = 12


def circuit_panels(number: int, one: Featured, model: Row) -> Iterator[Panel]:
    entry, main = one.entry, one.entry.main["intervention"]
    knockouts = [row for row in one.main("knockouts") if row["change"] is not None]
    height = min(2 + 0.14 * model["n_layers"], 7)
    plots = [("map", "The circuit", height, partial(_map, one.rows["circuit"][0]["nodes"], knockouts, model))]
    if strongest := [row for row in knockouts if row["node"] != "complement"][:MAX_KNOCKOUTS]:
        title = f"Largest knockouts, {main}"
        plots.append(("knockouts", title, 1 + 0.22 * len(strongest), partial(_knockouts, strongest)))
    if spread := [row for name in entry.scores for row in one.rows["spread"] if row["intervention"] == name]:
        plots.append(("spread", "Examples", 1.1 + 0.3 * len(spread), partial(_spread, spread)))
    if controls := [row for row in entry.controls.values() if row["faithfulness"] is not None]:
        plots.append(("controls", "Controls", 1.3 + 0.3 * len(controls), partial(_controls, controls)))
    for ranking, area in (("signed", "cpr"), ("absolute", "cmd")) if one.rows["curves"] else ():
        points = [row for row in one.rows["curves"] if row["ranking"] == ranking]
        plots.append(
            (
                f"curve-{ranking}",
                f"Ranked by {ranking} score",
                3.1,
                partial(_curve, points, entry.areas, area),
            )
        )
    if len({row["run_id"] for row in one.rows["history"]}) > 1:
        plots.append(("history", "Across runs", 2.6, partial(_history, one.rows["history"])))
    for name, title, height, draw in plots:
        yield panel(f"circuit-{number}-{name}", title, height, draw)


def _map(nodes: list[str], knockouts: list[Row], model: Row, axes: Axes) -> None:
    n_layers, n_heads = model["n_layers"], model["n_heads"]
    changes = {row["node"]: row["change"] for row in knockouts if row["node"] != "complement"}
    scale = ScalarMappable(CenteredNorm(0, max(map(abs, changes.values()), default=0) or 1), "RdBu")
    mlp = n_heads + 0.5

    def cells(places: list[tuple[float, int]], **style: Any) -> None:
        axes.add_collection(
            PatchCollection([Rectangle((x - 0.43, y - 0.43), 0.86, 0.86) for x, y in places], **style)
        )

    def place(name: str) -> tuple[float, int]:
        layer, *head = map(int, re.findall("[0-9]+", name.partition("@")[0]))
        return head[0] if head else mlp, layer

    everything = [(x, y) for x in (*range(n_heads), mlp) for y in range(n_layers)]
    cells(everything, facecolor="#eef0f3", rasterized=len(everything) > 500)
    kept = list(dict.fromkeys(name.partition("@")[0] for name in nodes))
    colours = [scale.cmap(scale.norm(changes[name])) if name in changes else "#7fb2d6" for name in kept]
    cells(list(map(place, kept)), facecolor=colours, edgecolor=INK, linewidth=0.6)
    if placed := [place(name) for name in nodes if "@" in name]:
        xs, ys = zip(*placed, strict=True)
        axes.scatter(xs, ys, s=7, c=INK, edgecolors="white", linewidths=0.4)
    heads = range(0, n_heads - n_heads // 12, math.ceil(n_heads / 12))
    axes.set_xticks([*heads, mlp], [*map(str, heads), "MLP"], size=8)
    axes.set_yticks(range(0, n_layers, math.ceil(n_layers / 16)))
    axes.set(xlim=(-0.6, mlp + 0.6), ylim=(-0.6, n_layers - 0.4), ylabel="layer")
    axes.set_xlabel("head" + " (dot: kept at some positions)" * bool(placed))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if changes:
        axes.figure.colorbar(scale, ax=axes, label="change in F without it", shrink=0.8)


def _knockouts(knockouts: list[Row], axes: Axes) -> None:
    colour = COLOURS[knockouts[0]["intervention"]]
    for y, row in enumerate(knockouts):
        if math.isfinite(row["ci_low"]):
            axes.plot([row["ci_low"], row["ci_high"]], [y, y], color=colour, linewidth=2)
        else:
            axes.axhline(y, color=colour, linestyle="--", linewidth=1)
        axes.plot(row["change"], y, "o", color=colour, markersize=4)
    axes.axvline(0, color=GREY, linewidth=0.8)
    name_rows(axes, [row["node"] for row in knockouts])
    axes.set_xlabel("change in F without the node")


def _spread(spread: list[Row], axes: Axes) -> None:
    for y, row in enumerate(spread):
        colour, (least, low, median, high, most) = COLOURS[row["intervention"]], row["quantiles"]
        axes.plot([least, most], [y, y], color=colour, linewidth=1)
        axes.plot([low, high], [y, y], color=colour, linewidth=8, solid_capstyle="butt")
        axes.plot(median, y, "|", color=INK, markersize=11)
    name_rows(axes, [row["intervention"] for row in spread])
    axes.set_xlabel("each example on the scale of F\n(5%, quartiles, median, 95%)")
    shade_bands(axes)


def _controls(controls: list[Row], axes: Axes) -> None:
    for y, row in enumerate(controls):
        names = ["random", "empty, full", "circuit"] if y == 0 else [None] * 3
        scores = row["random_scores"]
        axes.scatter(
            scores,
            [y] * len(scores),
            s=14,
            c=GREY,
            alpha=0.4,
            lw=0,
            label=names[0],
            rasterized=len(scores) > 300,
        )
        axes.plot(
            [row["empty_score"], row["full_score"]], [y, y], "|", color=INK, markersize=10, label=names[1]
        )
        axes.plot(row["faithfulness"], y, "D", color=COLOURS[row["intervention"]], label=names[2])
    p_values = (f"\np = {row['p_value']:.2g}" if row["p_value"] else "" for row in controls)
    name_rows(axes, [row["intervention"] + p for row, p in zip(controls, p_values, strict=True)])
    axes.set_xlabel("F")
    shade_bands(axes)
    axes.figure.legend(loc="outside lower center", ncols=3)


def _curve(points: list[Row], areas: dict[str, Row], area: str, axes: Axes) -> None:
    for name, row in areas.items():
        own = [point for point in points if point["intervention"] == name]
        shares, heights = [100 * point["share"] for point in own], [point["normalized"] for point in own]
        legend = f"{name}: {area.upper()} {words.number(row[area])}"
        axes.plot(shares, heights, "o-", color=COLOURS[name], markersize=3, label=legend)
    axes.axhline(1, color=GREY, linewidth=0.6, linestyle=":")
    axes.set(xscale="log", xlabel="% of the scored graph", ylabel="F, with the empty circuit at 0")
    axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
    axes.figure.legend(loc="outside lower center", ncols=2)


def _history(history: list[Row], axes: Axes) -> None:
    runs = list(dict.fromkeys(row["run_id"] for row in history))
    for name, colour in COLOURS.items():
        if own := [row for row in history if row["intervention"] == name]:
            x = [runs.index(row["run_id"]) + 1 for row in own]
            axes.plot(x, [row["faithfulness"] for row in own], "o-", color=colour, markersize=3, label=name)
    axes.axhline(STRONG, color=GREY, linewidth=0.6, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(
        ylabel="F",
        xlabel=f"runs from {history[0]['started_at']:%Y-%m-%d} to {history[-1]['started_at']:%Y-%m-%d}",
    )
    axes.figure.legend(loc="outside lower center", ncols=4, columnspacing=1)
