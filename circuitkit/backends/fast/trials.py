"""Trials: circuits that each lack a little of one parent, and so differ little from the parent's run.

The parent runs once, and its run becomes the base. A trial then computes only the nodes that its cut
reaches, and several trials go through each matmul together, as the copies of one program.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from circuitkit.backends.fast.compile import Compiler
from circuitkit.backends.fast.program import Heads, Program
from circuitkit.backends.fast.slots import FIRST_FREE_SLOT
from circuitkit.backends.fast.sparse import Batch
from circuitkit.backends.fast.trace import Sources, Trace, reads_of
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.needed import positions, stages
from circuitkit.circuits.positions import END, EVERYWHERE
from circuitkit.circuits.shape import members, reader_of, set_of
from circuitkit.engine.batches import max_tokens
from circuitkit.engine.components import Activations
from circuitkit.engine.layout import RowSet
from circuitkit.engine.memory import KEPT_SUMS

if TYPE_CHECKING:
    from circuitkit.backends.fast.weights import Weights

LONG_SUM = 8  # sources; a shorter sum is not worth keeping
MAX_TRIALS, SLOTS_A_TRIAL = 64, 24


class Parent:
    """A parent circuit, compiled so that its run leaves in the pool what its trials start from."""

    def __init__(self, weights: "Weights", circuit: Circuit) -> None:
        if circuit.places:
            raise ValueError("A parent is kept at all positions.")
        self.weights, self.circuit = weights, circuit
        self.inputs, self.stages = circuit.inputs(), stages(circuit)
        self.where = positions(circuit, END, weights.coupled)
        trace = Trace(
            kept=(circuit.nodes,),
            reads=reads_of(circuit, circuit.nodes),
            where=self.where,
            compute=circuit.nodes,
            # A kept sum reads every row of its sources.
            placed=set_of(node for node in members(circuit.nodes) if self.where[node] != EVERYWHERE),
        )
        longest = sorted(set(self.inputs.values()), key=lambda mask: (mask.bit_count(), mask))[-KEPT_SUMS:]
        compiler = Compiler(weights, trace, keep=[mask for mask in longest if mask.bit_count() >= LONG_SUM])
        self.program, self.slots = compiler.compile(), compiler.slots

    def compile_trials(self, trials: Sequence[Circuit]) -> Program:
        shape, cuts = self.weights.shape, self._cuts(trials)
        lost = 0  # the nodes that some trial lacks
        for trial in trials:
            lost |= self.circuit.nodes & ~trial.nodes
        moved = 0  # the nodes whose output differs from the parent's in some trial

        def sources(reader: int) -> Sources:
            if reader in cuts:
                return tuple(cuts[reader].get(number, self.inputs[reader]) for number in range(len(trials)))
            return (self.inputs[reader],) * len(trials) if self.inputs[reader] & moved else ()

        reads = {}
        for stage in self.stages:
            own = {node: tuple(map(sources, shape.readers(node))) for node in stage}
            reached = [node for node in stage if any(own[node])]
            # A norm after attention passes one head's change, or its loss, to all of the layer's.
            if self.weights.coupled and shape.is_head(stage[0]) and (reached or lost & set_of(stage)):
                reached = stage
            reads.update({node: own[node] for node in reached})
            moved |= set_of(reached)
        last = reader_of(shape.logits)
        reads[shape.logits] = (sources(last) or (self.inputs[last],) * len(trials),)
        trace = Trace(tuple(trial.nodes for trial in trials), reads, self.where, compute=moved)
        return Compiler(self.weights, trace, parent=self.slots).compile()

    def _cuts(self, trials: Sequence[Circuit]) -> dict[int, dict[int, int]]:
        """For each reader that loses an edge, return its sources in those trials, by their numbers."""
        cuts: dict[int, dict[int, int]] = {}
        for number, trial in enumerate(trials):
            if trial.places or trial.nodes & ~self.circuit.nodes:
                raise ValueError("A trial has some of its parent's nodes, at all positions.")
            for reader, mask in trial.inputs().items():
                if mask != self.inputs[reader]:
                    if mask & ~self.inputs[reader]:
                        raise ValueError("A trial has an edge that its parent lacks.")
                    cuts.setdefault(reader, {})[number] = mask
        return cuts


class ParentRun:
    """A base: the replacement run, with the parent's q, k, v and outputs written over it as they come.

    The streams stay the replacement's, since the parent's differences from them are in the pool.
    """

    def __init__(self, parent: Parent, batch: Batch) -> None:
        self.parent, self._replaced, self.layers = parent, batch.replaced, list(batch.replaced)
        batch.run(parent.program, batch.replaced, observer=self)

    def heads(self, layer: int, heads: Heads, rows: RowSet, qkv: Tensor, z: Tensor) -> None:
        own: Activations = self.layers[layer]
        if own.z is self._replaced[layer].z:
            own = self.layers[layer] = replace(own, known_qkv=_copy(own.qkv), z=_copy(own.z))
        own.qkv.unflatten(0, (len(qkv), -1))[:, heads.numbers] = qkv
        own.z[heads.numbers[:, None], rows.numbers] = z

    def mlp(self, layer: int, rows: RowSet, out: Tensor) -> None:
        self.layers[layer] = replace(self.layers[layer], mlp_out=_copy(self.layers[layer].mlp_out))
        self.layers[layer].mlp_out[rows.at] = out


def most_trials(weights: "Weights", n_live_rows: int) -> int:
    """Return how many trials fit in one program."""
    return max(1, min(MAX_TRIALS, max_tokens(weights) // n_live_rows))


def n_slots(n_nodes: int, n_trials: int) -> int:
    """Count the slots for a parent of so many nodes, and then for the usual trials, or one that moves every
    node.
    """
    return FIRST_FREE_SLOT + n_nodes + KEPT_SUMS + max(n_nodes, SLOTS_A_TRIAL * n_trials)


class TrialBatch:
    """A batch, with the run of the last parent that it was given."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._run: ParentRun | None = None

    def has_run(self, circuit: Circuit) -> bool:
        return self._run is not None and self._run.parent.circuit is circuit

    def start_from(self, parent: Parent) -> None:
        self._run = None  # frees its memory, and stays so if the new run fails
        self._run = ParentRun(parent, self.batch)

    def last_streams(self, trials: Sequence[Circuit]) -> Iterator[Tensor]:
        """Yield the last streams [trial, example, d_model], for some trials at a time."""
        assert self._run
        most = most_trials(self.batch.weights, self.batch.layout.n_live)
        n_done, at_once = 0, most
        while n_done < len(trials):
            some = trials[n_done : n_done + at_once]
            program = self._run.parent.compile_trials(some)
            if program.n_slots > len(self.batch.pool):
                at_once = len(some) // 2
                continue
            yield self.batch.last_streams(program, self._run.layers)
            n_done += len(some)
            at_once = min(most, at_once + 1)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
