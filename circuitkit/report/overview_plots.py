"""Plots of all the circuits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, groupby

from matplotlib.axes import Axes

from circuitkit.interventions import SPLICES
from circuitkit.report import words
from circuitkit.report.canvas import (
    COLOURS,
    GREY,
    INK,
    MARKERS,
    Panel,
    file_stem,
    label,
    name_rows,
    panel,
    shade_bands,
)
from circuitkit.report.details import Details
from circuitkit.report.summary import ScoredCircuit, Summary, ViewRow, names_of
from circuitkit.statistics import STRONG

MAX_ROWS = 12
_CORNERS = {
    "faithful": (1, 1),
    "fragile under ablation": (1, 0),
    "fragile under patching": (0, 1),
    "poor": (0, 0),
}


def score_panels(details: Details) -> Iterator[Panel]:
    summary = details.summary
    if summary.entries:
        shown = f": {len(summary.entries)} of {summary.n_circuits:,} circuits" * (
            len(summary.entries) < summary.n_circuits
        )
        height, draw = 1.4 + 0.22 * len(summary.entries), partial(_side_by_side, summary)
        yield panel("scores", f"Faithfulness{shown}", height, draw, len(summary.interventions), wide=True)
    for name in summary.interventions if summary.n_circuits > MAX_ROWS else ():
        if bins := [row for row in details.bins if row["intervention"] == name]:
            yield panel(f"distribution-{name}", f"{name}: all circuits", 2, partial(_histogram, bins, name))


def verdict_panels(details: Details) -> Iterator[Panel]:
    points = {row["intervention"]: row for row in details.points}
    for name in details.summary.interventions:
        if name in points:
            named = details.summary.entries if details.summary.n_circuits <= 6 else []
            draw = partial(_verdicts, points[name], named)
            yield panel(f"verdicts-{name}", f"patching against {name}", 3.3 + 0.17 * len(named), draw)


def _side_by_side(summary: Summary, row: Sequence[Axes]) -> None:
    """Draw a row for each circuit, and a column for each intervention."""
    entries, keys = summary.entries, {}
    for axes, name in zip(row, summary.interventions, strict=True):
        axes.set_title(name.replace("-", "-\n") if len(row) > 5 else name)
        for y, (entry, score) in enumerate((entry, entry.scores.get(name)) for entry in entries):
            if not (score and score["meaningful"]):
                text = words.change_in_metric(score, briefly=True) if score else "missing"
                axes.text(
                    0.03, y, text, size=7, color=GREY, va="center", transform=axes.get_yaxis_transform()
                )
                continue
            if random := entry.controls.get(name, {}).get("random_scores"):
                [keys["random circuits"]] = axes.plot(
                    random, [y] * len(random), "|", color=GREY, alpha=0.5, markersize=6
                )
            if words.beside_empty(score):
                [keys["the empty circuit"]] = axes.plot(score["empty_score"], y, "x", color=INK, markersize=4)
            axes.plot([score["ci_low"], score["ci_high"]], [y, y], color=COLOURS[name], linewidth=2)
            axes.plot(score["faithfulness"], y, "o", color=COLOURS[name], markersize=4)
    for axes, name in zip(row, summary.interventions, strict=True):
        axes.set_xlabel("F")
        axes.tick_params(axis="y", length=0)
        shade_bands(axes, name not in SPLICES)
    counts = (
        "/".join(dict.fromkeys(str(s["n_examples"]) for s in entry.scores.values())) for entry in entries
    )
    name_rows(
        row[0],
        [
            label(e.label, 36) + f" (n = {n})" * summary.mixes_counts
            for e, n in zip(entries, counts, strict=True)
        ],
    )
    if keys:
        row[0].figure.legend(keys.values(), keys, loc="outside lower center", ncols=2)


def _histogram(bins: list[ViewRow], intervention: str, axes: Axes) -> None:
    starts, counts, widths = ([row[name] for row in bins] for name in ("start", "n", "width"))
    axes.bar(starts, counts, widths, align="edge", color=COLOURS[intervention], zorder=2)
    axes.set(xlabel="F", ylabel="circuits")
    shade_bands(axes, intervention not in SPLICES)


def _verdicts(points: ViewRow, named: list[ScoredCircuit], axes: Axes) -> None:
    intervention, many = points["intervention"], len(points["patching"]) > 300
    size, alpha, colour = (5, 0.35, COLOURS[intervention]) if many else (28, 1, COLOURS[intervention])
    if not named:
        axes.scatter(points["patching"], points["ablation"], size, colour, alpha=alpha, lw=0, rasterized=many)
    limits = []
    for values in (points["patching"], points["ablation"]):
        low, high = min(0, *values), max(1, *values)
        limits.append((low - 0.15 * (high - low), high + 0.2 * (high - low)))
    axes.set(xlim=limits[0], ylim=limits[1], xlabel="F under patching", ylabel=f"F under {intervention}")
    axes.fill_between([STRONG, limits[0][1]], STRONG, limits[1][1], color="#dff2e4", linewidth=0, zorder=0)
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
            size=7.5,
            color=GREY,
            transform=axes.transAxes,
        )
    judged = [entry for entry in named if words.verdict(entry, intervention)]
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
            yield panel(stem, title, 2.8 + 0.17 * len(some), partial(_curves, some))


def _curves(lines: list[list[ViewRow]], axes: Axes) -> None:
    for points, marker, dashes in zip(lines, MARKERS, cycle(["-", "--", ":", "-."]), strict=False):
        first = points[0]
        area = "cpr" if first["ranking"] == "signed" else "cmd"
        axes.plot(
            [100 * point["share"] for point in points],
            [point["normalized"] for point in points],
            marker=marker,
            linestyle=dashes,
            color=COLOURS[first["intervention"]],
            fillstyle="none",
            markersize=5,
            linewidth=1,
            label=f" {label(first['circuit'], 30)}: {area.upper()} {words.number(first[area])}",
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
        title = f"{label(name)}\nTraining its mask, {intervention}"
        yield panel(file_stem(f"training-{name}", taken), title, 3, partial(_training, own))


def _training(points: list[ViewRow], axes: Axes) -> None:
    bands = groupby(points, lambda row: f"{row['smallest']:,} to {row['largest']:,} gates open")
    for (name, band), dashes in zip(bands, [":", "--", "-"], strict=False):
        steps, losses = zip(*((row["step"], row["loss"]) for row in band), strict=True)
        axes.plot(steps, losses, dashes, marker=".", color=COLOURS[points[0]["intervention"]], label=name)
    is_kl = points[0]["objective"] == "kl"
    axes.set(xlabel="step", ylabel="KL from the model" if is_kl else "loss: the metric, signed")
    axes.set_yscale("log" if is_kl and min(row["loss"] for row in points) > 0 else "linear")
    axes.figure.legend(loc="outside lower center", handlelength=4)
