"""Discovery by a learned mask: a job trains one, and saves its state as it goes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from circuitkit.circuits.export import as_data
from circuitkit.circuits.graph import Graph, claim_in
from circuitkit.circuits.score_table import scores_in
from circuitkit.errors import at
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.graphs import is_done, other_graph
from circuitkit.steps.job import SAVE_SECONDS, Done, Job
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder
from circuitkit.study.discovery import Discovery
from circuitkit.training import MaskObjective


@dataclass(frozen=True)
class TrainMask(Job):
    """Its `size` is its number of steps."""

    step = "discover"
    aim: MaskObjective
    intervention: str
    examples: list[Example]
    mean_set: list[Example]
    curve: str | None  # the key to store the training curve under

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.means import compute_means
        from circuitkit.engine.replacement import Replacer
        from circuitkit.training.masks import new_mask

        session, context, checkpoint = self.session(), self.context, digest(self.key, "training state")
        means = compute_means(session.model, self.mean_set, session.budget) if self.mean_set else None
        replacer = Replacer(self.intervention, means, context.process_weights)
        mask = new_mask(
            session,
            self.examples,
            replacer,
            self.aim,
            context.metric.lower_is_better,
            self.mean_set,
            self.room(session),
        )
        with at(context.task):
            if not context.fresh and (saved := folder.find("cache/parts", checkpoint, folder.read_array)):
                mask.resume(saved[0])
                advance(len(mask.curve))
            else:
                mask.warm_start()
            since = time.monotonic()
            while len(mask.curve) < self.aim.n_steps:
                mask.step()
                if time.monotonic() - since >= SAVE_SECONDS:
                    folder.write_array("cache/parts", checkpoint, mask.saved())
                    since = time.monotonic()
                advance(1)

        scores = scores_in(self.aim.catalog, mask.scores())
        graph = Graph(scores=scores, shape=session.model.shape, d_model=session.model.d_model)
        if self.curve:
            folder.write_json("graphs", self.curve, {"steps": mask.curve})
        folder.write_json("graphs", self.key, as_data(graph))
        folder.delete("cache/parts", checkpoint)
        return Done(session.device_name, also_written=[self.curve] if self.curve else [])


def jobs(run: Run, wave: Sequence[Discovery]) -> Iterator[TrainMask]:
    """A fold has a mask of its own."""
    found = {}
    for discovery in wave:
        if not (setting := discovery.trained_on) or (discovery.after and not is_done(run, discovery.after)):
            continue
        entry, options, [intervention] = discovery.entry, discovery.entry.own_options, setting.interventions
        avoided = _avoided(run, discovery)
        aim = MaskObjective(
            discovery.catalog,
            options["objective"],
            options["steps"],
            setting.seed,
            entry.kept_beside,
            avoided,
            entry.mask_sizes,
        )
        for key, numbers in {
            discovery.key: range(len(discovery.examples)),
            **discovery.folds(run.study),
        }.items():
            curve = discovery.curve_key if key == discovery.key else None
            found[key] = TrainMask(
                run.context(discovery.model, discovery.task),
                entry.method.name,
                key,
                size=0 if run.has("graphs", key) and run.has("graphs", curve or key) else aim.n_steps,
                aim=aim,
                intervention=intervention,
                examples=[discovery.examples[number] for number in numbers],
                mean_set=setting.means.prompts if setting.means and INTERVENTIONS[intervention].means else [],
                curve=curve,
            )
    yield from found.values()


def _avoided(run: Run, discovery: Discovery) -> list[int]:
    """Return its entries in the catalog, at every position. Its background is no part of it."""
    if not (graph := other_graph(run, discovery)):
        return []
    claim = claim_in(graph, graph.fit(discovery.model.card.shape, discovery.model.card.d_model))
    return discovery.catalog.entries_of(claim.names(discovery.entry.finds_nodes))
