"""Discovery: each example's scores in parts, then their mean as a graph, then the size for a target."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.export import as_data
from circuitkit.circuits.formats import from_data
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.score_table import scores_in
from circuitkit.circuits.units import Dictionary
from circuitkit.discovery import METHODS
from circuitkit.discovery.method import Part
from circuitkit.engine import Floats
from circuitkit.errors import InputError
from circuitkit.files import digest
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.statistics import arrays
from circuitkit.steps.graphs import needs_norms
from circuitkit.steps.job import Done, Job, in_shares
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder
from circuitkit.study.discovery import Discovery
from circuitkit.study.models import Model

PARTS_A_JOB = 8
Span = tuple[int, int]
Parts = dict[str, tuple[Span, Span]]  # a part's key -> its examples and its names


@dataclass(frozen=True)
class ScoreParts(Job):
    step = "discover"
    method: str
    options: dict[str, Any]
    catalog: Catalog
    examples: list[Example]
    parts: Parts

    def do(self, folder: Folder) -> Done:
        session, score = self.session(), METHODS[self.method].score
        assert score
        for key, (examples, names) in self.parts.items():
            if self.context.fresh or not folder.has("cache/parts", key):
                part = Part(self.examples[slice(*examples)], range(*names), self.catalog, self.options)
                scores = score(session, part)
                folder.write_array("cache/parts", key, numpy.ascontiguousarray(scores, "float32"))
            advance(1)
        return Done(session.device_name)


@dataclass(frozen=True)
class Average(Job):
    """A positive score means that keeping the edge or node helps the metric."""

    step = "discover"
    catalog: Catalog
    d_model: int
    parts: Parts
    counted: list[bool]  # for each example

    def do(self, folder: Folder) -> Done:
        folder.write_json("graphs", self.key, as_data(self._graph(folder)))
        return Done()

    def _graph(self, folder: Folder) -> Graph:
        is_large, counts = self.catalog.is_large, numpy.array(self.counted, "float64")
        total = numpy.zeros(len(self.catalog), "float32" if is_large else "float64")
        for key, (examples, some) in self.parts.items():
            scores, _ = folder.read_array("cache/parts", key)
            total[slice(*some)] += scores.sum(0) if is_large else counts[slice(*examples)] @ scores
        if not numpy.isfinite(total).all():
            raise InputError(
                f"{self.context.task}: some scores are NaN or infinite. Check the metric, or use float32."
            )
        total *= (-1 if self.context.metric.lower_is_better else 1) / counts.sum()
        return Graph(scores=scores_in(self.catalog, total), shape=self.catalog.shape, d_model=self.d_model)


@dataclass(frozen=True)
class ReachTarget(Job):
    """Double the size until it reaches the target, then bisect. F is not monotone, so a smaller may exist."""

    step = "discover"
    graph: str
    target: float
    greedy: bool
    absolute: bool
    background: list[str]
    dictionaries: dict[str, Dictionary]
    examples: list[Example]

    def do(self, folder: Folder) -> Done:
        session, graph = self.session(), from_data(folder.read_json("graphs", self.graph))
        graph = replace(
            graph, background=self.background, dictionaries=self.dictionaries, d_mlp=session.model.d_mlp
        )
        most = len(graph.ranked())
        baselines, checkpoint = session.baselines(self.examples), digest(self.key, "sizes")
        saved = None if self.context.fresh else folder.find("graphs", checkpoint, folder.read_json)
        tried = saved["tried"] if saved else {}

        @cache
        def faithfulness(size: int) -> float:
            if str(size) not in tried:
                selected = (graph.greedy if self.greedy else graph.top_n)(size, self.absolute)
                values = session.score(
                    self.examples, [selected.fit(session.model.shape, session.model.d_model)]
                )
                tried[str(size)] = checked_faithfulness(self.context.task, baselines, values)[0]
                folder.write_json("graphs", checkpoint, {"tried": tried})
            return float(tried[str(size)])

        def reaches(size: int) -> bool:
            return size == most or faithfulness(size) >= self.target

        low, high = 0, min(1, most)
        while not reaches(high):
            low, high = high + 1, min(2 * high, most)
        size = low + bisect_left(range(low, high), True, key=reaches)
        folder.write_json("graphs", self.key, {"size": size, "faithfulness": faithfulness(size)})
        folder.delete("graphs", checkpoint)
        return Done(session.device_name)


@dataclass(frozen=True)
class WeightNorms(Job):
    step = "discover"

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.heads import weight_norms

        session = self.session()
        folder.write_json("graphs", self.key, {"norms": weight_norms(session.model)})
        return Done(session.device_name)


def checked_faithfulness(task: str, baselines: Floats, values: Floats) -> list[float]:
    clean, corrupt, values = numpy.broadcast_arrays(*baselines, values)
    scores = arrays.scores(clean, corrupt, values, first_copies=range(values.shape[1]))
    if any(score["status"] in ("degenerate", "error") for score in scores):
        clean, corrupt = baselines.mean(1)
        raise InputError(
            f"{task}: the clean and corrupt prompts score {clean:.4g} and {corrupt:.4g}, so no circuit has a "
            "faithfulness to aim at. Use prompts that differ in the behaviour."
        )
    return [score["faithfulness"] for score in scores]


def _spans(total: int, step: int) -> list[Span]:
    return [(start, min(start + step, total)) for start in range(0, total, step)]


class Scored(NamedTuple):
    """A graph that is yet to be made."""

    key: str
    examples: list[Example]
    parts: Parts
    counted: list[bool]


def _to_make(run: Run, discovery: Discovery) -> Iterator[Scored]:
    """A fold takes the scores that each of its examples already has, unless those are kept only as sums."""
    every = range(len(discovery.examples))
    for key, numbers in {discovery.key: every, **discovery.folds(run.study)}.items():
        if run.has("graphs", key):
            continue
        if discovery.catalog.is_large:
            examples = [discovery.examples[number] for number in numbers]
            yield Scored(key, examples, _parts(discovery, key, len(examples)), [True] * len(examples))
        else:
            chosen, parts = set(numbers), _parts(discovery, discovery.key, len(every))
            yield Scored(key, discovery.examples, parts, [number in chosen for number in every])


def _parts(discovery: Discovery, key: str, n_examples: int) -> Parts:
    method, catalog = discovery.entry.method, discovery.catalog
    return {
        digest(key, examples, names): (examples, names)
        for examples in _spans(n_examples, method.examples_a_part)
        for names in _spans(len(catalog), method.names_a_part.get(catalog.level, len(catalog)))
    }


def _by_scores(run: Run, model: Model) -> list[Discovery]:
    """Return the discoveries that score each example."""
    return [discovery for discovery in run.plan.discoveries_on(model) if discovery.entry.method.score]


def _distinct(discoveries: list[Discovery]) -> list[Discovery]:
    """Entries that differ only in their sizes share their scores."""
    return list({discovery.key: discovery for discovery in discoveries}.values())


def scoring_jobs(run: Run, model: Model) -> Iterator[ScoreParts]:
    for discovery in _distinct(_by_scores(run, model)):
        entry, by_parts = (
            discovery.entry,
            {tuple(scored.parts): scored for scored in _to_make(run, discovery)},
        )
        for _, examples, parts, _ in by_parts.values() or [Scored("", [], {}, [])]:
            stored = {} if run.fresh else run.folder.survey("cache/parts", parts)
            # In the order of their hashes: early edges cost the most, which would inflate the time left.
            keys = [key for key in sorted(parts) if key not in stored or stored[key]["broken"]]
            for share in in_shares(keys, min(PARTS_A_JOB, math.ceil(len(keys) / run.n_workers))):
                yield ScoreParts(
                    run.context(model, discovery.task),
                    entry.method.name,
                    key=digest(share),
                    size=len(share),
                    method=entry.method.name,
                    options=entry.own_options,
                    catalog=discovery.catalog,
                    examples=examples,
                    parts={key: parts[key] for key in share},
                )


def averaging_jobs(run: Run, model: Model) -> Iterator[Job]:
    for discovery in _distinct(_by_scores(run, model)):
        if run.log.has_failed_job(model, discovery.task):
            continue
        context, d_model = run.context(model, discovery.task), model.card.d_model
        for key, _, parts, counted in _to_make(run, discovery):
            yield Average(context, "graph", key, 1, discovery.catalog, d_model, parts, counted)
    if needs_norms(run):
        context, size = (
            run.context(model, run.plan.settings[0].task),
            int(not run.has("graphs", model.norms_key)),
        )
        yield WeightNorms(context, "weight norms", model.norms_key, size)


def sizing_jobs(run: Run, wave: Sequence[Discovery]) -> Iterator[ReachTarget]:
    jobs = {}
    for discovery in wave:
        if discovery.entry.method.schedule or not run.has("graphs", discovery.key):  # or it has failed
            continue
        for target in discovery.entry.target:
            key = discovery.target_key(target)
            jobs[key] = ReachTarget(
                run.context(discovery.model, discovery.task),
                "target",
                key,
                size=int(not run.has("graphs", key)),
                graph=discovery.key,
                target=target,
                greedy=discovery.entry.greedy,
                absolute=discovery.entry.absolute,
                background=discovery.entry.kept_beside,
                dictionaries=discovery.dictionaries,
                examples=discovery.examples,
            )
    yield from jobs.values()
