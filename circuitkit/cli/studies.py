"""The commands that compute: run, schedule and discover."""

import json
from argparse import Namespace
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from circuitkit.api.graph import Graph
from circuitkit.circuits.units import dictionaries_of
from circuitkit.cli.files import output_file
from circuitkit.discovery.options import CIRCUIT_KEYS, Options
from circuitkit.errors import InputError
from circuitkit.flows.launch import launch
from circuitkit.flows.order import Order
from circuitkit.flows.server_start import quiet_prefect
from circuitkit.prompts.marks import unseen
from circuitkit.prompts.table import Table
from circuitkit.report.report import Report
from circuitkit.report.tables.table import Table as ShownTable
from circuitkit.report.terminal import console, say, show_table
from circuitkit.report.words import names
from circuitkit.report.words.numbers import counted, listed
from circuitkit.sections import validate
from circuitkit.steps.graphs import found_graphs
from circuitkit.study.discovery import Discovery

N_SHOWN = 10


def _order(arguments: Namespace, **others: str) -> Order:
    if arguments.worker_wait and not (arguments.workers or arguments.cluster):
        raise InputError("`--worker-wait` goes with `--workers` or `--cluster`. Remove it.")
    given: dict[str, Any] = {key.name: getattr(arguments, key.name, None) for key in fields(Order)} | others
    return Order(**{key: value for key, value in given.items() if value is not None})


def run(arguments: Namespace) -> int:
    finished = launch(_order(arguments))
    Report(finished.folder.location, run_id=finished.run_id).show()
    return 3 if finished.log.record["alerts"] else int(bool(finished.log.failures))


def schedule(arguments: Namespace) -> None:
    quiet_prefect()
    from circuitkit.flows.schedule import serve

    serve(_order(arguments), arguments.cron, arguments.timezone)


def discover(arguments: Namespace) -> None:
    keys = {key: getattr(arguments, key, None) for key in Options.model_fields} | {
        "discover": arguments.method
    }
    for key in (*CIRCUIT_KEYS, "against"):
        if (text := getattr(arguments, key)) and Path(text).is_file():  # a study's paths start at its folder
            keys[key] = str(Path(text).absolute())
    if arguments.dictionaries:
        given = dictionaries_of(validate(Options, {"dictionaries": arguments.dictionaries}).dictionaries)
        keys["dictionaries"] = {site: one.starting_at(Path.cwd()).as_data() for site, one in given.items()}
    if arguments.transcoders and Path(arguments.transcoders).is_dir():
        keys["transcoders"] = str(Path(arguments.transcoders).absolute())
    out = output_file(arguments.out, ".json")
    finished = launch(_order(arguments, discover=json.dumps(keys)))
    [discovery] = finished.plan.discoveries
    [graph] = map(Graph.of, found_graphs(finished, discovery).values())
    graph.to_json(out)
    if discovery.direction:
        found, n_examples = listed(sorted(graph.nodes or ())), counted(len(discovery.examples), "example")
        say(console(), f"{discovery.entry.discover} found {found} on {n_examples}.", "bold")
        say(console(), f"Wrote {out}, with its array beside it. To score it, list it under `circuits`.")
    else:
        _show_found(graph, discovery, out)


def _show_found(graph: Graph, discovery: Discovery, out: Path) -> None:
    screen, method, level = console(), discovery.entry.discover, discovery.catalog.level
    scored = counted(len(graph.scores), level) + " at positions" * discovery.entry.positions
    where = f"{names.model(discovery.model.label)} on {counted(len(discovery.examples), 'example')}"
    say(
        screen,
        f'{method} scored {scored} of {where} of the task "{discovery.task.label}". {_size(graph)}',
        "bold",
    )
    say(
        screen,
        f"A score is {names.score_meaning(method, discovery.task.metric.name)}. These are the strongest:",
    )
    screen.print()
    rows = ([name, f"{graph.scores[name]:+.3g}"] for name in _strongest(graph))
    show_table(screen, ShownTable.of([level, "score"], rows))
    if isinstance(table := discovery.task.prompts, Table):
        n_unseen = len(unseen(discovery.encoder, range(len(table.rows)), graph.found_on))
        say(screen, f"{n_unseen:,} of the task's {len(table.rows):,} rows are held out, to score it on.")
    kind = "nodes" if discovery.entry.finds_nodes else "edges"
    entry = out if graph.marks_circuit else f"{{path: {out}, {kind}: N}}"
    say(
        screen,
        f"Wrote {out}. To measure the circuit's faithfulness, list `{entry}` under a study's `circuits`.",
    )


def _size(graph: Graph) -> str:
    if not graph.marks_circuit:
        return "No circuit is marked, since no size was given."
    nodes = sorted(replace(graph, background=()).node_names)
    if graph.edges is None:
        return f"The circuit has {names.parts(nodes) if nodes else 'no nodes'}."
    text = f"The circuit has {counted(len(graph.edges), 'edge')}" + (
        f" among {names.parts(nodes)}" if nodes else ""
    )
    if graph.unpruned and (n_pruned := graph.unpruned[1] - len(graph.edges)) > 0:
        return f"{text}, after {n_pruned:,} that lie on no path from the input to the logits are pruned."
    return f"{text}."


def _strongest(graph: Graph) -> list[str]:
    """Return the best-scored parts of the circuit or, if none is marked, of all that was scored."""
    if not graph.marks_circuit:
        return list(graph.ranked()[:N_SHOWN])
    scored = (name for name in graph.edges or graph.nodes or () if name in graph.scores)
    return sorted(scored, key=lambda name: (-abs(graph.scores[name]), name))[:N_SHOWN]
