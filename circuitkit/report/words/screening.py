"""What screening has found, and what it has spared."""

from collections.abc import Iterator, Mapping
from typing import Any

from circuitkit.interventions import in_order
from circuitkit.report.summary import Summary, ViewRow
from circuitkit.report.words import names
from circuitkit.report.words.numbers import listed


def sentences(summary: Summary) -> Iterator[str]:
    """Yield a paragraph for each study that screens."""
    for run in summary.runs:
        if rows := [row for row in summary.screened if row["study"] == run["study"]]:
            groups = [
                [x for x in rows if x["intervention"] == name]
                for name in in_order(x["intervention"] for x in rows)
            ]
            yield " ".join([_stopped(groups[0]), *(_found(x, run["resolved"]["screen"]) for x in groups)])


def _stopped(rows: list[ViewRow]) -> str:
    n_stopped, n_circuits = (sum(row[key] for row in rows) for key in ("n_stopped", "n"))
    start = f"Screening stopped {n_stopped:,} of the {n_circuits:,} circuits early"
    if not n_stopped:
        return f"{start}."
    return (
        f"{start}, after as few as {min(row['fewest'] for row in rows):,} examples. Their intervals on F "
        "allow for the repeated looks, and they have no controls, knockouts, curves or audit."
    )


def _found(rows: list[ViewRow], screen: Mapping[str, Any]) -> str:
    """The rows are of one intervention."""
    if n_best := screen.get("best"):
        words = {"out": f"surely not among the {n_best:,} nearest to an F of 1"}
    else:
        words = {side: f"surely {side} an F of {screen['above']:g}" for side in ("above", "below")}
    counts = (
        f"{row['n']:,} {'is' if row['n'] == 1 else 'are'} {words.get(row['screened'], row['screened'])}"
        for row in rows
    )
    return f"{names.opening(names.under(rows[0]['intervention']))}, {listed(counts)}."
