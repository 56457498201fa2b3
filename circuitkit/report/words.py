"""Numbers and findings in words."""

import math
from collections.abc import Iterable

from circuitkit.report.summary import Entry, Row, Summary
from circuitkit.store.statistics import MODERATE, STRONG

HIGH, MIDDLING = f"{STRONG:.2f}", f"{MODERATE:.2f}"
UNCERTAIN = f"? marks a band or verdict with an interval on both sides of {HIGH}."


def number(value: float | None, digits: int = 2) -> str:
    return "none" if value is None else f"{value:z.{digits}f}"


def interval(row: Row) -> str:
    if row["ci_low"] is None:
        return ""
    return (
        f"[{number(row['ci_low'])}, {number(row['ci_high'])}]"
        if math.isfinite(row["ci_low"])
        else "[unbounded]"
    )


def faithfulness(score: Row) -> str:
    """With a third digit or more where two would seem to contradict the band."""
    value = score["faithfulness"]
    digits = 2
    while (
        value is not None
        and digits < 6
        and any(value < edge <= round(value, digits) for edge in (MODERATE, STRONG))
    ):
        digits += 1
    return number(value, digits)


def band(score: Row) -> str:
    status = [] if score["status"] == "ok" else [score["status"]]
    return ", ".join([score["band"] + "?" * score["uncertain"], *status] if score["band"] else status)


def verdict(row: Row | None) -> str:
    return row["verdict"] + "?" * row["uncertain"] if row and row["verdict"] else ""


def size(score: Row) -> str:
    kind = score["kind"]
    kept, listed = score[f"n_{kind}"], score[f"n_{kind}_listed"]
    return counted(kept, kind[:-1]) + (f" ({listed:,} before pruning)" if listed != kept else "")


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def shortened(summary: Summary) -> str:
    """Says so if the table leaves circuits out."""
    if len(summary.entries) == summary.n_circuits:
        return ""
    shown = len(summary.entries)
    return f"{shown:,} of {summary.n_circuits:,} circuits are shown; the view `scores` has them all."


def finding(summary: Summary) -> list[str]:
    """The headline, and then a sentence or two for each leading circuit."""
    if not summary.entries:
        return ["No circuit has a score."]
    if summary.n_circuits <= 3:
        alike: dict[str, list[str]] = {}
        for entry in summary.entries:
            alike.setdefault(_judgement(entry), []).append(entry.label)
        headline = (
            f"{listed(labels)} {'are' if labels[1:] else 'is'} {judgement}."
            for judgement, labels in alike.items()
        )
        return [" ".join(headline), *map(_account, summary.entries)]
    best = min(summary.entries, key=lambda entry: entry.rank)
    counts = listed(f"{summary.strong[name][0]:,} under {name}" for name in summary.interventions)
    return [
        f"Of {summary.n_circuits:,} circuits, {summary.n_always_strong:,} "
        f"{'is' if summary.n_always_strong == 1 else 'are'} faithful under every intervention tried.",
        f"Circuits with F of at least {HIGH}: {counts}.",
        ("The highest score: " if best.rank == 1 else "") + _account(best),
    ]


def _judgement(entry: Entry) -> str:
    judged = {name: score for name, score in entry.scores.items() if score["band"]}
    if not judged:
        return f"not judged: the status is {entry.main['status']}"
    strong = [name for name, score in judged.items() if score["band"] == "strong"]
    if len(strong) in (0, len(judged)):
        scope = (
            f"{'every' if strong else 'any'} intervention tried"
            if len(entry.scores) == len(judged) > 1
            else listed(judged)
        )
        return f"{'' if strong else 'not '}faithful under {scope}"
    return f"faithful under {listed(strong)} only"


def _account(entry: Entry) -> str:
    scores = (f"{faithfulness(score)} {interval(score)} under {name}" for name, score in entry.scores.items())
    text = f"{entry.label}, with {size(entry.main)}, has F = {listed(scores)}."
    if close := [name for name, score in entry.scores.items() if score["uncertain"]]:
        text += f" Under {listed(close)} the interval includes {HIGH}, so the verdict is uncertain."
    if entry.main["status"] == "inverted":
        text += " The corrupt prompts score better than the clean ones, so read F with care."
    control = entry.controls.get(entry.main["intervention"])
    if control and control["p_value"] is not None:
        text += (
            f" Under {control['intervention']}, {counted(control['n_random'], 'random circuit')} of its size "
            f"average {number(control['random_mean'])} (p = {control['p_value']:.2g})."
        )
    return text
