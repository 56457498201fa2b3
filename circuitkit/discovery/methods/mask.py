"""A learned mask, whose scores rank the edges or nodes so that the top k are a good circuit."""

from typing import Annotated

from circuitkit.discovery.method import Method, Option
from circuitkit.discovery.methods.eap_ig import STEPS
from circuitkit.interventions import INTERVENTIONS
from circuitkit.sections import Text, Word, one_of

_OPTIONS = {
    "steps": STEPS._replace(default="", help="of mask (default: 1,200 for given sizes, else 1,800)"),
    "objective": Option(
        Annotated[Word[str], one_of("objective", ["kl", "metric"])],
        "kl",
        "{kl,metric}",
        "mask matches the model (default), or raises the metric",
    ),
    "intervention": Option(
        Annotated[Word[str], one_of("intervention", INTERVENTIONS)],
        "",
        "NAME",
        "what mask trains under (default: patching if the study has it, else its first)",
    ),
    "avoid": Option(Text, "", "CIRCUIT", "mask keeps away from it: a file or a built-in name"),
}

MASK = Method(
    "mask",
    trains=True,
    options=_OPTIONS,
    gradients=True,
    n_examples=4096,
    measures="its rank in the learned mask, from 1 for the best down towards 0",
)
