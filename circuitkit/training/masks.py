"""Learning a ranking of gates whose every top k is a good circuit.

As in Matryoshka attribution (arXiv:2609.25518), each step draws a size k, opens about the best k gates, and
moves the scores near that threshold. Here most gates are exactly 0 or 1, and those far below the threshold
are not computed at all. docs/reference/discovery.md has the recipe.
"""

import io
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from circuitkit.circuits.background import Background
from circuitkit.circuits.units import UnitSpace
from circuitkit.engine import Floats
from circuitkit.engine.metric import Metric
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.units.splitter import Splitter
from circuitkit.prompts.example import Example
from circuitkit.training import MaskObjective
from circuitkit.training.constants import Constants, first_constants
from circuitkit.training.gates import Gates
from circuitkit.training.losses import Divergence, drawn, loss_and_gradients, signed

GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over 0 to 1, however few they are


@dataclass(frozen=True)
class Hyperparameters:
    """Scores are on the scale of the logarithm of a gate's worth."""

    examples_a_step: int = 4
    first_steps: int = 8  # of the warm start
    rate: float = 0.12  # Adam's, which falls to 0
    # These three fall from their first value to their last, so that the gates harden.
    ramp: tuple[float, float] = (2.0, 0.7)  # the span of scores, about the threshold, over which a gate opens
    noise: tuple[float, float] = (0.15, 0.1)  # the scale of the logistic noise on each score
    reach: tuple[float, float] = (0.5, 0.35)  # a gradient falls by e with each such way from the threshold
    largest: float = 13.0  # the largest k, over the root of the number of gates
    skew: float = 1.6  # k is the largest times a uniform number to this power
    n_computed: tuple[int, int] = (2, 400)  # so many times k, and so many more
    avoided_cost: float = 30.0  # in gates


RECIPE = Hyperparameters()


class Point(NamedTuple):
    """This is a point of the training curve."""

    size: int
    loss: float


class Mask:
    def __init__(
        self,
        gates: Gates,
        examples: Sequence[Example],
        replacer: Replacer,
        loss: Metric,
        n_steps: int,
        seed: int,
        avoided: Sequence[int] = (),
        budget: int | None = None,
        recipe: Hyperparameters = RECIPE,
    ) -> None:
        """Under a trained intervention, the constants are learned along with the gates."""
        self._model, self._gates, self._examples, self._loss = gates.model, gates, examples, loss
        self._n_steps, self._seed, self._budget, self._recipe = n_steps, seed, budget, recipe
        self._constants = None
        if replacer.intervention.trained:
            self._constants = Constants(first_constants(gates.splitter, examples, budget))
        self._replacer = self._constants.replacer if self._constants else replacer
        self._free = torch.from_numpy(gates.free).nonzero()[:, 0]  # the entries that the scores are of
        costs = torch.ones(len(gates.free))
        costs[list(avoided)] = recipe.avoided_cost
        self._costs, self._scores = costs[self._free], torch.zeros(len(self._free))
        self._adam = torch.optim.SparseAdam([self._scores], recipe.rate, (0.9, 0.99), eps=1e-3)
        self.largest = min(len(self._free), round(recipe.largest * math.sqrt(len(self._free))))
        self.curve: list[Point] = []

    def warm_start(self) -> None:
        """A score starts from the size of its gate's gradient, with all gates ajar."""
        n_steps, every = self._recipe.first_steps, torch.arange(len(self._free))
        total = torch.zeros_like(self._scores)
        for step in range(n_steps):
            gates = torch.full_like(total, (step + 0.5) / n_steps)
            total += self._gradients(every, gates, step)[1][0].cpu().abs()
        floor = 1e-12 * float(total.max()) + torch.finfo(total.dtype).tiny
        self._scores.copy_(((total + floor) / self._costs).log())

    def step(self) -> None:
        recipe, number = self._recipe, len(self.curve)
        rng = random.Random(f"{self._seed} step {number}")
        share = (random.Random(self._seed).random() + number * GOLDEN) % 1
        size = max(1, round(self.largest * share**recipe.skew))
        times, more = recipe.n_computed
        scores, chosen = self._scores.topk(min(times * size + more, len(self._scores)))
        costs = self._costs[chosen]
        above = scores - scores[(costs.cumsum(0) < size).sum()]

        share_left = 1 - number / self._n_steps
        spans = recipe.ramp, recipe.noise, recipe.reach
        ramp, noise, reach = (last + (first - last) * share_left**2 for first, last in spans)
        uniform = torch.rand(len(chosen), generator=torch.Generator().manual_seed(rng.getrandbits(63)))
        gates = (0.5 + (above + noise * uniform.logit(1e-6)) / ramp).clamp(0, 1)
        loss, (gradient, *at_constants) = self._gradients(chosen, gates, recipe.first_steps + number)

        self._move(chosen, _at_scores(gradient.cpu().float(), above / reach, costs), share_left)
        if self._constants:
            self._constants.step(at_constants[0], share_left)
        self.curve.append(Point(size, loss))

    def _gradients(self, chosen: Tensor, gates: Tensor, step: int) -> tuple[float, list[Tensor]]:
        """Return the loss, and its gradient at the gates and at any constants."""
        model, rng = self._model, random.Random(f"{self._seed} donors {step}")
        examples = drawn(self._examples, self._seed, step, self._recipe.examples_a_step)
        examples = [rng.choice(self._replacer.draws(example)) for example in examples]
        gates = gates.to(model.device, model.dtype).requires_grad_()
        length = max(len(example.clean) for example in examples)
        final_stream, floats = self._gates.wire(self._free[chosen].numpy(), gates, length)
        leaves = [gates, self._constants.table] if self._constants else [gates]
        return loss_and_gradients(
            model, examples, self._replacer, final_stream, self._loss, leaves, floats, self._budget
        )

    def _move(self, chosen: Tensor, gradient: Tensor, share_left: float) -> None:
        self._scores.grad = torch.sparse_coo_tensor(
            chosen[None], gradient, self._scores.shape, check_invariants=False
        )
        self._adam.param_groups[0]["lr"] = self._recipe.rate * share_left
        self._adam.step()

    def scores(self) -> Floats:
        """Return [entry]: from 1 for the best, down to 0 for the background."""
        scores = torch.zeros(len(self._gates.free), dtype=torch.float64)
        scores[self._free] = (self._scores - self._scores.max()).double().exp()
        return scores.numpy()

    def _learned(self) -> list[tuple[Tensor, torch.optim.Optimizer]]:
        constants = [(self._constants.table, self._constants.adam)] if self._constants else []
        return [(self._scores, self._adam), *constants]

    def saved(self) -> NDArray[numpy.uint8]:
        """Return all that `resume` needs to take the same steps from here on."""
        state = [(values.detach(), adam.state_dict()) for values, adam in self._learned()]
        torch.save((state, [tuple(point) for point in self.curve]), buffer := io.BytesIO())
        return numpy.frombuffer(buffer.getbuffer(), numpy.uint8)

    def resume(self, saved: NDArray[numpy.uint8]) -> None:
        state, curve = torch.load(io.BytesIO(saved.tobytes()), "cpu", weights_only=True)
        for (values, adam), (old_values, old_adam) in zip(self._learned(), state, strict=True):
            values.detach().copy_(old_values)
            adam.load_state_dict(old_adam)
        self.curve = [Point(*point) for point in curve]


def new_mask(
    session: Session,
    examples: Sequence[Example],
    replacer: Replacer,
    aim: MaskObjective,
    lower_is_better: bool,
    mean_set: Sequence[Example] = (),
) -> Mask:
    """Set up an untrained mask. Under noising, a circuit does well by bringing about the corrupt run."""
    model, how, sites = session.model, replacer.intervention, aim.catalog.sites
    destroys = how.is_splice and not how.on_corrupt
    loss: Metric = signed(session.metric, 1 if lower_is_better != destroys else -1)
    if aim.objective == "kl":
        loss = Divergence(model, examples, session.budget, corrupt=destroys)
    space = UnitSpace(model.shape, model.d_mlp, tuple(site for site in sites if site.dictionary))
    background = Background.of(aim.background, model.shape, how.is_splice, space)
    wanted = {site: numpy.arange(site.width) for site in sites}
    gates = Gates(Splitter(model, wanted, session.load, mean_set, session.budget), aim.catalog, background)
    return Mask(gates, examples, replacer, loss, aim.n_steps, aim.seed, aim.avoided, session.budget)


def _at_scores(at_gates: Tensor, above: Tensor, costs: Tensor) -> Tensor:
    """Carry the gradient to the scores as if the gates were sigmoid(above), with a threshold that moves to
    keep their cost as it is.

    It is scaled by the usual gradient at the threshold, since a small circuit's loss dwarfs a large one's.
    """
    slope = above.sigmoid() * (1 - above.sigmoid())
    price = (slope * at_gates).sum() / (slope * costs).sum()
    usual = (slope * at_gates.abs()).sum() / (slope * costs).sum()
    return slope * (at_gates / costs - price) / (usual + torch.finfo(usual.dtype).tiny)
