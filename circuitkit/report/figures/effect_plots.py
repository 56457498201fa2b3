"""The curve of a circuit that is steered at several strengths."""

from collections.abc import Iterator
from functools import partial

from matplotlib.axes import Axes

from circuitkit.interventions import INTERVENTIONS
from circuitkit.report.figures.canvas import GREY, Panel, colour_of, file_stem, label, panel
from circuitkit.report.summary import ScoredCircuit, Summary, ViewRow
from circuitkit.report.words.findings import leading


def steering_panels(summary: Summary, taken: set[str]) -> Iterator[Panel]:
    for entry in leading(summary):
        names = [
            x for x, score in entry.scores.items() if INTERVENTIONS[x].steers and score["change"] is not None
        ]
        if len(names) < 2:
            continue
        has_costs = all(entry.side_effects.get(name, {}).get("change") is not None for name in names)
        title = f"{label(entry.label)}\nSteering: effect against {'side effect' if has_costs else 'strength'}"
        caption = "Each point is a strength, with its 95% intervals."
        caption += " A point far to the right has damaged the model." * has_costs
        stem = file_stem(f"{entry.label}-steering", taken)
        yield panel(stem, title, 3, partial(_curve, entry, names, has_costs), caption)


def _curve(entry: ScoredCircuit, names: list[str], has_costs: bool, axes: Axes) -> None:
    colour, points = colour_of(names[0]), {0.0: (0.0, 0.0)}  # by strength; at 0 nothing changes
    for name in names:
        strength, effect = INTERVENTIONS[name].strength or 0, entry.scores[name]
        x, y = points[strength] = (
            entry.side_effects[name]["change"] if has_costs else strength,
            effect["change"],
        )
        axes.plot([x, x], _ends(effect), color=colour, linewidth=0.8, alpha=0.5)
        if has_costs:
            axes.plot(_ends(entry.side_effects[name]), [y, y], color=colour, linewidth=0.8, alpha=0.5)
            axes.annotate(f"{strength:g}", (x, y), (4, 4), textcoords="offset points", size=8)
    axes.plot(
        *zip(*(points[strength] for strength in sorted(points)), strict=True),
        "o-",
        color=colour,
        markersize=4,
    )
    axes.axhline(0, color=GREY, linewidth=0.6, linestyle=":")
    axes.set_xlabel("change in loss on other texts" if has_costs else "strength")
    axes.set_ylabel(f"change in {label(entry.main['metric'], 24)}")


def _ends(row: ViewRow) -> list[float]:
    return [row["change_low"], row["change_high"]]
