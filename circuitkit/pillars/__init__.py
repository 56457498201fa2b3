"""Tests of a circuit beyond its own F.

Each file has a `Pillar`: the circuits that it derives, and its SQL.
"""

from circuitkit.pillars.pillar import Pillar
from circuitkit.registry import records

PILLARS = {
    pillar.name: pillar for pillar in sorted(records(__name__, Pillar), key=lambda pillar: pillar.rank)
}


def script() -> str:
    """Every pillar's views."""
    return "\n".join(pillar.sql for pillar in PILLARS.values())
