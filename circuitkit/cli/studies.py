"""The commands that compute: run, schedule and discover."""

from argparse import Namespace

from circuitkit.cli.files import output_file
from circuitkit.orchestration.launch import launch
from circuitkit.stages.discover import discover_alone
from circuitkit.study.request import open_study
from circuitkit.study.schema import CircuitEntry, validate


def run(arguments: Namespace) -> int:
    where = (arguments.store, arguments.device, arguments.workers, arguments.cluster)
    finished, report = launch(arguments.study, *where, keep_going=arguments.keep_going)
    report.show()
    return int(bool(finished.plan.failures))


def schedule(arguments: Namespace) -> None:
    from circuitkit.orchestration.schedule import serve

    where = (arguments.store, arguments.device, arguments.workers, arguments.cluster)
    serve(arguments.study, arguments.cron, arguments.timezone, *where)


def discover(arguments: Namespace) -> None:
    keys = ("level", "edges", "nodes", "target", "greedy", "steps", "n_examples")
    entry = validate(
        CircuitEntry, {"discover": arguments.method, **{key: getattr(arguments, key) for key in keys}}
    )
    out = output_file(arguments.out, ".json")
    graph, found = discover_alone(open_study(arguments.study, arguments.store), entry, arguments.device)
    graph.to_json(out)
    kind = "edges" if graph.scores_edges else "nodes"
    print(f"{out}: {len(graph.scores):,} {kind} scored by {entry.discover} on {len(found.examples):,} pairs.")
    if graph.unpruned:
        print(f"The circuit has {len(graph.edges or ()):,} edges ({graph.unpruned[1]:,} before pruning).")
    elif graph.nodes is not None:
        print(f"The circuit has {len(graph.nodes):,} nodes.")
    else:
        print(f"No circuit is marked. In a study, select one with {{path: {out}, {kind}: N}}.")
