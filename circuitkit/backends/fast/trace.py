"""What a circuit must compute: each node's positions, and the nodes it shares with other circuits."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.needed import positions, stages
from circuitkit.circuits.positions import Where
from circuitkit.circuits.shape import INPUT, members, set_of
from circuitkit.engine import memory

if TYPE_CHECKING:
    from circuitkit.backends.fast.weights import Weights

MOST_KNOWN = 50_000  # upstream circuits that a warm batch remembers
Key = tuple[int, Where]  # equal keys mean equal values: the same upstream circuit, at the same positions
# A reader's set of sources in each copy. A head's reader that is as in the base run has no entry at all.
Sources = tuple[int, ...]


@dataclass(frozen=True)
class Trace:
    """What to compute, as differences from a base run.

    Circuits that are side by side have their nodes numbered one circuit after another. Trials have the same
    nodes, so each node is computed in as many *copies* as there are trials.
    """

    kept: tuple[int, ...]  # the nodes of each copy
    reads: dict[int, tuple[Sources, ...]]  # for each computed node, and the logits: each of its readers'
    where: dict[int, Where]  # the positions at which each node, and the logits, is computed
    compute: int  # the nodes to compute
    placed: int = 0  # the nodes whose difference is read as 0 at all other positions
    keys: dict[int, Key] = field(default_factory=dict)
    load: int = 0  # the nodes that an earlier circuit left
    save: int = 0  # the computed nodes that a later circuit has too
    release: list[Key] = field(default_factory=list)  # what no later circuit has
    shared_floats: int = 0  # that are kept for later circuits, in each row

    @property
    def n_copies(self) -> int:
        return len(self.kept)


@dataclass
class SharedOutputs:
    """The outputs that circuits leave for later ones on a batch."""

    outputs: dict[Key, Tensor] = field(default_factory=dict)
    known: dict[Hashable, int] = field(default_factory=dict)  # numbers each upstream circuit


def reads_of(circuit: Circuit, nodes: int) -> dict[int, tuple[Sources, ...]]:
    """Say what these nodes and the logits read from the replacement run.

    There a reader with no edge is as it was.
    """
    shape = circuit.shape
    return {
        node: tuple((mask,) if mask or not shape.is_head(node) else () for mask in circuit.reads(node))
        for node in (*members(nodes), shape.logits)
    }


def trace_all(
    weights: "Weights", circuits: Sequence[Circuit], output: Where, shared: SharedOutputs | None = None
) -> Iterator[Trace]:
    """Trace the circuits, which must then run in this order.

    With `shared`, they start from its outputs, and the last one leaves its own.
    """
    if shared and len(shared.known) > MOST_KNOWN:  # the outputs are named by those numbers, and go with them
        shared.known, shared.outputs = {}, {}
    shape, known = weights.shape, shared.known if shared else {}
    wheres = [positions(circuit, output, weights.coupled) for circuit in circuits]
    all_keys = [_keys(c, where, weights.coupled, known) for c, where in zip(circuits, wheres, strict=True)]
    uses = Counter(key for keys in all_keys for key in keys.values())
    kept: dict[Key, int] = {}
    if shared:
        uses.update(all_keys[-1].values())
        shared.outputs = {key: value for key, value in shared.outputs.items() if uses[key]}
        kept = {key: value.shape[-1] for key, value in shared.outputs.items()}
    room, footprint = memory.shared_floats(weights.sizes), sum(kept.values())
    for circuit, where, keys in zip(circuits, wheres, all_keys, strict=True):
        load, compute = _needed(circuit, {node for node, key in keys.items() if key in kept}, weights.coupled)
        uses.subtract(keys.values())
        save = 0
        for node in members(compute):
            size = weights.sizes.d_head if shape.is_head(node) else weights.d_model
            if uses[keys[node]] and footprint + size <= room:
                kept[keys[node]] = size
                footprint += size
                save |= 1 << node
        release = [key for key in keys.values() if key in kept and not uses[key]]
        yield Trace(
            kept=(circuit.nodes,),
            reads=reads_of(circuit, compute),
            where=where,
            compute=compute,
            placed=set_of(circuit.places),
            keys=keys,
            load=load,
            save=save,
            release=release,
            shared_floats=footprint,
        )
        footprint -= sum(kept.pop(key) for key in release)


def side_by_side(traces: Sequence[Trace], n_nodes: int) -> Trace:
    """Join the traces into one. `n_nodes` is how many the model has."""
    if len(traces) == 1:
        return traces[0]
    reads, where, keys = {}, {}, {}
    kept = compute = placed = load = save = 0
    for number, trace in enumerate(traces):
        shift = number * n_nodes
        for node, readers in trace.reads.items():
            reads[shift + node] = tuple(tuple(mask << shift for mask in sources) for sources in readers)
        where.update({shift + node: positions for node, positions in trace.where.items()})
        keys.update({shift + node: key for node, key in trace.keys.items()})
        kept |= trace.kept[0] << shift
        compute |= trace.compute << shift
        placed |= trace.placed << shift
        load |= trace.load << shift
        save |= trace.save << shift
    release = [key for trace in traces for key in trace.release]
    shared_floats = sum(trace.shared_floats for trace in traces)
    return Trace((kept,), reads, where, compute, placed, keys, load, save, release, shared_floats)


def _keys(
    circuit: Circuit, where: dict[int, Where], coupled: bool, known: dict[Hashable, int]
) -> dict[int, Key]:
    def number(content: Hashable) -> int:
        return known.setdefault(content, len(known))

    outputs = {INPUT: -1}
    sums: dict[int, int] = {}
    keys = {}
    for stage in stages(circuit):
        for node in stage:
            reads = circuit.reads(node)
            for sources in reads:
                if sources not in sums:
                    sums[sources] = number(("sum", *(outputs[source] for source in members(sources))))
            value = number((node, circuit.places.get(node), *(sums[sources] for sources in reads)))
            keys[node] = (value, where[node])
        neighbours = tuple(keys[node][0] for node in stage) if coupled else ()
        outputs.update({node: number((keys[node][0], neighbours)) for node in stage})
    return keys


def _needed(circuit: Circuit, available: set[int], coupled: bool) -> tuple[int, int]:
    """Return the nodes to load and to compute: nothing that only feeds what is loaded."""
    needed = circuit.reads(circuit.shape.logits)[0]
    load = compute = 0
    for stage in reversed(stages(circuit)):
        read = [node for node in stage if needed >> node & 1]
        for node in stage if coupled and read else read:
            if node in available:
                load |= 1 << node
            else:
                compute |= 1 << node
                for sources in circuit.reads(node):
                    needed |= sources
    return load, compute
