"""Learning a ranking of gates whose top k are a good circuit, for some sizes k or for all.

As in Matryoshka attribution (arXiv:2609.25518), each step draws a size k, opens about the best k gates, and
moves the scores near that threshold. Here most gates are exactly 0 or 1, and those far below the threshold
are not computed at all. docs/reference/discovery.md has the recipe.
"""

import io
import math
import random
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from circuitkit.circuits.background import Background
from circuitkit.circuits.units import UnitSpace
from circuitkit.engine import Floats
from circuitkit.engine.batches import default_budget
from circuitkit.engine.metric import Metric
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.units.splitter import Splitter
from circuitkit.prompts.example import Example
from circuitkit.training import MaskObjective
from circuitkit.training.constants import Constants, first_constants
from circuitkit.training.gates import Gates
from circuitkit.training.losses import Divergence, LastBatch, drawn, loss_and_gradients, signed
from circuitkit.training.recipes import recipe_for

GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over 0 to 1, however few they are
FIRST_STEPS = 8  # of the warm start
# If no sizes are asked for, k is up to so many times the root of the number of gates. Its share of that is a
# uniform number to the power of the skew.
LARGEST, SKEW = 13.0, 1.6
SIZES_A_DRAW = 2  # at most so many steps in a row take the same examples, and share their replacements
AVOIDED_COST = 30.0  # in gates
MEMORY = 0.97  # what a step leaves of the sums that curvatures are estimated from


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
        aim: MaskObjective,
        budget: int | None = None,
    ) -> None:
        """Under a trained intervention, the constants are learned along with the gates."""
        self._model, self._gates, self._examples, self._loss = gates.model, gates, examples, loss
        self._aim, self._budget, self._recipe = aim, budget, recipe_for(aim.sizes)
        self._constants = None
        if replacer.intervention.trained:
            self._constants = Constants(first_constants(gates.splitter, examples, budget))
        self._replacer = self._constants.replacer if self._constants else replacer
        self._last_batch = LastBatch() if _steps_a_draw(aim) > 1 and not self._constants else None
        self._free = torch.from_numpy(gates.free).nonzero()[:, 0]  # the entries that the scores are of
        costs = torch.ones(len(gates.free))
        costs[list(aim.avoided)] = AVOIDED_COST
        self._costs, self._scores = costs[self._free], torch.zeros(len(self._free))
        self._adam = torch.optim.SparseAdam([self._scores], self._recipe.rate, (0.9, 0.99), eps=1e-3)
        self._sums = torch.zeros(2, len(self._free))  # for `_curvatures`
        self.curve: list[Point] = []

    def warm_start(self) -> None:
        """A score starts from the size of its gate's gradient, with all gates ajar."""
        total, every = torch.zeros_like(self._scores), torch.arange(len(self._free))
        for step in range(FIRST_STEPS):
            gates = torch.full_like(total, (step + 0.5) / FIRST_STEPS)
            total += self._gradients(every, gates, step)[1][0].cpu().abs()
        floor = 1e-12 * float(total.max()) + torch.finfo(total.dtype).tiny
        self._scores.copy_(((total + floor) / self._costs).log())

    def step(self) -> None:
        recipe, aim, number = self._recipe, self._aim, len(self.curve)
        share_left = 1 - number / aim.n_steps
        now = partial(recipe.at, share_left=share_left)
        size = self._size(number, now(recipe.spread))
        n_computed = round(now(recipe.computed_times) * size + now(recipe.computed_more))
        scores, chosen = self._scores.topk(min(n_computed, len(self._scores)))
        costs = self._costs[chosen]
        above = scores - scores[(costs.cumsum(0) < size).sum()]

        seed = random.Random(f"{aim.seed} step {number}").getrandbits(63)
        noise = torch.rand(len(chosen), generator=torch.Generator().manual_seed(seed)).logit(1e-6)
        gates = (0.5 + (above + now(recipe.noise) * noise) / now(recipe.ramp)).clamp(0, 1)
        loss, (gradient, *at_constants) = self._gradients(
            chosen, gates, FIRST_STEPS + number // _steps_a_draw(aim)
        )
        gradient = gradient.cpu().float()
        if aim.objective == "kl" and any(recipe.curvature):
            # What opening a gate does to a quadratic loss is the gradient that it would have if half open.
            gradient += now(recipe.curvature) * self._curvatures(chosen, gradient, loss) * (0.5 - gates)

        self._move(chosen, _at_scores(gradient, above / now(recipe.reach), costs), share_left)
        if self._constants:
            self._constants.step(at_constants[0], share_left)
        self.curve.append(Point(size, loss))

    def _size(self, step: int, spread: float) -> int:
        """Draw the step's k. The sizes that were asked for take turns."""
        sizes, n_gates = self._aim.sizes, len(self._free)
        share = (random.Random(self._aim.seed).random() + step * GOLDEN) % 1
        if sizes:
            size = sizes[step % len(sizes)] * math.exp(spread * (2 * share - 1))
        else:
            size = min(n_gates, round(LARGEST * math.sqrt(n_gates))) * share**SKEW
        return min(max(1, round(size)), n_gates)

    def _curvatures(self, chosen: Tensor, gradient: Tensor, loss: float) -> Tensor:
        """Estimate the KL's second derivative at each of these gates, at no cost.

        An example's squared gradient is about that derivative times twice its KL.
        """
        scale = torch.full_like(gradient, 2 * loss / min(self._recipe.examples_a_step, len(self._examples)))
        self._sums[:, chosen] = MEMORY * self._sums[:, chosen] + torch.stack([gradient.square(), scale])
        squares, scales = self._sums[:, chosen]
        return torch.where(scales > 0, squares / scales, 0)

    def _gradients(self, chosen: Tensor, gates: Tensor, draw: int) -> tuple[float, list[Tensor]]:
        """Return the loss, and its gradient at the gates and at any constants."""
        model, rng = self._model, random.Random(f"{self._aim.seed} donors {draw}")
        examples = drawn(self._examples, self._aim.seed, draw, self._recipe.examples_a_step)
        examples = [rng.choice(self._replacer.draws(example)) for example in examples]
        gates = gates.to(model.device, model.dtype, copy=True).requires_grad_()
        length = max(len(example.clean) for example in examples)
        final_stream, floats = self._gates.wire(self._free[chosen].numpy(), gates, length)
        leaves = [gates, self._constants.table] if self._constants else [gates]
        return loss_and_gradients(
            model,
            examples,
            self._replacer,
            final_stream,
            self._loss,
            leaves,
            floats,
            self._budget,
            self._last_batch,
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
        torch.save((state, self._sums, [tuple(point) for point in self.curve]), buffer := io.BytesIO())
        return numpy.frombuffer(buffer.getbuffer(), numpy.uint8)

    def resume(self, saved: NDArray[numpy.uint8]) -> None:
        state, self._sums, curve = torch.load(io.BytesIO(saved.tobytes()), "cpu", weights_only=True)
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
    room: int = 0,
) -> Mask:
    """Set up an untrained mask. Under noising, a circuit does well by bringing about the corrupt run.

    A step is fastest as one batch, for which it may take `room` bytes unless the session has a budget.
    """
    model, how, sites = session.model, replacer.intervention, aim.catalog.sites
    destroys = how.is_splice and not how.on_corrupt
    loss: Metric = signed(session.metric, 1 if lower_is_better != destroys else -1)
    if aim.objective == "kl":
        draws = range(FIRST_STEPS + math.ceil(aim.n_steps / _steps_a_draw(aim)))
        used = [
            x
            for draw in draws
            for x in drawn(examples, aim.seed, draw, recipe_for(aim.sizes).examples_a_step)
        ]
        loss = Divergence(model, used, session.budget, corrupt=destroys)
    space = UnitSpace(model.shape, model.d_mlp, tuple(site for site in sites if site.dictionary))
    background = Background.of(aim.background, model.shape, how.is_splice, space)
    wanted = {site: numpy.arange(site.width) for site in sites}
    gates = Gates(Splitter(model, wanted, session.load, mean_set, session.budget), aim.catalog, background)
    return Mask(gates, examples, replacer, loss, aim, session.budget or max(room, default_budget(model)))


def _steps_a_draw(aim: MaskObjective) -> int:
    return max(1, min(len(aim.sizes), SIZES_A_DRAW))


def _at_scores(at_gates: Tensor, above: Tensor, costs: Tensor) -> Tensor:
    """Carry the gradient to the scores as if the gates were sigmoid(above), with a threshold that moves to
    keep their cost as it is.

    It is scaled by the usual gradient at the threshold, since a small circuit's loss dwarfs a large one's.
    """
    slope = above.sigmoid() * (1 - above.sigmoid())
    price = (slope * at_gates).sum() / (slope * costs).sum()
    usual = (slope * at_gates.abs()).sum() / (slope * costs).sum()
    return slope * (at_gates / costs - price) / (usual + torch.finfo(usual.dtype).tiny)
