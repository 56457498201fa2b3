"""The two pillars, patching and ablation, and the report of one circuit on them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError, choices, shown
from circuitkit.report.report import Report
from circuitkit.study.schema import INTERVENTIONS

PILLARS = ("patching", "ablation")


def interventions_for(pillars: str | Sequence[str], ablation: str | None, default: str) -> list[str]:
    chosen = [pillars] if isinstance(pillars, str) else list(pillars)
    for pillar in chosen or [""]:
        if pillar not in PILLARS:
            raise InputError(f"unknown pillar {shown(pillar)}. {choices(str(pillar), PILLARS)}")
    if ablation is not None and ablation not in INTERVENTIONS[1:]:
        raise InputError(f"{shown(ablation)} is not an ablation. Use one of: {', '.join(INTERVENTIONS[1:])}.")
    if ablation is not None and "ablation" not in chosen:
        raise InputError("`intervention` picks the ablation, and that pillar is not asked for. Remove one.")
    return ["patching"] * ("patching" in chosen) + [ablation or default] * ("ablation" in chosen)


class PillarReport(Report):
    """One circuit's report. What belongs to a pillar that was not run is None."""

    def __init__(self, store: Path, run_id: str) -> None:
        super().__init__(store, run_id=run_id)
        [entry] = self._summary.entries
        self.scores: dict[str, dict[str, Any]] = entry.scores  # its rows of `scores`, by intervention
        self.intervention = next((name for name in entry.scores if name != "patching"), None)
        self.patching_score: float | None = entry.scores.get("patching", {}).get("faithfulness")
        self.ablation_score: float | None = entry.scores.get(self.intervention or "", {}).get("faithfulness")
        self.verdict: str | None = entry.verdicts.get(self.intervention or "", {}).get("verdict")
