"""ACDC (Conmy et al. 2023): one sweep from the whole model, dropping what costs less than a threshold."""

from circuitkit.discovery.method import Method
from circuitkit.discovery.search import MEASURES, Rule

ACDC = Method(
    "acdc",
    schedule=lambda goal, sizes: Rule(goal.amount) if len(sizes) == 1 else None,
    goal="threshold",
    needs_float32=True,
    levels=("edge",),
    measures=MEASURES,
)
