"""The engine as the rest of circuitkit sees it: a model, a metric and a budget."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy
import torch
from torch import Tensor

from circuitkit.circuits.background import Background
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import Position
from circuitkit.circuits.shape import HEAD_PARTS, Shape
from circuitkit.circuits.units import Unit, UnitSite, UnitSpace
from circuitkit.engine import Floats, baselines, heads, logits, relevance
from circuitkit.engine.answers import added, parts_of
from circuitkit.engine.attribution import part_scores
from circuitkit.engine.baselines import Prediction
from circuitkit.engine.means import Groups, Means, MeanSums, compute_means
from circuitkit.engine.metric import Metric, Read
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.scoring import Scoring
from circuitkit.engine.training import Aim
from circuitkit.engine.training.constants import train_constants
from circuitkit.engine.training.gates import Gates
from circuitkit.engine.training.losses import Divergence, signed
from circuitkit.engine.training.masks import Mask
from circuitkit.engine.units.attribution import unit_scores
from circuitkit.engine.units.coders import Coder, Load, no_dictionaries
from circuitkit.engine.units.observation import Fit, UnitFacts, observe_units
from circuitkit.engine.units.splitter import Splitter, units_in
from circuitkit.engine.warm import Warm
from circuitkit.engine.weights import Weights
from circuitkit.interventions import PATCHING
from circuitkit.prompts.example import Example


def _no_metric(weights: Weights, examples: Sequence[Example]) -> Read:
    raise ValueError("This session has no metric, and gives only logits.")


@dataclass(frozen=True)
class Session:
    weights: Weights
    metric: Metric = _no_metric
    budget: int | None = None  # bytes for activations
    load: Load = no_dictionaries

    @property
    def shape(self) -> Shape:
        return self.weights.shape

    @property
    def on_gpu(self) -> bool:
        return self.weights.device.type == "cuda"

    @property
    def device_name(self) -> str:
        return f"cuda ({torch.cuda.get_device_name(self.weights.device)})" if self.on_gpu else "cpu"

    def by_relevance(self) -> "Session":
        """With the backward pass of RelP."""
        return replace(self, weights=relevance.by_relevance(self.weights))

    def constants(
        self, prompts: Sequence[Example], circuits: Sequence[Circuit], seed: int
    ) -> Iterator[Means]:
        """For `optimal`: each circuit's, as they are trained."""
        return (
            Means(table, {})
            for table in train_constants(self.weights, self.load, prompts, circuits, seed, self.budget)
        )

    def splitter(self, circuits: Iterable[Circuit], mean_set: Sequence[Example] = ()) -> Splitter:
        """For their units. It keeps their means."""
        return Splitter(self.weights, units_in(circuits), self.load, mean_set, self.budget)

    def observe_units(
        self, examples: Sequence[Example], circuit: Circuit, units: Sequence[Unit]
    ) -> tuple[dict[Unit, UnitFacts], dict[UnitSite, Fit]]:
        return observe_units(self.splitter([circuit]), examples, units, self.budget)

    def mask(
        self,
        examples: Sequence[Example],
        replacer: Replacer,
        aim: Aim,
        lower_is_better: bool,
        mean_set: Sequence[Example] = (),
    ) -> Mask:
        """Yet to be trained. Under noising, a circuit does well by bringing about the corrupt run."""
        weights, how = self.weights, replacer.intervention
        destroys = how.is_splice and not how.on_corrupt
        loss: Metric = signed(self.metric, 1 if lower_is_better != destroys else -1)
        if aim.objective == "kl":
            loss = Divergence(weights, examples, self.budget, corrupt=destroys)
        sites = aim.catalog.sites
        space = UnitSpace(self.shape, weights.d_mlp, tuple(site for site in sites if site.dictionary))
        background = Background.of(aim.background, self.shape, how.is_splice, space)
        wanted = {site: numpy.arange(site.width) for site in sites}
        gates = Gates(Splitter(weights, wanted, self.load, mean_set, self.budget), aim.catalog, background)
        return Mask(gates, examples, replacer, loss, aim.n_steps, aim.seed, aim.avoided, self.budget)

    def baselines(self, examples: Sequence[Example]) -> Floats:
        """[2, example]: clean and corrupt."""
        parts, owners = parts_of(examples)
        values = baselines.score_baselines(self.weights, parts, self.metric, self.budget)
        return added(values.double(), owners, 1).numpy()

    def predictions(self, examples: Sequence[Example]) -> list[Prediction]:
        return baselines.predict(self.weights, examples, self.metric, self.budget)

    def observe(
        self,
        examples: Sequence[Example],
        nodes: Sequence[int],
        positions: Sequence[Position],
        process_weights: bool,
    ) -> heads.Observed:
        return heads.observe(self.weights, examples, nodes, positions, process_weights, self.budget)

    def weight_norms(self) -> list[float]:
        """The Frobenius norm of each head's four matrices, and of each MLP's, in the order of the nodes."""
        norms = []
        for layer in self.weights.layers:
            attention, mlp = layer.attention, layer.mlp
            for head, w_out in enumerate(attention.w_out):
                w_in = [attention.w_qkv[attention.projection(part, head)] for part in HEAD_PARTS]
                norms.append(_norm([w_out, *w_in]))
            if self.shape.mlps:
                norms.append(_norm([linear.weight for linear in (mlp.up, mlp.down, mlp.gate) if linear]))
        return norms

    def means(self, prompts: Sequence[Example]) -> Means:
        return compute_means(self.weights, prompts, self.budget)

    def mean_sums(self, prompts: Sequence[Example], positional: bool = True) -> MeanSums:
        """For a caller that adds the prompts a few at a time."""
        return MeanSums(self.weights, prompts, positional)

    def stored_means(self, table: Floats, groups: Groups) -> Means:
        return Means(torch.from_numpy(table).to(self.weights.device), groups)

    def replacer(self, intervention: str, means: Means | None, process_weights: bool) -> Replacer:
        return Replacer(intervention, means, process_weights)

    def scoring(
        self,
        examples: Sequence[Example],
        circuits: Sequence[Circuit],
        replacer: Replacer | None = None,
        parent: Circuit | None = None,
        warm: Warm | None = None,
        splitter: Splitter | None = None,
    ) -> Scoring:
        """By default under patching. Under a mean, units need a `splitter` that has the mean set."""
        replacer, splitter = replacer or Replacer(PATCHING.name), splitter or self.splitter(circuits)
        return Scoring(
            self.weights, examples, circuits, replacer, self.metric, self.budget, parent, warm, splitter
        )

    def score(
        self,
        examples: Sequence[Example],
        circuits: Sequence[Circuit],
        replacer: Replacer | None = None,
        parent: Circuit | None = None,
        warm: Warm | None = None,
        splitter: Splitter | None = None,
    ) -> Floats:
        """[circuit, example]"""
        return self.scoring(examples, circuits, replacer, parent, warm, splitter).values().numpy()

    def circuit_logits(
        self, examples: Sequence[Example], circuit: Circuit, replacer: Replacer, splitter: Splitter
    ) -> Tensor:
        """[example, position, vocab]"""
        return logits.circuit_logits(self.weights, examples, circuit, replacer, splitter)

    def clean_logits(self, examples: Sequence[Example]) -> Tensor:
        """[example, position, vocab]"""
        return logits.clean_logits(self.weights, examples)

    def attributions(self, examples: Sequence[Example], points: Sequence[float], catalog: Catalog) -> Floats:
        """[example, entry]; or, of a large catalog, [1, entry]: their sum. See `part_scores`."""
        weights, (parts, owners) = self.weights, parts_of(examples)
        if catalog.sites:
            coders = [Coder(weights, site, self.load) for site in catalog.sites]
            scores = unit_scores(weights, parts, self.metric, points, coders, catalog.wheres, self.budget)
            return scores.view(1, -1).numpy()
        scores = part_scores(weights, parts, self.metric, points, catalog, self.budget)
        return (scores.T.reshape(1, -1) if catalog.is_large else added(scores, owners, 0)).numpy()


def _norm(matrices: list[Tensor]) -> float:
    return math.hypot(*(float(matrix.float().norm()) for matrix in matrices))
