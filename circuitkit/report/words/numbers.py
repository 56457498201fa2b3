"""Numbers and lists as text."""

import math
from collections.abc import Iterable

from circuitkit.report.summary import ViewRow
from circuitkit.statistics import MODERATE, STRONG

HIGH, MIDDLING = f"{STRONG:.2f}", f"{MODERATE:.2f}"


def number(value: float | None, digits: int = 2) -> str:
    return "none" if value is None else f"{value:z.{digits}f}"


def amount(value: float | None, digits: int = 2, signed: bool = False) -> str:
    """Format a value of the metric. A small one keeps its leading digits, since a KL of 0.004 is not 0."""
    if value is None:
        return "none"
    sign = "+" * signed
    return f"{value:{sign}z.2g}" if 0 < abs(value) < 10 ** (1 - digits) else f"{value:{sign}z.{digits}f}"


def interval(row: ViewRow, digits: int = 2) -> str:
    if row["ci_low"] is None:
        return ""
    low, high = (number(row[end], digits) for end in ("ci_low", "ci_high"))
    return f"[{low}, {high}]" if math.isfinite(row["ci_low"]) else "[unbounded]"


def change(row: ViewRow, column: str = "change") -> str:
    """Format a change in F, with its interval."""
    return "none" if row[column] is None else f"{row[column]:+z.3f} {interval(row, 3)}".strip()


def change_amount(score: ViewRow) -> str:
    """Format the change in the metric, with its interval if it has one."""
    text = amount(score["change"], signed=True)
    if score["change_low"] is None or math.isinf(score["change_low"]):
        return text
    return f"{text} [{amount(score['change_low'])}, {amount(score['change_high'])}]"


def _digits(value: float) -> int:
    """F gets a third digit or more where two would seem to contradict its band."""
    digits = 2
    while digits < 6 and any(value < x <= round(value, digits) for x in (MODERATE, STRONG)):
        digits += 1
    return digits


def faithfulness(value: float | None) -> str:
    return number(value, _digits(value or 0))


def percent(value: float) -> str:
    return f"{value:z.{_digits(value) - 2}%}"


def has_f(score: ViewRow) -> bool:
    return score["status"] in ("ok", "inverted")


def is_shown_f(score: ViewRow) -> bool:
    """The F of one pair is that pair's own, though it has no interval."""
    return has_f(score) or (score["status"] == "noisy" and score["n_distinct"] == 1)


def shown_f(score: ViewRow) -> str:
    return faithfulness(score["faithfulness"]) if is_shown_f(score) else "no F"


def shown_interval(score: ViewRow) -> str:
    return interval(score) if has_f(score) else ""


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def listed(items: Iterable[str], word: str = "and") -> str:
    *others, last = items
    return f"{', '.join(others)} {word} {last}" if others else last


def some_of(items: list[str], most: int) -> str:
    """List the first so many, and count the others."""
    return listed([*items[:most], *[f"{len(items) - most:,} more"] * (len(items) > most)])
