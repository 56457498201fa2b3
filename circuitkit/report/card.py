"""A circuit's audit under one intervention, in words."""

from collections.abc import Sequence
from typing import NamedTuple

from circuitkit.audit import AUDIT
from circuitkit.audit.outcomes import Outcome
from circuitkit.report import words
from circuitkit.report.summary import ScoredCircuit, ViewRow

_VERBS = {
    Outcome.PASS: "supports that it",
    Outcome.NONE_FOUND: "finds nothing against the claim that it",
    Outcome.FAIL: "rejects that it",
    Outcome.INCONCLUSIVE: "cannot tell whether it",
}
_FURTHER = ("baselines", "necessity")  # the tests whose other rows are few, and as telling as the headline


class AuditCard(NamedTuple):
    intervention: str
    sentence: str
    rows: list[ViewRow]  # of `audit`


def cards(entry: ScoredCircuit) -> list[AuditCard]:
    return [
        AuditCard(
            name,
            _sentence(name, rows),
            [row for row in rows if row["detail"] is None or row["test"] in _FURTHER],
        )
        for name, rows in entry.audit.items()
        if rows
    ]


def _sentence(intervention: str, rows: Sequence[ViewRow]) -> str:
    if rows[0]["earlier_rules"]:
        return (
            f"Under {intervention}, these outcomes are by an earlier release's rules, where a pass needed no "
            "evidence: run the study again."
        )
    clauses = []
    for outcome, verb in _VERBS.items():
        claims = [
            AUDIT[row["test"]].claim for row in rows if row["detail"] is None and row["outcome"] == outcome
        ]
        if claims:
            clauses.append(f"{verb} {words.listed(claims)}")
    if not any(row["detail"] is None and row["outcome"] == Outcome.PASS for row in rows):
        clauses.insert(0, "supports nothing")
    return f"Under {intervention}, the audit {'; '.join(clauses)}."


def title(row: ViewRow) -> str:
    return str(row["test"]) if row["detail"] is None else f"{row['test']}: {row['detail']}"


def score(row: ViewRow) -> str:
    if row["score"] is None:
        return ""
    text = f"{words.number(row['score'])} {words.interval(row)}".strip()
    return f"{text}, p = {row['p_value']:.2g}" if row["p_value"] else text
