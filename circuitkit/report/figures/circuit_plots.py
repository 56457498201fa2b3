"""Plots of one circuit."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from circuitkit.circuits.names import is_unit
from circuitkit.interventions import in_order
from circuitkit.report.details import Featured
from circuitkit.report.figures.canvas import (
    GREY,
    INK,
    Panel,
    colour_of,
    file_stem,
    label,
    name_rows,
    panel,
    shade_bands,
)
from circuitkit.report.figures.drawing import picture_panel
from circuitkit.report.figures.heat_map import HeatCell, HeatMap
from circuitkit.report.figures.map_plots import pattern_panel
from circuitkit.report.summary import ViewRow
from circuitkit.report.words.judgements import is_kept_or_restored
from circuitkit.report.words.mechanisms import about_scores
from circuitkit.report.words.numbers import change, counted, has_f
from circuitkit.statistics import STRONG

MAX_NODES = 12
KEPT_SHADE = 0.4  # of black
_LINES = "Each line is a 95% interval, over {}."


class CircuitPanels(NamedTuple):
    picture: Panel  # for a file. The page has a drawing of its own.
    whole: list[Panel]
    under: dict[str, list[Panel]]  # by intervention
    audit: list[Panel]
    patterns: list[Panel]

    @property
    def all(self) -> list[Panel]:
        under = (panel for panels in self.under.values() for panel in panels)
        return [self.picture, *self.whole, *under, *self.audit, *self.patterns]


def circuit_panels(stem: str, featured: Featured, model: ViewRow) -> CircuitPanels:
    """Each is named after the circuit, and titled with it."""
    plots, scores = _Plots(stem, featured, model), featured.entry.scores
    return CircuitPanels(
        picture_panel(f"{stem}-graph", label(featured.entry.label), featured.picture, about_scores(featured)),
        list(plots.of_whole()),
        {name: list(plots.of_nodes(name)) for name in scores},
        [one for name in scores for one in plots.of_audit(name)],
        [pattern_panel(stem, head) for head in featured.heads if head["pattern"]],
    )


class _Plots:
    def __init__(self, stem: str, featured: Featured, model: ViewRow) -> None:
        self.stem, self.featured, self.model, self.entry = stem, featured, model, featured.entry

    def _title(self, text: str) -> str:
        return f"{label(self.entry.label)}\n{text}"

    def _panel(
        self, name: str, title: str, height: float, draw: Callable[[Axes], None], caption: str
    ) -> Panel:
        return panel(f"{self.stem}-{name}", self._title(title), height, draw, caption)

    def _rows(
        self, name: str, title: str, rows: list[ViewRow], columns: tuple[str, str], meaning: str
    ) -> Iterator[Panel]:
        """Plot a point with its interval for each row. `columns` has those of its name and its value."""
        if rows:
            how = rows[0]["intervention"]
            caption = _LINES.format(counted(self.entry.scores[how]["n_examples"], "example"))
            draw = partial(_intervals, rows, *columns, meaning)
            caption = caption if columns[0] == "node" else "Each line is a 95% interval."
            yield self._panel(f"{name}-{how}", f"{title}, {how}", 1 + 0.22 * len(rows), draw, caption)

    def _changes(self, intervention: str, view: str) -> list[ViewRow]:
        rows = (
            self.featured.under(intervention, view) if self.entry.scores[intervention]["meaningful"] else []
        )
        return [row for row in rows if row["node"] != "complement"]

    def _effects(self, intervention: str) -> dict[str, tuple[float, str]]:
        """Return how much each head and MLP helps the behaviour, and the measurement that says so."""
        sign, effects = 1 if is_kept_or_restored(intervention) else -1, {}
        for view, side, verb in (("additions", 1, "Putting back"), ("knockouts", -1, "Removing")):
            for row in self._changes(intervention, view):
                if not is_unit(row["node"]) and row["node"] != "input":
                    effects[row["node"]] = (
                        sign * side * row["change"],
                        f"{verb} {row['node']} changes F by {change(row)}.",
                    )
        return effects

    def of_nodes(self, intervention: str) -> Iterator[Panel]:
        if effects := self._effects(intervention):
            largest = max(
                abs(value) for name in self.entry.scores for value, _ in self._effects(name).values()
            )
            yield self._node_map(effects, largest).panel(
                f"{self.stem}-map-{intervention}",
                self._title(f"Each node's effect, {intervention}"),
                "A node of the circuit is removed, and any other is put back. This circuit's maps share "
                "one scale.",
            )
        for view, title, meaning in (
            ("additions", "Best nodes to put back", "change in F with the node"),
            ("knockouts", "Nodes that matter most", "change in F without the node"),
        ):
            yield from self._rows(
                view, title, self._changes(intervention, view)[:MAX_NODES], ("node", "change"), meaning
            )

    def _node_map(self, effects: dict[str, tuple[float, str]], largest: float | None) -> HeatMap:
        n_layers, n_heads, cells = self.model["n_layers"], self.model["n_heads"], {}
        kept = {name.partition("@")[0]: "@" in name for name in self.featured.nodes if not is_unit(name)}
        for node in (kept.keys() | effects.keys()) - {"input"}:
            layer, *head = map(int, re.findall("[0-9]+", node))
            value, text = effects.get(node, (math.nan if effects else KEPT_SHADE, f"{node} is kept."))
            place = n_layers - 1 - layer, head[0] if head else n_heads
            cells[place] = HeatCell(value, text, node in kept, kept.get(node, False))
        x_label = "head (outlined: kept" + "; dot: at some positions" * any(kept.values()) + ")"
        rows, columns = list(map(str, reversed(range(n_layers)))), [*map(str, range(n_heads)), "MLP"]
        meaning = "effect on F: above 0 the node helps" * bool(effects)
        return HeatMap(rows, columns, dict(sorted(cells.items())), x_label, "layer", meaning, largest)

    def of_audit(self, intervention: str) -> Iterator[Panel]:
        rows = [
            row
            for row in self.entry.audit.get(intervention, ())
            if row["detail"] and row["ci_low"] is not None
        ]
        for name, title, tests, meaning in (
            ("completeness", "Without each set of nodes", ("completeness",), "gap in F, circuit to model"),
            ("transfer", "On other tasks", ("robustness", "generalization"), "F there, divided by F here"),
        ):
            yield from self._rows(
                name, title, [row for row in rows if row["test"] in tests], ("detail", "score"), meaning
            )

    def of_whole(self) -> Iterator[Panel]:
        featured, entry = self.featured, self.entry
        if spread := [row for name in entry.scores for row in featured.under(name, "spread")]:
            caption = (
                "The bar holds the middle half of the examples, the line 90% of them, and the tick is the "
                "median."
            )
            yield self._panel(
                "spread", "How the examples differ", 1 + 0.3 * len(spread), partial(_spread, spread), caption
            )
        for column in dict.fromkeys(row["name"] for row in featured.rows["by_column"]):
            found = [row for row in featured.rows["by_column"] if row["name"] == column]
            if 2 * sum(map(has_f, found)) >= len(found):  # else its values have too few examples each
                name, height = (
                    f"by-{file_stem(column, set())}",
                    1.3 + len(found) * (0.08 + 0.12 / len(entry.scores)),
                )
                caption = _LINES.format("the number of examples in brackets")
                yield self._panel(
                    name, f"F by {label(column, 30)}", height, partial(_by_value, found), caption
                )
        if controls := [row for name, row in entry.controls.items() if entry.scores[name]["meaningful"]]:
            caption = "Counting this circuit among the random ones, p is the share that do at least as well."
            yield self._panel(
                "controls",
                "Beside random circuits",
                1.3 + 0.3 * len(controls),
                partial(_controls, controls),
                caption,
            )
        caption = "The dotted line is where F starts to be called strong."
        if len({row["run_id"] for row in featured.rows["history"]}) > 1:
            yield self._panel(
                "history", "F over time", 2.6, partial(_history, featured.rows["history"]), caption
            )
        if len({row["other"] for row in featured.rows["models"]}) > 1:
            yield self._panel(
                "models",
                "F over models and checkpoints",
                3,
                partial(_models, featured.rows["models"]),
                caption,
            )
        if not any(map(is_unit, featured.nodes)):
            yield self._node_map({}, None).panel(f"{self.stem}-map", self._title("Its nodes in the model"))


def _intervals(rows: list[ViewRow], name: str, value: str, meaning: str, axes: Axes) -> None:
    colour = colour_of(rows[0]["intervention"])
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
        own = [row for row in rows if row["intervention"] == name and has_f(row)]
        ys = [values.index(row["value"]) + 0.7 * ((number + 0.5) / len(names) - 0.5) for row in own]
        axes.plot(
            [row["faithfulness"] for row in own], ys, "o", color=colour_of(name), markersize=3, label=name
        )
        axes.hlines(
            ys, [row["ci_low"] for row in own], [row["ci_high"] for row in own], colour_of(name), linewidth=1
        )
    counts = {row["value"]: row["n_examples"] for row in rows}
    name_rows(axes, [f"{label(value, 16)} ({counts[value]})" for value in values])
    low, high = axes.get_xlim()
    points = [row["faithfulness"] for row in rows if has_f(row)]
    axes.set(xlabel="F", xlim=(max(low, min([0, *points]) - 0.5), min(high, max([1, *points]) + 0.5)))
    shade_bands(axes)
    axes.figure.legend(loc="outside lower center", ncols=3, columnspacing=0.5, handletextpad=0)


def _spread(spread: list[ViewRow], axes: Axes) -> None:
    for y, row in enumerate(spread):
        colour, (least, low, median, high, most) = colour_of(row["intervention"]), row["quantiles"]
        axes.plot([least, most], [y, y], color=colour, linewidth=1)
        axes.plot([low, high], [y, y], color=colour, linewidth=8, solid_capstyle="butt")
        axes.plot(median, y, "|", color=INK, markersize=11)
    name_rows(axes, [row["intervention"] for row in spread])
    axes.set_xlabel("each example's value, on the scale of F")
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
        axes.plot(row["faithfulness"], y, "D", color=colour_of(row["intervention"]), label=names[2])
    p_values = (f"\np = {row['p_value']:.2g}" if row["p_value"] else "" for row in controls)
    name_rows(axes, [row["intervention"] + p for row, p in zip(controls, p_values, strict=True)])
    axes.set_xlabel("F")
    shade_bands(axes)
    axes.figure.legend(loc="outside lower center", ncols=3)


def _over(rows: list[ViewRow], x: Callable[[ViewRow], Any], axes: Axes, joined: bool = True) -> None:
    for name in in_order(row["intervention"] for row in rows):
        own = [row for row in rows if row["intervention"] == name]
        xs, colour = list(map(x, own)), colour_of(name)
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
