"""The measured change in the metric when one node alone is patched."""

from typing import Any

from circuitkit.circuits.circuit import full
from circuitkit.circuits.derived import without
from circuitkit.discovery.method import Method, Part


def _score(session: Any, part: Part) -> Any:
    whole = full(session.shape)
    values = session.score(part.examples, [whole, *(without(whole, 1 + name) for name in part.names)])
    return (values[0] - values[1:]).T


EXACT = Method("exact", _score, levels=("node",), examples_a_part=64, names_a_part=32)
