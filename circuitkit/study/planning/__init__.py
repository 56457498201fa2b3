"""Planning: reading and checking a study, down to the rows that each circuit is scored on."""

from circuitkit.study.planning.discovery import plan_discovery
from circuitkit.study.planning.run import make_plan

__all__ = ["make_plan", "plan_discovery"]
