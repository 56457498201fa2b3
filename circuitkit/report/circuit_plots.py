"""Plots of one circuit."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PatchCollection
from matplotlib.colors import CenteredNorm
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.patches import Rectangle

from circuitkit.circuits.names import is_unit
from circuitkit.interventions import NOISING, in_order
from circuitkit.report import drawing, words
from circuitkit.report.canvas import (
    COLOURS,
    EFFECTS,
    GREY,
    INK,
    Panel,
    file_stem,
    label,
    name_rows,
    panel,
    shade_bands,
)
from circuitkit.report.details import Featured
from circuitkit.report.map_plots import pattern_panels
from circuitkit.report.picture import Picture
from circuitkit.report.summary import ViewRow
from circuitkit.statistics import STRONG

MAX_NODES = 12


class CircuitPanels(NamedTuple):
    whole: list[Panel]
    under: dict[str, list[Panel]]  # by intervention
    audit: list[Panel]
    patterns: list[Panel]

    @property
    def all(self) -> list[Panel]:
        return [
            *self.whole,
            *(panel for panels in self.under.values() for panel in panels),
            *self.audit,
            *self.patterns,
        ]


def circuit_panels(stem: str, featured: Featured, model: ViewRow) -> CircuitPanels:
    """Each is named after the circuit, and titled with it."""
    entry, nodes = featured.entry, featured.nodes
    panels = CircuitPanels([], {name: [] for name in entry.scores}, [], [])

    def add(to: list[Panel], name: str, title: str, height: float, draw: Any, wide: bool = False) -> None:
        to.append(panel(f"{stem}-{name}", f"{label(entry.label)}\n{title}", height, draw, wide=wide))

    def add_map(to: list[Panel], name: str, title: str, changes: dict[str, float]) -> None:
        height = min(2 + 0.14 * model["n_layers"], 9)
        add(to, name, title, height, partial(_map, nodes, changes, model), model["n_heads"] > 16)

    def add_rows(
        to: list[Panel], name: str, title: str, found: list[ViewRow], name_from: str, value: str, meaning: str
    ) -> None:
        if found:
            add(to, name, title, 1 + 0.22 * len(found), partial(_intervals, found, name_from, value, meaning))

    for name, under in panels.under.items():
        knockouts = [row for row in featured.under(name, "knockouts") if row["node"] != "complement"]
        additions = featured.under(name, "additions") if entry.scores[name]["meaningful"] else []
        knockouts = knockouts if entry.scores[name]["meaningful"] else []
        if knockouts or additions:
            sign = -1 if name == NOISING.name else 1  # there a node that matters lowers F
            helps = {row["node"]: sign * row["change"] for row in additions}
            helps |= {row["node"]: -sign * row["change"] for row in knockouts}
            if helps := {node: change for node, change in helps.items() if not is_unit(node)}:
                add_map(under, f"map-{name}", f"Each node's effect, {name}", helps)
        add_rows(
            under,
            f"additions-{name}",
            f"Best additions, {name}",
            additions[:MAX_NODES],
            "node",
            "change",
            "change in F with the node",
        )
        add_rows(
            under,
            f"knockouts-{name}",
            f"Largest knockouts, {name}",
            knockouts[:MAX_NODES],
            "node",
            "change",
            "change in F without the node",
        )
        groups = [
            r
            for r in entry.audit.get(name, ())
            if r["test"] == "completeness" and r["detail"] and r["score"] is not None
        ]
        add_rows(
            panels.audit,
            f"completeness-{name}",
            f"Completeness, {name}",
            groups,
            "detail",
            "score",
            "gap in F, circuit to model",
        )
        others = [
            r
            for r in entry.audit.get(name, ())
            if r["test"] in ("robustness", "generalization") and r["detail"] and r["ci_low"] is not None
        ]
        add_rows(
            panels.audit,
            f"transfer-{name}",
            f"On other tasks, {name}",
            others,
            "detail",
            "score",
            "F there over F here",
        )
    add_map(panels.whole, "map", "Its nodes", {})
    if spread := [row for name in entry.scores for row in featured.under(name, "spread")]:
        add(panels.whole, "spread", "Examples", 1.1 + 0.3 * len(spread), partial(_spread, spread))
    for column in dict.fromkeys(row["name"] for row in featured.rows["by_column"]):
        found = [row for row in featured.rows["by_column"] if row["name"] == column]
        if 2 * sum(words.has_f(row) for row in found) < len(found):
            continue  # its values have too few examples each
        height = 1.3 + len(found) * (0.08 + 0.12 / len(entry.scores))
        add(
            panels.whole,
            f"by-{file_stem(column, set())}",
            f"F by {label(column, 30)}",
            height,
            partial(_by_value, found),
        )
    if controls := [row for name, row in entry.controls.items() if entry.scores[name]["meaningful"]]:
        add(panels.whole, "controls", "Controls", 1.3 + 0.3 * len(controls), partial(_controls, controls))
    if len({row["run_id"] for row in featured.rows["history"]}) > 1:
        add(panels.whole, "history", "F over time", 2.6, partial(_history, featured.rows["history"]))
    if len({row["other"] for row in featured.rows["models"]}) > 1:
        add(
            panels.whole,
            "models",
            "F over models and checkpoints",
            3,
            partial(_models, featured.rows["models"]),
        )
    picture = Picture.of(featured.graph)
    panels.whole.append(drawing.picture_panel(f"{stem}-graph", label(entry.label), picture))
    if patterns := [head for head in featured.heads if head["pattern"]]:
        panels.patterns.extend(pattern_panels(stem, patterns))
    return panels


def _map(nodes: list[str], changes: dict[str, float], model: ViewRow, axes: Axes) -> None:
    n_layers, n_heads = model["n_layers"], model["n_heads"]
    nodes = [name for name in nodes if not is_unit(name)]
    scale = ScalarMappable(CenteredNorm(0, max(map(abs, changes.values()), default=0) or 1), EFFECTS)
    shades = dict(zip(changes, scale.to_rgba(numpy.array([*changes.values()])), strict=True))
    mlp = n_heads + 0.7

    def cells(places: list[tuple[float, int]], **style: Any) -> None:
        axes.add_collection(
            PatchCollection([Rectangle((x - 0.43, y - 0.43), 0.86, 0.86) for x, y in places], **style)
        )

    def place(name: str) -> tuple[float, int]:
        layer, *head = map(int, re.findall("[0-9]+", name.partition("@")[0]))
        return head[0] if head else mlp, layer

    everything = [(x, y) for x in (*range(n_heads), mlp) for y in range(n_layers)]
    cells(everything, facecolor="#eef0f3", rasterized=len(everything) > 500)
    kept = list(dict.fromkeys(name.partition("@")[0] for name in nodes if name != "input"))
    if others := [name for name in changes if name not in (*kept, "input")]:
        cells(list(map(place, others)), facecolor=[shades[name] for name in others])
    colours = [shades.get(name, "#b8bfc9") for name in kept]
    cells(list(map(place, kept)), facecolor=colours, edgecolor=INK, linewidth=1)
    if placed := [place(name) for name in nodes if "@" in name]:
        xs, ys = zip(*placed, strict=True)
        axes.scatter(xs, ys, s=7, c=INK, edgecolors="white", linewidths=0.4)
    axes.set_xticks(
        [*range(n_heads), mlp], [*map(str, range(n_heads)), "MLP"], size=7 if n_heads <= 32 else 5
    )
    axes.set_yticks(range(n_layers), map(str, range(n_layers)), size=7)
    axes.set(xlim=(-0.6, mlp + 0.6), ylim=(-0.6, n_layers - 0.4), ylabel="layer")
    axes.set_xlabel(
        "head (outlined: in the circuit" + "; dot: at some positions" * bool(placed) + ")", size=8
    )
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if changes:
        axes.figure.colorbar(scale, ax=axes, label="effect on F: helps above 0, hurts below", shrink=0.8)


def _intervals(rows: list[ViewRow], name: str, value: str, meaning: str, axes: Axes) -> None:
    colour = COLOURS[rows[0]["intervention"]]
    for y, row in enumerate(rows):
        if math.isfinite(row["ci_low"] + row["ci_high"]):
            axes.plot([row["ci_low"], row["ci_high"]], [y, y], color=colour, linewidth=2)
        else:
            axes.axhline(y, color=colour, linestyle="--", linewidth=1)
        axes.plot(row[value], y, "o", color=colour, markersize=4)
    axes.axvline(0, color=GREY, linewidth=0.8)
    name_rows(axes, [label(row[name], 24) for row in rows])
    axes.set_xlabel(meaning)
    axes.locator_params("x", nbins=5)


def _by_value(rows: list[ViewRow], axes: Axes) -> None:
    """A value on whose examples F means nothing has no point."""
    values, names = (
        list(dict.fromkeys(row["value"] for row in rows)),
        in_order(row["intervention"] for row in rows),
    )
    for number, name in enumerate(names):
        own = [row for row in rows if row["intervention"] == name and words.has_f(row)]
        ys = [values.index(row["value"]) + 0.7 * ((number + 0.5) / len(names) - 0.5) for row in own]
        axes.plot(
            [row["faithfulness"] for row in own], ys, "o", color=COLOURS[name], markersize=3, label=name
        )
        axes.hlines(
            ys, [row["ci_low"] for row in own], [row["ci_high"] for row in own], COLOURS[name], linewidth=1
        )
    counts = {row["value"]: row["n_examples"] for row in rows}
    name_rows(axes, [f"{label(value, 16)} ({counts[value]})" for value in values])
    low, high = axes.get_xlim()
    points = [row["faithfulness"] for row in rows if words.has_f(row)]
    axes.set(xlabel="F", xlim=(max(low, min([0, *points]) - 0.5), min(high, max([1, *points]) + 0.5)))
    shade_bands(axes)
    axes.figure.legend(loc="outside lower center", ncols=3, columnspacing=0.5, handletextpad=0)


def _spread(spread: list[ViewRow], axes: Axes) -> None:
    for y, row in enumerate(spread):
        colour, (least, low, median, high, most) = COLOURS[row["intervention"]], row["quantiles"]
        axes.plot([least, most], [y, y], color=colour, linewidth=1)
        axes.plot([low, high], [y, y], color=colour, linewidth=8, solid_capstyle="butt")
        axes.plot(median, y, "|", color=INK, markersize=11)
    name_rows(axes, [row["intervention"] for row in spread])
    axes.set_xlabel("each example on the scale of F\n(5%, quartiles, median, 95%)")
    shade_bands(axes)


def _controls(controls: list[ViewRow], axes: Axes) -> None:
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


def _over(rows: list[ViewRow], x: Callable[[ViewRow], Any], axes: Axes, joined: bool = True) -> None:
    for name in in_order(row["intervention"] for row in rows):
        own = [row for row in rows if row["intervention"] == name]
        xs, colour = list(map(x, own)), COLOURS[name]
        lows, highs = [row["ci_low"] for row in own], [row["ci_high"] for row in own]
        style = "o-" if joined else "o"
        axes.plot(xs, [row["faithfulness"] for row in own], style, color=colour, markersize=3, label=name)
        if joined:
            axes.fill_between(xs, lows, highs, color=colour, alpha=0.15, lw=0)
        else:
            axes.vlines(xs, lows, highs, colour, linewidth=1)
    axes.axhline(STRONG, color=GREY, linewidth=0.6, linestyle=":")
    axes.set_ylabel("F")
    axes.figure.legend(loc="outside lower center", ncols=3, columnspacing=1)


def _history(history: list[ViewRow], axes: Axes) -> None:
    _over(history, lambda row: row["started_at"], axes)
    axes.xaxis.set_major_locator(ticks := AutoDateLocator(maxticks=7))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(ticks))
    counts = sorted({row["n_examples"] for row in history})
    axes.set_xlabel("UTC" + f"; over {counts[0]} to {counts[-1]} examples" * (len(counts) > 1), loc="left")


def _models(scores: list[ViewRow], axes: Axes) -> None:
    """Plot the models in the study's order. Checkpoints of one model are named by their revisions."""
    models = list(dict.fromkeys(row["other"] for row in scores))
    one_model = len({name.partition("@")[0] for name in models}) == 1
    is_one_circuit = one_model and not any(row["found"] for row in scores)
    _over(scores, lambda row: models.index(row["other"]), axes, joined=is_one_circuit)
    axes.set_xlim(-0.5, len(models) - 0.5)
    names = [label(name.rpartition("@" if one_model else "/")[2], 20) for name in models]
    axes.set_xticks(range(len(models)), names, rotation=30, ha="right", size=8)
