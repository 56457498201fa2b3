"""The two methods that find a direction, in place of scoring a model's parts."""

from typing import Annotated

from pydantic import Field

from circuitkit.discovery.method import Method, Option
from circuitkit.discovery.methods.eap_ig import STEPS
from circuitkit.sections import Text, Word

_SITE = Option(
    Annotated[Word[str], Field(pattern=r"^[amr][0-9]{1,4}$")], "", "SITE", "a direction's, such as r8"
)
_POSITION = Option(Text, "", "POSITION", "where a direction is found and changed")

# As in Arditi et al. 2024 (arXiv:2406.11717).
MEAN_DIFFERENCE = Method(
    "mean-difference",
    finds_direction=True,
    levels=("node",),
    options={
        "site": _SITE,
        "position": _POSITION,
        "against": Option(Text, "", "FILE", "mean-difference sets the task's prompts against these"),
    },
)
# Distributed alignment search (Geiger et al. 2024, arXiv:2303.02536).
DAS = Method(
    "das",
    finds_direction=True,
    levels=("node",),
    options={
        "site": _SITE._replace(default=None),
        "position": _POSITION._replace(default="end"),
        "rank": Option(Annotated[int, Field(ge=1, le=4096)], 1, "K", "how many directions das learns"),
        "steps": STEPS._replace(default=300, help="of das (default: 300)"),
    },
    n_examples=256,
)
