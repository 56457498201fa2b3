"""EAP with integrated gradients (Hanna et al. 2024), between the corrupt and the clean embeddings."""

from typing import Any

from circuitkit.discovery.method import Method, Part


def _score(session: Any, part: Part) -> Any:
    steps = part.options["steps"]
    return session.attributions(part.examples, [step / steps for step in range(1, steps + 1)], part.nodes)


EAP_IG = Method("eap-ig", _score, options={"steps": 5}, gradients=True)
