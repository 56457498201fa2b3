"""The order in which a circuit's nodes are computed, and the positions at which each is needed."""

from collections import defaultdict
from functools import reduce

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Position, Where
from circuitkit.circuits.shape import QUERY, Shape, members, node_of, reader_of, set_of

FEWEST_OVER_MLPS = 4  # circuits with `positions_of_heads` that pay for a run of the MLPs alone


def stages(circuit: Circuit) -> list[list[int]]:
    """Return the kept nodes in order: a layer's heads together, and each MLP alone."""
    nodes = defaultdict(list)
    for node in members(circuit.nodes):
        described = circuit.shape.nodes[node]
        nodes[described.layer, described.kind].append(node)
    return list(nodes.values())


def positions(circuit: Circuit, output: Where, coupled: bool) -> dict[int, Where]:
    """A query or an MLP reads its own positions; other inputs are read at all that their edges have."""
    shape, logits = circuit.shape, circuit.shape.logits
    where = {logits: output}
    wanted: dict[Where, int] = defaultdict(int)  # the sources that are read at these positions
    placed = defaultdict(list)
    for (source, reader), own in circuit.edge_places.items():
        placed[reader].append((source, own))

    def want(reader: int, sources: int, at: Where) -> None:
        for source, own in placed.get(reader, ()):
            wanted[own if own.covering(at) == at else at] |= 1 << source
            sources &= ~(1 << source)
        wanted[at] |= sources

    want(reader_of(logits), circuit.reads(logits)[0], output)
    for stage in reversed(stages(circuit)):
        for node in stage:
            needs = (at for at, sources in wanted.items() if sources >> node & 1)
            where[node] = circuit.places.get(node) or reduce(Where.covering, needs, NOWHERE)
        if coupled:  # the norm after attention reads every head wherever one is computed
            union = reduce(Where.covering, (where[node] for node in stage))
            where.update({node: union for node in stage if node not in circuit.places})
        for node in stage:
            for part, sources in enumerate(circuit.reads(node)):
                reader = reader_of(node, part)
                want(reader, sources, EVERYWHERE if _is_mixed(shape, reader) else where[node])
    return where


def read_at(circuit: Circuit, reader: int, where: Where) -> Where:
    """Return the positions at which a head's reader matters, if the head is computed at `where`."""
    if not _is_mixed(circuit.shape, reader) and where != EVERYWHERE:
        return where
    found = NOWHERE
    for source in members(circuit.sources(reader)):
        if (found := found.covering(circuit.edge_places.get((source, reader), EVERYWHERE))) == EVERYWHERE:
            break
    return found


def _is_mixed(shape: Shape, reader: int) -> bool:
    """Say whether what it reads at one position reaches its node's output at others."""
    node = node_of(reader)
    return reader != reader_of(node, QUERY) or (shape.is_head(node) and not shape.has_qkv(node))


def positions_of_heads(circuit: Circuit) -> Where | None:
    """If a circuit is every MLP, with heads at single positions, return those positions."""
    shape = circuit.shape
    mlps = set_of(shape.mlp(layer) for layer in range(shape.n_layers) if shape.has_mlp(layer))
    if not (mlps and circuit.places) or circuit.units or circuit.nodes ^ set_of(circuit.places) != mlps:
        return None
    where = reduce(Where.covering, circuit.places.values())
    is_few = not where.inverted and all(isinstance(place, Position) for place in where.positions)
    return where if is_few else None
