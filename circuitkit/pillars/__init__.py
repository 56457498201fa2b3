"""Tests of a circuit beyond its own F.

Each file has a `Pillar`: the circuits that it derives, and its SQL.
"""

from circuitkit.pillars.audit import audit_view
from circuitkit.pillars.pillar import Pillar
from circuitkit.registry import records

PILLARS = {
    pillar.name: pillar for pillar in sorted(records(__name__, Pillar), key=lambda pillar: pillar.rank)
}
AUDIT = {name: pillar for name, pillar in PILLARS.items() if pillar.question}


def script() -> str:
    """Every pillar's views."""
    return "\n".join([*(p.sql for p in PILLARS.values() if not p.question), audit_view(list(AUDIT.values()))])
