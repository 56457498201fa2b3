"""The pillars that Python asks for, and the report of one circuit on them."""

from collections.abc import Sequence
from typing import Any

from circuitkit.audit import AUDIT
from circuitkit.errors import InputError, choices, shown
from circuitkit.interventions import ABLATIONS, INTERVENTIONS, PATCHING, is_splice
from circuitkit.report.report import Report
from circuitkit.report.summary import Names, ScoredCircuit
from circuitkit.study.schema import intervention_names

PILLARS = ("patching", "ablation")


def chosen(pillars: str | Sequence[str], intervention: object, default: str) -> tuple[list[str], list[str]]:
    """Return the interventions, and the audit's tests.

    Tests alone run under the interventions named, or patching.
    """
    names, known = _listed(pillars), [*PILLARS, *AUDIT]
    for pillar in names or [""]:
        if pillar not in [*known, "all"]:
            raise InputError(f"unknown pillar {shown(pillar)}. {choices(str(pillar), [*known, 'all'])}")
    tests = [name for name in (*AUDIT, "all") if name in names]
    names, given = known if "all" in names else names, intervention_names(intervention or [])
    for name in given:
        if name not in INTERVENTIONS or (name == PATCHING.name and len(given) == 1):
            others = ", ".join(name for name in INTERVENTIONS if name != PATCHING.name)
            raise InputError(f"{shown(name)} is not an ablation. Use one of: {others}, steer 1.")
    if not all(map(is_splice, given)) and "patching" in names and "ablation" not in names:
        raise InputError("`intervention` picks the ablation, and that pillar is not asked for. Remove one.")
    interventions = [PATCHING.name] * ("patching" in names) + (given or [default] * ("ablation" in names))
    return list(dict.fromkeys(interventions)) or [PATCHING.name], tests


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class PillarReport(Report):
    """One circuit's report. What belongs to a pillar that was not run is None."""

    def __init__(self, store: str, run_id: str, circuit: str, interventions: Sequence[str]) -> None:
        super().__init__(store, run_id=run_id)
        entry = next(
            (listed for listed in self._summary.entries if listed.names.circuit == circuit),
            ScoredCircuit(Names("", "", "", circuit), 0),
        )
        ran = [name for name in interventions if name in entry.scores]
        self.scores: dict[str, dict[str, Any]] = entry.scores  # its rows of `scores`, by intervention
        self.intervention = next((name for name in ran if name in ABLATIONS), None)
        self.patching_score: float | None = entry.scores.get(PATCHING.name, {}).get("faithfulness")
        self.ablation_score: float | None = entry.scores.get(self.intervention or "", {}).get("faithfulness")
        self.verdict: str | None = entry.verdicts.get(self.intervention or "", {}).get("verdict")
        self.audit = [row for name in ran for row in entry.audit[name]]  # its rows of `audit`
        # For each circuit beside it, and each intervention, the row of `edits`.
        self.edits = {listed.names.circuit: listed.edits for listed in self._summary.entries if listed.edits}
        headlines = {row["test"]: row["score"] for row in reversed(self.audit) if row["detail"] is None}
        self.stability_score: float | None = headlines.get("stability")
        self.robustness_score: float | None = headlines.get("robustness")
        self.baseline_comparison: float | None = headlines.get("baselines")
        self.generalization_score: float | None = headlines.get("generalization")
