"""A mixture's routing, in words."""

from collections import defaultdict

from circuitkit.report.summary import Setting, Summary, ViewRow, setting_of
from circuitkit.report.words import names
from circuitkit.report.words.numbers import counted, listed

N_BUSIEST = 5
REROUTING = (
    "A router always reads its live input, so an intervention can send a token to other experts than the "
    "whole model does. Only the mixtures that the circuit computes are counted."
)


def by_setting(summary: Summary) -> dict[Setting, list[ViewRow]]:
    experts = defaultdict(list)
    for row in summary.routing:
        experts[setting_of(row)].append(row)
    return experts


def title(summary: Summary, setting: Setting) -> str:
    return f"Where {names.model(setting[1])} sends the tokens of {summary.task_in_words(setting[2])}"


def sentences(experts: list[ViewRow]) -> list[str]:
    def busiest(share: str) -> str:
        leading = sorted(experts, key=lambda row: -row[share])[:N_BUSIEST]
        return listed(f"{row['expert']} ({row[share]:.0%})" for row in leading)

    n_used = sum(row["share"] > 0 for row in experts)
    return [
        f"The clean prompts use {n_used:,} of its {counted(len(experts), 'routed expert')}. "
        f"The busiest, with their shares of the tokens, are {busiest('share')}. "
        f"The last token goes most often to {busiest('end_share')}."
    ]
