"""Additions: the circuit with each left-out node put back, and each placed node at every position."""

from collections.abc import Iterator
from itertools import islice

from circuitkit.analyses.analysis import Analysis, Subject, Variant
from circuitkit.circuits.claims import Placed, UnitClaim
from circuitkit.circuits.derived import with_nodes
from circuitkit.circuits.names import is_unit, place_of
from circuitkit.circuits.positions import EVERYWHERE

MOST_ADDED = 64  # units


def _derive(subject: Subject) -> Iterator[Variant]:
    circuit, claim = subject.circuit, subject.claim
    for node in reversed(range(1, circuit.shape.logits)):
        if not circuit.nodes >> node & 1 or node in circuit.places:
            yield Variant("addition", circuit.shape.node_names[node], with_nodes(circuit, {node: EVERYWHERE}))
    if isinstance(claim, UnitClaim) and subject.graph.scores:
        scored = ((name, *place_of(name)) for name in subject.graph.ranked() if is_unit(name))
        parts = ((name, Placed(claim.node(unit), where)) for name, unit, where in scored)
        lacking = ((name, part) for name, part in parts if not claim.holds(part))
        for name, part in islice(lacking, MOST_ADDED):
            yield Variant("addition", name, claim.keeping([*claim.parts, part]))


_SQL = "CREATE VIEW additions AS FROM _changes('addition');"
_FINDINGS = "SELECT *, node AS detail, change AS score FROM additions"

ADDITIONS = Analysis("additions", 3, _derive, _SQL, findings=_FINDINGS)
