"""What a run leaves for SQL beside its results: its prompts, the model's predictions, and graphs' scores."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial

from circuitkit.circuits.background import Background
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.files import digest
from circuitkit.steps import active, texts
from circuitkit.steps.graphs import found_graphs, needs_norms
from circuitkit.steps.missing import RequestedResults, stored_baselines
from circuitkit.steps.performance import without_bos
from circuitkit.steps.reuse import keep_inputs
from circuitkit.steps.run import Run
from circuitkit.store import results
from circuitkit.store.records import Fields
from circuitkit.study.manifest import found_on_key
from circuitkit.study.setting import Setting

MOST_LISTED = 100_000  # in `attributions`, of scores that are kept as one array


def tables(run: Run, by_model: Sequence[RequestedResults]) -> Fields:
    """Write the tables that the store lacks. Returns the record's fields that name them, and what it
    `uses`.
    """
    settings, scored, uses, own = [], [], set[str](), run.plan.own_settings
    for requested in by_model:
        model = requested.model
        for setting in requested.settings:
            uses.add(run.folder.keep("prompts", setting.texts_key, setting.texts.copy))
            uses.add(keep_inputs(run.folder, setting))
            predictions = _keep_predictions(run, setting, uses)
            if setting in own:
                settings.append(_described(setting) | {"predictions": predictions})
        samples = {result.setting for result in requested.wanted if result.key and result.setting.whole}
        uses.update(keep_inputs(run.folder, sample) for sample in samples)
        probes = [key for doubts in run.plan.ambiguous_answers_on(model) for key in doubts.examples]
        probes += [key for setting in requested.settings for key in without_bos(run, setting)]
        uses.update(f"baselines/{row['file']}" for row in results.baselines_of(run.folder, probes).values())
        scored += _keep_attributions(run, requested, uses)
        for discovery in run.plan.discoveries_on(model):
            uses.update(f"graphs/{key}" for key in discovery.graph_keys(run.study))
        uses.update(
            f"graphs/{job.key}" for job in (*requested.observing, *active.planned(run, model).values())
        )
        generated = [*map(texts.of_baselines, requested.settings), *map(texts.of_result, requested.wanted)]
        uses.update(f"texts/{file}" for some in generated for one in some for file in one.files)
        if needs_norms(run):
            uses.add(f"graphs/{model.norms_key}")
        for marks in {result.candidate.graph.found_on for result in requested.wanted}:
            if key := found_on_key(marks):
                uses.add(f"marks/{key}")
                if not run.folder.has("marks", key):
                    run.folder.write_json("marks", key, {"found_on": sorted(marks)})
    graphs = {
        result.candidate: result.candidate.graph for requested in by_model for result in requested.wanted
    }
    for directions in {graph.directions for graph in graphs.values()} - {None}:
        uses.add(f"graphs/{directions.identity}")
        if not run.folder.has("graphs", directions.identity):
            run.folder.write_json("graphs", directions.identity, {"directions": directions.rows.tolist()})
    sources = {
        one.identity: one.as_data() for graph in graphs.values() for one in graph.dictionaries.values()
    }
    every_setting = [setting for requested in by_model for setting in requested.settings]
    distinct = {x.texts_key for x in every_setting} - {x.texts_key for x in every_setting if x.has_copies}
    fields = {
        "settings": settings,
        "scored": scored,
        "uses": sorted(uses),
        "distinct_prompts": sorted(distinct),
    }
    return fields | ({"dictionaries": sources} if sources else {})


def _described(setting: Setting) -> Fields:
    model = setting.model
    names = {"model": model.label, "task": setting.task.label, "metric": setting.task.metric.name}
    shape = model.card.shape
    graph = {
        "irregular": shape.irregular_as_data(),
        "all_nodes": shape.logits - 1,
        "all_edges": shape.n_edges,
    }
    return names | {"prompts": setting.texts_key, "d_model": model.card.d_model} | asdict(shape) | graph


def _keep_predictions(run: Run, setting: Setting, uses: set[str]) -> str | None:
    """Return their key, or None if a job for its baselines has failed."""
    baselines = stored_baselines(run, setting)
    if not baselines:
        return None
    uses.update(f"baselines/{row['file']}" for row in baselines.values())
    key = digest(setting.keys.examples, [(row["y_clean"], row["y_corrupt"]) for row in baselines.values()])
    key = key if setting.task.has_pairs else digest(key, "unpaired")
    uses.add(run.folder.keep("predictions", key, partial(_predictions, setting, baselines)))
    return key


def _keep_attributions(run: Run, requested: RequestedResults, uses: set[str]) -> list[Fields]:
    """Return which file has each scored graph's."""
    rows, graphs = [], list(_scored_graphs(run, requested))
    keys: dict[int, str] = {}  # selections from one graph share its scores, which are slow to hash
    for task, name, graph in graphs:
        if id(graph.scores) not in keys:
            scores = graph.scores
            keys[id(scores)] = scores.key if isinstance(scores, ScoreTable) else digest(list(scores.items()))
            uses.add(run.folder.keep("attributions", keys[id(graph.scores)], partial(_attributions, graph)))
        key = keys[id(graph.scores)]
        rows.append({"model": requested.model.label, "task": task, "circuit": name, "attributions": key})
    return rows


def _predictions(setting: Setting, baselines: dict[int, Fields]) -> list[Fields]:
    text = setting.model.card.tokens.text
    unpaired = {} if setting.task.has_pairs else {"y_corrupt": None}
    return [
        row | unpaired | {"example": n, "top_tokens": [*map(text, row["top_tokens"])]}
        for n, row in baselines.items()
    ]


def _attributions(graph: Graph) -> list[Fields]:
    if not isinstance(table := graph.scores, ScoreTable):
        return [{"name": name, "score": score} for name, score in table.items()]
    best = table.ranked(Background(table.catalog.shape), absolute=True).best(MOST_LISTED).tolist()
    return [{"name": table.catalog.name(entry), "score": float(table.array[entry])} for entry in best]


def _scored_graphs(run: Run, requested: RequestedResults) -> Iterator[tuple[str, str, Graph]]:
    """Yield each scored graph with its task and name."""
    if run.plan.command == "discover":
        for discovery in run.plan.discoveries_on(requested.model):
            for name, graph in found_graphs(run, discovery).items():
                yield discovery.task.label, name, graph
    for candidate in dict.fromkeys(result.candidate for result in requested.wanted):
        if candidate.graph.scores:
            yield candidate.setting.task.label, candidate.name, candidate.graph
