"""From the graphs that discovery has stored to the circuits that a run scores."""

from dataclasses import replace

from circuitkit.audit.subject import Folds
from circuitkit.circuits.formats import from_data
from circuitkit.circuits.graph import Graph
from circuitkit.steps.run import Run
from circuitkit.study.circuits import with_edits
from circuitkit.study.discovery import Discovery
from circuitkit.study.models import Model
from circuitkit.study.wanted import Candidate, Training, fit


def is_done(run: Run, discovery: Discovery) -> bool:
    return all(run.has("graphs", key) for key in discovery.graph_keys(run.study))


def needs_norms(run: Run) -> bool:
    return run.study.needs("norms") and run.plan.command == "run"


def has_all_graphs(run: Run, model: Model) -> bool:
    """Say whether discovery has nothing left to do."""
    if needs_norms(run) and not run.has("graphs", model.norms_key):
        return False
    return all(is_done(run, discovery) for discovery in run.plan.discoveries_on(model))


def found_graphs(run: Run, discovery: Discovery, key: str | None = None) -> dict[str, Graph]:
    """Return by name the circuits that an entry selects from its stored scores. `key` may be a fold's."""

    def stored(key: str) -> Graph:
        graph = from_data(run.folder.read_json("graphs", key))
        return discovery.model.fitted(
            replace(graph, found_on=discovery.seen, dictionaries=discovery.dictionaries)
        )

    if discovery.entry.method.schedule:
        return dict(zip(discovery.names, map(stored, discovery.graph_keys(run.study)), strict=True))
    graph, picked = stored(key or discovery.key), []
    for kind, amount in discovery.entry.picks:
        if kind == "target":
            size = run.folder.read_json("graphs", discovery.target_key(amount))["size"]
            picked.append(discovery.entry.select(graph, "edges" if graph.scores_edges else "nodes", size))
        else:
            picked.append(discovery.entry.select(graph, kind, amount))
    return dict(zip(discovery.names, picked or [discovery.entry.with_background(graph)], strict=True))


def other_graph(run: Run, discovery: Discovery) -> Graph | None:
    """Return its `start`, or what it is to `avoid`."""
    if discovery.after:
        return found_graphs(run, discovery.after)[discovery.entry.other_circuit or ""]
    return discovery.other


def _training(run: Run, discovery: Discovery) -> Training | None:
    if not discovery.trained_on:
        return None
    steps, entry = run.folder.read_json("graphs", discovery.curve_key)["steps"], discovery.entry
    objective = entry.own_options["objective"]
    return Training(discovery.trained_on, objective, steps, entry.avoid, other_graph(run, discovery))


def candidates(run: Run, model: Model) -> list[Candidate]:
    """Return the circuits from files, those that discovery has found so far, and their edits."""
    known = [candidate for candidate in run.plan.candidates if candidate.setting.model is model]
    for discovery in run.plan.discoveries_on(model):
        if discovery.scored_on and is_done(run, discovery):
            by_fold = [found_graphs(run, discovery, key) for key in discovery.folds(run.study)]
            training = _training(run, discovery)
            for name, graph in found_graphs(run, discovery).items():
                candidate = fit(discovery.scored_on, name, graph, curves=not graph.marks_circuit)
                folds = Folds([found[name] for found in by_fold], len(discovery.examples))
                known.append(
                    replace(
                        candidate,
                        found=discovery.description,
                        is_discovered=True,
                        folds=folds,
                        training=training,
                    )
                )
    return with_edits(run.study, run.log, known)
