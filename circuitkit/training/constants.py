"""Optimal ablation (arXiv:2409.09951): a constant for each source, which starts as its mean."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.engine.gated.circuits import GatedCircuit
from circuitkit.engine.means import Means, MeanSums
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.coders import Load
from circuitkit.engine.units.splitter import Splitter, units_in
from circuitkit.interventions.optimal import EXAMPLES_A_STEP, OPTIMAL, RATE, STEPS
from circuitkit.prompts.example import Example
from circuitkit.training.losses import Divergence, drawn, loss_and_gradients


class Constants:
    """A table of means with one slot, and Adam's state for it."""

    def __init__(self, start: Tensor) -> None:
        self.table = start.clone().requires_grad_()
        self.adam = torch.optim.Adam([self.table], RATE)

    @property
    def replacer(self) -> Replacer:
        return Replacer(OPTIMAL.name, Means(self.table, {}))

    def step(self, gradient: Tensor, share_left: float) -> None:
        self.table.grad, self.adam.param_groups[0]["lr"] = gradient, RATE * share_left
        self.adam.step()


def first_constants(splitter: Splitter, prompts: Sequence[Example], budget: int | None) -> Tensor:
    """Return [1, width]: the means over all tokens of all groups, of the nodes and then of any units."""
    prompts = [replace(prompt, group="") for prompt in prompts]
    sums = MeanSums(splitter.model, prompts, positional=False)
    sums.add(prompts, budget)
    return torch.cat([sums.means().table[-1:], *splitter.first_constants(prompts)], dim=1)


def train_constants(
    model: Network,
    load: Load,
    prompts: Sequence[Example],
    circuits: Sequence[Circuit],
    seed: int,
    budget: int | None,
) -> Iterator[Means]:
    """Yield each circuit's constants as they are trained, as a table of means with one slot."""
    loss = Divergence(model, prompts, budget)
    for circuit in circuits:
        splitter = Splitter(model, units_in([circuit]), load, budget=budget)
        constants, gated = (
            Constants(first_constants(splitter, prompts, budget)),
            GatedCircuit(splitter, circuit),
        )
        floats = gated.floats_a_row(max(len(prompt.clean) for prompt in prompts))
        for step in range(STEPS):
            some = drawn(prompts, seed, step, EXAMPLES_A_STEP)
            _, [gradient] = loss_and_gradients(
                model, some, constants.replacer, gated.final_stream, loss, [constants.table], floats, budget
            )
            constants.step(gradient, 1 - step / STEPS)
        yield Means(constants.table.detach(), {})
