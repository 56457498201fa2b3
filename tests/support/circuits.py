"""Random circuits, by name."""

from circuitkit import Graph

POSITIONS = ("end", "end-1", "0", "2", "s", "s+1")
PLACES = (*POSITIONS, "s..end", "0..s", "s+1..end-1", "1..2")


def all_edges(shape):
    return [shape.edge_name(*edge) for edge in shape.all_edges()]


def at_places(name, rng):
    return [f"{name}@{at}" for at in rng.sample(PLACES, rng.choice([0, 0, 1, 2]))] or [name]


def random_graph(shape, kind, rng, share=None):
    """`kind` is nodes, edges, positions or placed edges."""
    if kind == "placed edges":
        edges = sorted(random_graph(shape, "edges", rng, share).edges)
        return Graph(edges=[name for edge in edges for name in at_places(edge, rng)])
    if kind == "edges":
        share = share or rng.choice([0.15, 0.3, 0.7])
        return Graph(edges=[name for name in all_edges(shape) if rng.random() < share])
    nodes = [name for name in shape.node_names[1:-1] if rng.random() < (share or 0.65)]
    if kind == "nodes":
        return Graph(nodes=nodes)
    placed = [[f"{node}@{at}" for at in rng.sample(POSITIONS, rng.randrange(3))] or [node] for node in nodes]
    return Graph(nodes=[name for names in placed for name in names])


SPLICES = ("denoising", "noising")  # the knockouts have their own twin, in plain_changes.py
