"""The measured change in the metric when one node, edge or expert alone is patched."""

from itertools import islice
from typing import TYPE_CHECKING

from circuitkit.circuits.background import Background
from circuitkit.circuits.circuit import complement, full
from circuitkit.circuits.derived import without, without_edge
from circuitkit.circuits.units import UnitSpace
from circuitkit.discovery.method import Method, Part
from circuitkit.engine import Floats

if TYPE_CHECKING:
    from circuitkit.engine.session import Session


def _score(session: "Session", part: Part) -> Floats:
    whole = full(session.model.shape)
    if part.catalog.level == "node":
        trials = [without(whole, 1 + name) for name in part.names]
    elif part.catalog.level == "expert":
        alone = Background(whole.shape, left_out=True, space=UnitSpace(whole.shape, session.model.d_mlp))
        trials = [complement(part.catalog.circuit([name], alone)) for name in part.names]
    else:
        edges = islice(session.model.shape.all_edges(), part.names.start, part.names.stop)
        trials = [without_edge(whole, *edge) for edge in edges]
    values = session.score(part.examples, [whole, *trials], parent=whole)
    return (values[0] - values[1:]).T


EXACT = Method(
    "exact",
    _score,
    needs_float32=True,
    levels=("node", "edge", "expert"),
    measures="how much worse {metric} gets when that part alone is patched",
    examples_a_part=64,
    names_a_part={"node": 32, "edge": 256, "expert": 64},
)
