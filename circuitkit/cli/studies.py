"""The commands that compute: run, schedule and discover."""

import json
from argparse import Namespace
from dataclasses import fields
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
from circuitkit.sections import validate
from circuitkit.steps.graphs import found_graphs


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
    for key in CIRCUIT_KEYS:
        if (text := getattr(arguments, key)) and Path(text).is_file():  # a study's paths start at its folder
            keys[key] = str(Path(text).absolute())
    if arguments.dictionaries:
        given = dictionaries_of(validate(Options, {"dictionaries": arguments.dictionaries}).dictionaries)
        keys["dictionaries"] = {site: one.starting_at(Path.cwd()).as_data() for site, one in given.items()}
    out = output_file(arguments.out, ".json")
    finished = launch(_order(arguments, discover=json.dumps(keys)))
    [discovery] = finished.plan.discoveries
    [graph] = map(Graph.of, found_graphs(finished, discovery).values())
    graph.to_json(out)
    kind = "nodes" if discovery.entry.finds_nodes else "edges"
    n_pairs = len(discovery.examples)
    print(
        f"{out}: {len(graph.scores):,} "
        f"{discovery.catalog.level}s{' at positions' * discovery.entry.positions} scored by "
        f"{arguments.method} on {n_pairs:,} pairs."
    )
    if isinstance(table := discovery.task.prompts, Table):
        n_unseen = len(unseen(discovery.encoder, range(len(table.rows)), graph.found_on))
        print(f"{n_unseen:,} of the task's {len(table.rows):,} rows are held out, to score it on.")
    if graph.unpruned:
        print(f"The circuit has {len(graph.edges or ()):,} edges ({graph.unpruned[1]:,} before pruning).")
    elif graph.edges is not None:
        print(f"The circuit has {len(graph.edges):,} edges.")
    elif graph.nodes is not None:
        print(f"The circuit has {len(graph.nodes):,} nodes.")
    else:
        print(f"No circuit is marked. In a study, select one with {{path: {out}, {kind}: N}}.")
