"""The two pillars, patching and ablation, and the report of one circuit on them."""

from collections.abc import Sequence
from typing import Any

from circuitkit.errors import InputError, choices, shown
from circuitkit.interventions import INTERVENTIONS, PATCHING
from circuitkit.report.report import Report

PILLARS = ("patching", "ablation")
_ABLATIONS = [name for name, one in INTERVENTIONS.items() if one.pillar == "ablation"]


def interventions_for(pillars: str | Sequence[str], ablation: str | None, default: str) -> list[str]:
    chosen = [pillars] if isinstance(pillars, str) else list(pillars)
    for pillar in chosen or [""]:
        if pillar not in PILLARS:
            raise InputError(f"unknown pillar {shown(pillar)}. {choices(str(pillar), PILLARS)}")
    if ablation is not None and ablation not in _ABLATIONS:
        raise InputError(f"{shown(ablation)} is not an ablation. Use one of: {', '.join(_ABLATIONS)}.")
    if ablation is not None and "ablation" not in chosen:
        raise InputError("`intervention` picks the ablation, and that pillar is not asked for. Remove one.")
    return [PATCHING.name] * ("patching" in chosen) + [ablation or default] * ("ablation" in chosen)


class PillarReport(Report):
    """One circuit's report. What belongs to a pillar that was not run is None."""

    def __init__(self, store: str, run_id: str) -> None:
        super().__init__(store, run_id=run_id)
        [entry] = self._summary.entries
        self.scores: dict[str, dict[str, Any]] = entry.scores  # its rows of `scores`, by intervention
        self.intervention = next((name for name in entry.scores if name in _ABLATIONS), None)
        self.patching_score: float | None = entry.scores.get(PATCHING.name, {}).get("faithfulness")
        self.ablation_score: float | None = entry.scores.get(self.intervention or "", {}).get("faithfulness")
        self.verdict: str | None = entry.verdicts.get(self.intervention or "", {}).get("verdict")
