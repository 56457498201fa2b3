"""Discovery by search: a job finds one circuit, and saves its progress after each round."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy

from circuitkit.circuits.circuit import Circuit, full
from circuitkit.circuits.export import as_data
from circuitkit.circuits.graph import Graph
from circuitkit.discovery import METHODS, search
from circuitkit.engine import Floats
from circuitkit.engine.warm import BatchCache
from circuitkit.errors import InputError, at
from circuitkit.files import MB, digest
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.discover import checked_faithfulness
from circuitkit.steps.graphs import is_done, other_graph
from circuitkit.steps.job import Done, Job
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder
from circuitkit.study.discovery import Discovery

log = logging.getLogger(__name__)
SAVE_EVERY = 5.0  # seconds


@dataclass(frozen=True)
class Search(Job):
    """Its `name` is the method's, and its `size` the first circuit's edges."""

    step = "discover"
    amount: float
    start: Circuit
    examples: list[Example]

    def do(self, folder: Folder) -> Done:
        session, method, checkpoint = self.session(), METHODS[self.name], digest(self.key, "progress")
        warm, sign = BatchCache(self.room(session)), -1 if self.context.metric.lower_is_better else 1

        def values(parent: Circuit, circuits: Sequence[Circuit]) -> Floats:
            scored = session.score(self.examples, circuits, parent=parent, warm=warm)
            if not numpy.isfinite(scored).all():
                raise InputError("some values are NaN or infinite. Check the metric, or use float32.")
            return scored

        def measure(parent: Circuit, circuits: Sequence[Circuit]) -> Sequence[float]:
            return [sign * float(mean) for mean in values(parent, circuits).mean(1)]

        progress, baselines = search.SearchState.starting(self.start), session.baselines(self.examples)
        with at(self.context.task):
            first = values(progress.circuit, [progress.circuit])
        if method.goal == "target":
            checked_faithfulness(self.context.task, baselines, first)
        if warm.overflowed:
            log.warning(
                "%s: the examples do not all fit in %s MB, so some are prepared again for every few trials, "
                "which is many times slower. Raise `memory_mb`, or use fewer examples.",
                self.title,
                f"{warm.room // MB:,}",
            )
        goal = search.Goal(self.amount, *(sign * float(y.mean()) for y in (*baselines, first)))
        if not self.context.fresh and (resumed := folder.find("graphs", checkpoint, folder.read_json)):
            progress = search.SearchState.from_data(resumed, session.model.shape)
        assert method.schedule
        shown, saved = 0, time.monotonic()
        with at(self.context.task):
            for _ in search.rounds(progress, method.schedule, goal, measure):
                advance((gone := self.size - progress.circuit.n_edges) - shown)
                shown = gone
                if time.monotonic() - saved >= SAVE_EVERY:
                    folder.write_json("graphs", checkpoint, progress.as_data())
                    saved = time.monotonic()
        shape, d_model = session.model.shape, session.model.d_model
        graph = Graph(
            edges=progress.circuit.edge_names(), scores=progress.costs, shape=shape, d_model=d_model
        )
        folder.write_json("graphs", self.key, as_data(graph))
        folder.delete("graphs", checkpoint)
        return Done(session.device_name)


def jobs(run: Run, wave: Sequence[Discovery]) -> Iterator[Search]:
    found = {}
    for discovery in (discovery for discovery in wave if discovery.entry.method.schedule):
        if discovery.after and not is_done(run, discovery.after):
            continue  # it has failed
        card, graph = discovery.model.card, other_graph(run, discovery)
        start = graph.fit(card.shape, card.d_model) if graph else full(card.shape)
        context, name = run.context(discovery.model, discovery.task), discovery.entry.method.name
        for _, amount in discovery.entry.picks:
            size = 0 if run.has("graphs", key := discovery.search_key(amount)) else max(start.n_edges, 1)
            found[key] = Search(context, name, key, size, amount, start, discovery.examples)
    yield from found.values()
