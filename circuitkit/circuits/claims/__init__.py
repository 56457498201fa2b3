"""A claim: a circuit less its background. Controls and tests remove and redraw its parts, and no others."""

from collections.abc import Collection
from typing import Any

from circuitkit.circuits.background import Background
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.claims.claim import Claim, Placed
from circuitkit.circuits.claims.edges import EdgeClaim
from circuitkit.circuits.claims.nodes import NodeClaim
from circuitkit.circuits.claims.units import ActiveFeatures, UnitClaim
from circuitkit.circuits.units import UnitSpace

__all__ = ["ActiveFeatures", "AnyClaim", "EdgeClaim", "NodeClaim", "Placed", "UnitClaim", "claim_of"]

AnyClaim = Claim[Any]


def claim_of(
    circuit: Circuit,
    background: Collection[str] = (),
    space: UnitSpace | None = None,
    active: ActiveFeatures | None = None,
) -> AnyClaim:
    space = circuit.units.space if circuit.units else space
    fitted = Background.of(background, circuit.shape, circuit.as_listed, space)
    if circuit.units:
        return UnitClaim(circuit, fitted, active)
    return (NodeClaim if circuit.edges is None else EdgeClaim)(circuit, fitted)
