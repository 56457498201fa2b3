"""A circuit's audit under one intervention, in words."""

from collections.abc import Sequence
from typing import NamedTuple

from circuitkit.audit import AUDIT
from circuitkit.audit.outcomes import Outcome
from circuitkit.report.summary import ScoredCircuit, ViewRow
from circuitkit.report.words import names
from circuitkit.report.words.numbers import interval, listed, number

_SENTENCES = {
    Outcome.PASS: ("The evidence shows that the circuit {}.", "and"),
    Outcome.FAIL: ("The evidence rejects the claim that the circuit {}.", "or"),
    Outcome.NONE_FOUND: ("Nothing was found against the claim that the circuit {}.", "and"),
    Outcome.INCONCLUSIVE: ("There is too little evidence to tell whether the circuit {}.", "or"),
}
_FURTHER = ("baselines", "necessity")  # the tests whose other rows are few, and as telling as the headline


class AuditCard(NamedTuple):
    intervention: str
    title: str
    sentence: str
    rows: list[ViewRow]  # of `audit`


def cards(entry: ScoredCircuit) -> list[AuditCard]:
    return [
        AuditCard(
            name,
            f"Audit of {entry.label} {names.under(name)}",
            _sentence(rows),
            [row for row in rows if row["detail"] is None or row["test"] in _FURTHER],
        )
        for name, rows in entry.audit.items()
        if rows
    ]


def _sentence(rows: Sequence[ViewRow]) -> str:
    if rows[0]["earlier_rules"]:
        return (
            "These outcomes follow an earlier release's rules, where a pass needed no evidence. Run the "
            "study again."
        )
    headlines = [row for row in rows if row["detail"] is None]
    sentences = [] if any(row["outcome"] == Outcome.PASS for row in headlines) else ["No test is passed."]
    for outcome, (sentence, word) in _SENTENCES.items():
        if claims := [AUDIT[row["test"]].claim for row in headlines if row["outcome"] == outcome]:
            sentences.append(sentence.format(listed(claims, word)))
    return " ".join(sentences)


def title(row: ViewRow) -> str:
    return str(row["test"]) if row["detail"] is None else f"{row['test']}: {row['detail']}"


def score(row: ViewRow) -> str:
    if row["score"] is None:
        return ""
    text = f"{number(row['score'])} {interval(row)}".strip()
    return f"{text}, p = {row['p_value']:.2g}" if row["p_value"] else text


def measured(row: ViewRow) -> str:
    """Give a row's score with what it measures."""
    return (
        f"The test's score is {AUDIT[row['test']].measures}: {score(row)}."
        if row["score"] is not None
        else ""
    )
