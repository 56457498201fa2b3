"""Plots of all the circuits."""

import math
from collections.abc import Iterator
from functools import partial

from matplotlib.axes import Axes

from circuitkit.report import words
from circuitkit.report.canvas import COLOURS, GREY, Panel, label, name_rows, panel, shade_bands
from circuitkit.report.details import Details
from circuitkit.report.summary import Entry, Row
from circuitkit.store.statistics import STRONG

MAX_ROWS = 12
_CORNERS = {
    "faithful": (1, 1),
    "fragile under ablation": (1, 0),
    "fragile under patching": (0, 1),
    "poor": (0, 0),
}


def score_panels(details: Details) -> Iterator[Panel]:
    summary = details.summary
    leading = sorted(entry.rank for entry in summary.entries)[:MAX_ROWS]
    shown = [entry for entry in summary.entries if entry.rank in leading]
    reach = [
        score[end]
        for entry in shown
        for score in entry.scores.values()
        for end in ("ci_low", "faithfulness", "ci_high")
        if score["band"] and math.isfinite(score[end])
    ]
    for name in summary.interventions:
        entries = [entry for entry in shown if name in entry.scores]
        if entries:
            title = name + (
                f": {len(entries)} of {summary.n_circuits:,}" if len(leading) < summary.n_circuits else ""
            )
            draw = partial(_intervals, entries, name, reach)
            yield panel(f"scores-{name}", title, 0.9 + 0.36 * len(entries), draw)
    for name in summary.interventions if summary.n_circuits > MAX_ROWS else ():
        bins = [row for row in details.bins if row["intervention"] == name]
        yield panel(f"distribution-{name}", f"{name}: all circuits", 2, partial(_histogram, bins, name))


def verdict_panels(details: Details) -> Iterator[Panel]:
    points = {row["intervention"]: row for row in details.points}
    for name in details.summary.interventions:
        if name in points:
            named = details.summary.entries if details.summary.n_circuits <= 6 else []
            yield panel(
                f"verdicts-{name}", f"patching against {name}", 3.3, partial(_verdicts, points[name], named)
            )


def _intervals(entries: list[Entry], intervention: str, reach: list[float], axes: Axes) -> None:
    """The axis spans `reach`, so that all interventions are on one scale."""
    axes.set_xlim(min([0, *reach]) - 0.05, max([1, *reach]) + 0.05)
    for y, entry in enumerate(entries):
        score = entry.scores[intervention]
        note = f"  {words.faithfulness(score)}" if score["band"] else f"  ({score['status']})"
        axes.text(0.01, y - 0.2, label(entry.label, 46) + note, size=8, transform=axes.get_yaxis_transform())
        if not score["band"]:
            continue
        if math.isfinite(score["ci_low"]):
            axes.plot([score["ci_low"], score["ci_high"]], [y, y], color=COLOURS[intervention], linewidth=2)
        else:
            axes.axhline(y, color=COLOURS[intervention], linestyle="--", linewidth=1)
        axes.plot(score["faithfulness"], y, "o", color=COLOURS[intervention], markersize=5)
    name_rows(axes, [""] * len(entries))
    axes.set_ylim(len(entries) - 0.6, -0.7)
    axes.set_xlabel("F")
    shade_bands(axes)


def _histogram(bins: list[Row], intervention: str, axes: Axes) -> None:
    starts, counts, widths = ([row[name] for row in bins] for name in ("start", "n", "width"))
    axes.bar(starts, counts, widths, align="edge", color=COLOURS[intervention], zorder=2)
    axes.set(xlabel="F", ylabel="circuits")
    shade_bands(axes)


def _verdicts(points: Row, named: list[Entry], axes: Axes) -> None:
    intervention, many = points["intervention"], len(points["patching"]) > 300
    size, alpha = (5, 0.35) if many else (28, 1)
    axes.scatter(
        points["patching"],
        points["ablation"],
        size,
        COLOURS[intervention],
        alpha=alpha,
        lw=0,
        rasterized=many,
    )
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
    ordered = sorted(
        (e for e in named if words.verdict(e.verdicts.get(intervention))),
        key=lambda e: -e.verdicts[intervention]["ablation_score"],
    )
    for number, entry in enumerate(ordered):
        x, y = (entry.verdicts[intervention][name] for name in ("patching_score", "ablation_score"))
        side = -1 if x > sum(limits[0]) / 2 else 1
        ha, va = "right" if side < 0 else "left", "top" if number % 2 else "bottom"
        axes.annotate(
            label(entry.label, 26), (x, y), (4 * side, 0), textcoords="offset points", size=8, ha=ha, va=va
        )
