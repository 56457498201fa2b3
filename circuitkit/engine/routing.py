"""Where a mixture sends a task's tokens, and how far an intervention changes that."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.engine import dense
from circuitkit.engine.batches import map_batches
from circuitkit.engine.components import Mixture
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.circuits import GatedCircuit, GatedRunner
from circuitkit.engine.layout import Layout, RowSet
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import Splitter
from circuitkit.prompts.example import Example


class Rerouted(NamedTuple):
    """These are shares of the tokens after BOS. Only the mixtures that a circuit computes have a say."""

    anywhere: float  # that go to another set of experts in at least one layer
    a_layer: float  # that do so in one layer, on average over those layers


def _mixtures(model: Network) -> dict[int, Mixture]:
    return {number: x.mlp for number, x in enumerate(model.layers) if isinstance(x.mlp, Mixture)}


def _tally(layout: Layout) -> Tensor:
    """Return [row]: how many of the examples' tokens after BOS each row stands for."""
    each = zip(layout.examples, layout.grid, strict=True)
    return torch.cat([rows[e.start : len(e.clean)] for e, rows in each]).bincount(minlength=layout.n_rows)


@torch.no_grad()
def expert_use(model: Network, examples: Sequence[Example], budget: int | None) -> dict[int, Tensor]:
    """By layer, return [3, expert] on the clean prompts.

    That is the share of the tokens after BOS that each expert is sent, its mean weight over those same
    tokens, and the share of the last tokens that it is sent.
    """
    totals: dict[int, Tensor] = {}
    for _, sums in map_batches(model, examples, partial(_use_sums, model), 0, budget):
        totals = {layer: part + totals.get(layer, 0) for layer, part in sums.items()}
    n_tokens = sum(len(example.clean) - example.start for example in examples)
    return {layer: x / torch.tensor([[n_tokens], [n_tokens], [len(examples)]]) for layer, x in totals.items()}


def _use_sums(model: Network, batch: list[Example]) -> dict[int, Tensor]:
    layout, mixtures, sums = Layout(batch, model.device), _mixtures(model), {}
    tally = _tally(layout).to(model.dtype)
    for layer, seen in enumerate(dense.clean_run(model, layout)):
        if layer in mixtures:
            chosen, weights = mixtures[layer].routing(seen.mlp_in)
            nothing = tally.new_zeros(layout.n_rows, mixtures[layer].units.n_experts)
            is_sent, weight = (
                nothing.scatter(1, chosen, 1.0),
                nothing.scatter(1, chosen, weights.to(tally.dtype)),
            )
            sums[layer] = torch.stack([tally @ is_sent, tally @ weight, is_sent[layout.last].sum(0)]).cpu()
    return sums


@torch.no_grad()
def rerouting(
    splitter: Splitter, examples: Sequence[Example], circuit: Circuit, replacer: Replacer
) -> Rerouted | None:
    """Compare the routing under an intervention with the unmodified model's on the same prompts.

    Return None if no mixture is computed.
    """
    model, live = splitter.model, replacer.live(circuit)
    runs = [replacer.draws(example)[0] for example in examples]
    work = partial(_changes, GatedCircuit(splitter, live, EVERYWHERE), replacer)
    floats = 2 * GatedRunner(splitter, [live]).floats_a_row
    counts = [part for _, part in map_batches(model, runs, work, floats, splitter.budget)]
    if None in counts:
        return None
    n_tokens, anywhere, a_layer = map(sum, zip(*counts, strict=True))
    return Rerouted(anywhere / n_tokens, a_layer / n_tokens)


def _changes(circuit: GatedCircuit, replacer: Replacer, examples: list[Example]) -> tuple[float, ...] | None:
    """Count the tokens, those that are rerouted anywhere, and those that are in the mean layer."""
    model = circuit.model
    layout, mixtures, by_layer = replacer.lay_out(examples, model), _mixtures(model), []
    batch = GatedBatch.of(model, layout, replacer)
    own = batch.own

    def compare(layer: int, rows: RowSet, read: Tensor) -> None:
        if layer in mixtures:
            ours, theirs = (
                mixtures[layer].routing(x).chosen.sort().values for x in (read, own[layer].mlp_in[rows.at])
            )
            differs = torch.zeros(layout.n_rows, dtype=model.dtype, device=model.device)
            by_layer.append(differs.index_copy(0, rows.numbers, (ours != theirs).any(1).to(model.dtype)))

    circuit.final_stream(replace(batch, watch=compare))
    if not by_layer:
        return None
    tally, changed = _tally(layout).to(model.dtype), torch.stack(by_layer)
    return float(tally.sum()), float(tally @ changed.amax(0)), float(tally @ changed.mean(0))
