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
from circuitkit.engine.gated.lockstep import in_lockstep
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
    splitter: Splitter, examples: Sequence[Example], circuits: Sequence[Circuit], replacer: Replacer
) -> list[Rerouted | None]:
    """Compare each circuit's routing with the unmodified model's on the same prompts.

    A circuit that computes no mixture gets None.
    """
    live, runs = list(map(replacer.live, circuits)), [replacer.draws(example)[0] for example in examples]
    work = partial(_changes, [GatedCircuit(splitter, circuit, EVERYWHERE) for circuit in live], replacer)
    floats = 2 * GatedRunner(splitter, live).floats_a_row
    parts = [part for _, part in map_batches(splitter.model, runs, work, floats, splitter.budget)]
    return [
        Rerouted(anywhere / n_tokens, a_layer / n_tokens) if n_tokens else None
        for n_tokens, anywhere, a_layer in torch.stack(parts).sum(0).tolist()
    ]


def _changes(circuits: Sequence[GatedCircuit], replacer: Replacer, examples: list[Example]) -> Tensor:
    """Return [circuit, 3]: the tokens, and how many are rerouted anywhere and in the mean layer."""
    model = circuits[0].model
    layout, mixtures = replacer.lay_out(examples, model), _mixtures(model)
    batch, tally = GatedBatch.of(model, layout, replacer), _tally(layout).to(model.dtype)
    own = {
        layer: mixtures[layer].routing(seen.mlp_in).chosen.sort().values
        for layer, seen in enumerate(dense.clean_run(model, layout))
        if layer in mixtures
    }

    def compare(by_layer: list[Tensor], layer: int, rows: RowSet, read: Tensor) -> None:
        if layer in mixtures:
            differs = (mixtures[layer].routing(read).chosen.sort().values != own[layer][rows.at]).any(1)
            by_layer.append(torch.zeros_like(tally).index_copy(0, rows.numbers, differs.to(tally.dtype)))

    changed: list[list[Tensor]] = [[] for _ in circuits]
    passes = [
        x.run(replace(batch, watch=partial(compare, seen))) for x, seen in zip(circuits, changed, strict=True)
    ]
    for together in [passes] if model.is_offloaded else [[one] for one in passes]:
        in_lockstep(together)
    counts = torch.zeros(len(circuits), 3)
    for number, by_layer in enumerate(changed):
        if by_layer:
            stacked = torch.stack(by_layer)
            counts[number] = torch.stack(
                [tally.sum(), tally @ stacked.amax(0), tally @ stacked.mean(0)]
            ).cpu()
    return counts
