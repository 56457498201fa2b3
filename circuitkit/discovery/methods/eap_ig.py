"""EAP with integrated gradients (Hanna et al. 2024), between the corrupt and the clean embeddings."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from circuitkit.discovery.method import Method, Option, Part
from circuitkit.engine import Floats

if TYPE_CHECKING:
    from circuitkit.engine.session import Session

STEPS = Option(Annotated[int, Field(ge=1, le=100_000)], 5, "N", "of eap-ig (default: 5)")


def _score(session: "Session", part: Part) -> Floats:
    steps = part.options["steps"]
    return session.attributions(part.examples, [step / steps for step in range(1, steps + 1)], part.catalog)


EAP_IG = Method("eap-ig", _score, options={"steps": STEPS}, gradients=True)
