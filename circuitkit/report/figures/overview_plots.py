"""Plots of all the circuits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, groupby
from typing import NamedTuple

from matplotlib.axes import Axes

from circuitkit.interventions import is_splice
from circuitkit.report.details import Details
from circuitkit.report.figures.canvas import (
    GREY,
    INK,
    MARKERS,
    STRONG_SHADE,
    Panel,
    colour_of,
    file_stem,
    label,
    name_rows,
    panel,
    shade_bands,
)
from circuitkit.report.summary import ScoredCircuit, ViewRow, names_of
from circuitkit.report.words import judgements
from circuitkit.report.words.numbers import HIGH, MIDDLING, number
from circuitkit.statistics import STRONG

_SHADES = f"Lines are 95% intervals. Green is strong, from {HIGH}, and yellow is moderate, from {MIDDLING}."
_CURVES = (
    "Each point keeps the best-scored share of the graph. CPR is the area under the curve, and higher is "
    "better. CMD is the area between the curve and 1, and lower is better."
)
MOST_IN_ONE = 16  # scores in one figure. With more, each intervention has its own.
MAX_ROWS = 12
_CORNERS = {
    "faithful": (1, 1),
    "fragile under ablation": (1, 0),
    "fragile under patching": (0, 1),
    "poor": (0, 0),
}


def score_panels(details: Details) -> Iterator[Panel]:
    summary = details.summary
    entries, interventions = summary.entries, summary.interventions_with_f
    scores = [score for entry in entries for score in entry.scores.values() if score["meaningful"]]
    ends = [0, 1.05, *(score[end] for score in scores for end in ("ci_low", "ci_high"))]
    limits = min(ends) - 0.05, max(ends) + 0.05
    if 0 < len(entries) * len(interventions) <= MOST_IN_ONE:
        own = {entry.names: [name for name in entry.scores if name in interventions] for entry in entries}
        rows = [_Row(name, entry, name) for entry in entries for name in [None, *own[entry.names]]]
        yield panel("scores", "Faithfulness", 1 + 0.22 * len(rows), partial(_scores, rows, limits), _SHADES)
        return
    for name in interventions:
        rows = [_Row(label(entry.label, 26), entry, name) for entry in entries]
        draw = partial(_scores, rows, limits)
        yield panel(f"scores-{name}", f"Faithfulness, {name}", 1.1 + 0.2 * len(rows), draw, _SHADES)
    for name in interventions if summary.n_circuits > MAX_ROWS else ():
        if bins := [row for row in details.bins if row["intervention"] == name]:
            title = f"All {summary.n_circuits:,} circuits, {name}"
            yield panel(f"distribution-{name}", title, 2, partial(_histogram, bins, name))


def verdict_panels(details: Details) -> Iterator[Panel]:
    points = {row["intervention"]: row for row in details.points}
    for name in details.summary.interventions:
        if name in points:
            named = details.summary.entries if details.summary.n_circuits <= 6 else []
            caption = f"Each point is a circuit. The lines at {HIGH} divide the verdicts, which are counted."
            draw = partial(_verdicts, points[name], named)
            yield panel(
                f"verdicts-{name}",
                f"Patching against {name} ablation",
                3.3 + 0.17 * len(named),
                draw,
                caption,
            )


class _Row(NamedTuple):
    """This is one score in a figure or, with no intervention, a circuit's heading."""

    name: str | None
    entry: ScoredCircuit
    intervention: str | None


def _scores(rows: Sequence[_Row], limits: tuple[float, float], axes: Axes) -> None:
    keys, counts = {}, {x["n_examples"] for row in rows for x in row.entry.scores.values()}
    across, names = {"va": "center", "transform": axes.get_yaxis_transform()}, []
    for y, (name, entry, intervention) in enumerate(rows):
        score = entry.scores.get(intervention or "")
        names.append(f"{name} (n = {score['n_examples']})" if score and len(counts) > 1 else name or "")
        if intervention is None:
            axes.text(0.01, y, label(entry.label, 30), across, weight="bold")
        elif not (score and score["meaningful"]):
            axes.text(0.03, y, "no F" if score else "missing", across, size=8, color=GREY)
        else:
            if random := entry.controls.get(intervention, {}).get("random_scores"):
                [keys["random circuits"]] = axes.plot(random, [y] * len(random), "|", color=GREY, alpha=0.5)
            if judgements.empty_matters(score):
                [keys["keeping nothing"]] = axes.plot(score["empty_score"], y, "x", color=INK, markersize=4)
            axes.plot([score["ci_low"], score["ci_high"]], [y, y], color=colour_of(intervention), linewidth=2)
            axes.plot(score["faithfulness"], y, "o", color=colour_of(intervention), markersize=4)
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, limits[0]), max(high, limits[1]))
    axes.set_xlabel("F" if len(counts) > 1 else f"F, over {counts.pop():,} examples")
    shade_bands(axes, any(row.intervention and not is_splice(row.intervention) for row in rows))
    name_rows(axes, names)
    if keys:
        axes.figure.legend(keys.values(), keys, loc="outside lower center", ncols=2)


def _histogram(bins: list[ViewRow], intervention: str, axes: Axes) -> None:
    starts, counts, widths = ([row[name] for row in bins] for name in ("start", "n", "width"))
    axes.bar(starts, counts, widths, align="edge", color=colour_of(intervention), zorder=2)
    axes.set(xlabel="F", ylabel="circuits")
    shade_bands(axes, not is_splice(intervention))


def _verdicts(points: ViewRow, named: list[ScoredCircuit], axes: Axes) -> None:
    intervention, many = points["intervention"], len(points["patching"]) > 300
    size, alpha, colour = (5, 0.35, colour_of(intervention)) if many else (28, 1, colour_of(intervention))
    if not named:
        axes.scatter(points["patching"], points["ablation"], size, colour, alpha=alpha, lw=0, rasterized=many)
    limits = []
    for values in (points["patching"], points["ablation"]):
        low, high = min(0, *values), max(1, *values)
        limits.append((low - 0.15 * (high - low), high + 0.2 * (high - low)))
    axes.set(xlim=limits[0], ylim=limits[1], xlabel="F under patching", ylabel=f"F under {intervention}")
    axes.fill_between([STRONG, limits[0][1]], STRONG, limits[1][1], color=STRONG_SHADE, linewidth=0, zorder=0)
    axes.axvline(STRONG, color=GREY, linewidth=0.8)
    axes.axhline(STRONG, color=GREY, linewidth=0.8)
    for verdict, (right, top) in _CORNERS.items():
        text = verdict.replace(" under", "\nunder") + f": {points['counts'].get(verdict, 0):,}"
        if verdict == "faithful" and (n_over := points["counts"].get("overshoots")):
            text += f"\novershoots: {n_over:,}"
        place = {"ha": "right" if right else "left", "va": "top" if top else "bottom"}
        axes.text(
            0.01 + 0.98 * right,
            0.01 + 0.98 * top,
            text,
            place,
            size=8,
            color=GREY,
            transform=axes.transAxes,
        )
    judged = [entry for entry in named if judgements.verdict(entry, intervention)]
    for entry, marker in zip(judged, MARKERS, strict=False):
        x, y = (entry.verdicts[intervention][name] for name in ("patching_score", "ablation_score"))
        axes.plot(
            x, y, marker, color=colour, fillstyle="none", markersize=7, label=f" {label(entry.label, 40)}"
        )
    if judged:  # beside the points, names would run into each other
        axes.figure.legend(loc="outside lower center")


def curve_panels(curves: list[ViewRow]) -> Iterator[Panel]:
    """A task's scored graphs share each plot. Selections from one graph have one curve."""
    groups: dict[tuple[str, ...], dict[str, list[ViewRow]]] = defaultdict(lambda: defaultdict(list))
    for row in curves:
        place = tuple(row[key] for key in ("study", "model", "task", "intervention", "ranking"))
        groups[place][row["circuit"]].append(row)
    taken, several = set[str](), len({place[:3] for place in groups}) > 1
    for (_, model, task, name, ranking), by_circuit in groups.items():
        distinct = {tuple(row["normalized"] for row in own): own for own in reversed(by_circuit.values())}
        lines = list(distinct.values())[::-1]
        title = f"{label(f'{model}, {task}')}\n" * several + f"Ranked by {ranking} score, {name}"
        for start in range(0, len(lines), len(MARKERS)):
            some, stem = lines[start : start + len(MARKERS)], file_stem(f"curves-{ranking}-{name}", taken)
            yield panel(stem, title, 2.8 + 0.17 * len(some), partial(_curves, some), _CURVES)


def _curves(lines: list[list[ViewRow]], axes: Axes) -> None:
    for points, marker, dashes in zip(lines, MARKERS, cycle(["-", "--", ":", "-."]), strict=False):
        first = points[0]
        area = "cpr" if first["ranking"] == "signed" else "cmd"
        axes.plot(
            [100 * point["share"] for point in points],
            [point["normalized"] for point in points],
            marker=marker,
            linestyle=dashes,
            color=colour_of(first["intervention"]),
            fillstyle="none",
            markersize=5,
            linewidth=1,
            label=f" {label(first['circuit'], 30)}: {area.upper()} {number(first[area])}",
        )
    axes.axhline(1, color=GREY, linewidth=0.6, linestyle=":")
    axes.set(xscale="log", xlabel="% of the scored graph", ylabel="F, with the empty circuit at 0")
    axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
    axes.figure.legend(loc="outside lower center", handlelength=4)


def training_panels(points: list[ViewRow]) -> Iterator[Panel]:
    """Selections from one mask have one curve."""
    by_circuit = [list(own) for _, own in groupby(points, names_of)]
    distinct, taken = {tuple(row["loss"] for row in own): own for own in reversed(by_circuit)}, set[str]()
    for own in reversed(distinct.values()):
        name, intervention = own[0]["circuit"], own[0]["intervention"]
        caption = (
            "Each step of training tries a circuit of another size. A line is the mean loss of a range of "
            "sizes."
        )
        title = f"{label(name)}\nTraining its mask, {intervention}"
        yield panel(file_stem(f"training-{name}", taken), title, 3, partial(_training, own), caption)


def _training(points: list[ViewRow], axes: Axes) -> None:
    bands = groupby(points, lambda row: f"{row['smallest']:,} to {row['largest']:,} parts kept")
    for (name, band), dashes in zip(bands, [":", "--", "-"], strict=False):
        steps, losses = zip(*((row["step"], row["loss"]) for row in band), strict=True)
        axes.plot(steps, losses, dashes, marker=".", color=colour_of(points[0]["intervention"]), label=name)
    is_kl = points[0]["objective"] == "kl"
    axes.set(xlabel="step", ylabel="KL from the model" if is_kl else "loss: the metric, signed")
    axes.set_yscale("log" if is_kl and min(row["loss"] for row in points) > 0 else "linear")
    axes.figure.legend(loc="outside lower center", handlelength=4)
