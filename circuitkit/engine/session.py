"""A loaded model with a metric and a memory budget: what every job starts from."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.circuit import Circuit
from circuitkit.engine import Floats
from circuitkit.engine.answers import added, parts_of
from circuitkit.engine.attribution import part_scores
from circuitkit.engine.baselines import score_baselines
from circuitkit.engine.metric import Metric
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.scoring import Scoring, Work
from circuitkit.engine.units.attribution import unit_scores
from circuitkit.engine.units.coders import Load, coder_of, no_dictionaries
from circuitkit.engine.units.splitter import Splitter, units_in
from circuitkit.engine.warm import BatchCache
from circuitkit.interventions import PATCHING
from circuitkit.prompts.example import Example


@dataclass(frozen=True)
class Session:
    model: Network
    metric: Metric
    budget: int | None = None  # bytes for activations
    load: Load = no_dictionaries

    @property
    def on_gpu(self) -> bool:
        return self.model.device.type == "cuda"

    @property
    def device_name(self) -> str:
        return f"cuda ({torch.cuda.get_device_name(self.model.device)})" if self.on_gpu else "cpu"

    def splitter(self, circuits: Iterable[Circuit], mean_set: Sequence[Example] = ()) -> Splitter:
        """Prepare the units of these circuits. The splitter keeps their means."""
        return Splitter(self.model, units_in(circuits), self.load, mean_set, self.budget)

    def baselines(self, examples: Sequence[Example]) -> Floats:
        """Return [2, example]: the values on the clean and the corrupt prompts."""
        parts, owners = parts_of(examples)
        return added(score_baselines(self.model, parts, self.metric, self.budget).double(), owners, 1).numpy()

    def score(
        self,
        examples: Sequence[Example],
        circuits: Sequence[Circuit],
        replacer: Replacer | None = None,
        parent: Circuit | None = None,
        warm: BatchCache | None = None,
        splitter: Splitter | None = None,
    ) -> Floats:
        """Return [circuit, example], by default under patching.

        Under a mean, units need a `splitter` with its set.
        """
        replacer, splitter = replacer or Replacer(PATCHING.name), splitter or self.splitter(circuits)
        work = Work(examples, circuits, replacer, splitter, parent, warm)
        return Scoring(self.model, self.metric, work).values().numpy()

    def attributions(
        self,
        examples: Sequence[Example],
        points: Sequence[float],
        catalog: Catalog,
        by_relevance: bool = False,
    ) -> Floats:
        """Return [example, entry]; or, of a large catalog, [1, entry]: their sum. See `part_scores`."""
        parts, owners = parts_of(examples)
        with self.model.by_relevance() if by_relevance else nullcontext(self.model) as model:
            if catalog.sites:
                coders = [coder_of(model, site, self.load) for site in catalog.sites]
                scores = unit_scores(model, parts, self.metric, points, coders, catalog.wheres, self.budget).T
            else:
                scores = part_scores(model, parts, self.metric, points, catalog, self.budget)
        return (scores.T.reshape(1, -1) if catalog.is_large else added(scores, owners, 0)).numpy()
