"""The `circuitkit` command: its arguments, and how errors become exit statuses."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from circuitkit import __version__
from circuitkit.errors import InputError, printable

_STUDY = "a study file, or a built-in study: ioi, ioi-audit, ioi-mechanism, greater-than, apology"
_DEVICE = "cpu, cuda or cuda:N (default: cuda if there is one)"
_STORE = "a folder of results, s3://bucket/prefix, or a study file, for its store"


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="circuitkit",
        description="Measure how faithfully a circuit carries a language model's behaviour.",
        epilog="Start with `circuitkit run ioi`, or `circuitkit init my-study`. The exit status is 0 on "
        "success, 2 for bad input, 3 when an expectation is not met, and 1 otherwise.",
    )
    parser.add_argument("--version", action="version", version=f"circuitkit {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)

    def command(name: str, handler: str, text: str) -> Any:
        sub = commands.add_parser(
            name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False
        )
        sub.set_defaults(handler=handler)
        return sub

    def on_study(name: str, handler: str, text: str, computes: bool = True) -> Any:
        sub = command(name, handler, text)
        sub.add_argument("study", metavar="STUDY", help=_STUDY)
        sub.add_argument("--store", metavar="DIR", help=f"{_STORE} (default: the study's `store`)")
        if computes:
            sub.add_argument("--device", metavar="D", help=_DEVICE)
        return sub

    def on_store(name: str, handler: str, text: str, default: str | None = "results") -> Any:
        sub = command(name, handler, text)
        usual = default or "the study's, or results"
        sub.add_argument("--store", metavar="DIR", default=default, help=f"{_STORE} (default: {usual})")
        return sub

    run = on_study("run", "studies:run", "score a study's circuits, computing only what the store lacks")
    run.add_argument("--keep-going", action="store_true", help="score the other circuits when one is broken")
    schedule = on_study("schedule", "studies:schedule", "run a study on a schedule, until stopped")
    schedule.add_argument("--cron", metavar="EXPR", required=True, help='when to run, such as "0 2 * * *"')
    schedule.add_argument("--timezone", metavar="ZONE", default="UTC", help="the zone of EXPR (default: UTC)")
    discover = on_study("discover", "studies:discover", "find a circuit on a study's model and task")
    if "discover" in argv:  # its flags take a moment to import
        _discover_arguments(discover)
    for sub in (run, discover):
        sub.add_argument("--fresh", action="store_true", help="compute everything again, ignoring the cache")
    for sub in (run, schedule, discover):
        where = sub.add_mutually_exclusive_group()
        where.add_argument(
            "--workers", metavar="N", type=_count, help="start N local workers, one for each GPU"
        )
        where.add_argument("--cluster", metavar="ADDRESS", help="use the Dask scheduler at this address")
        sub.add_argument(
            "--worker-wait",
            metavar="SECONDS",
            type=_count,
            help="end the run after so long with no worker (default: 600)",
        )
    on_study("check", "check:check", "show how a study is read and what is cached, loading no weights", False)

    bundle = on_study("bundle", "bundles:bundle", "pack a finished study for blind review", False)
    bundle.add_argument("--out", metavar="FILE", required=True, help="the .zip to write")
    _verify_arguments(command("verify", "bundles:verify", "recompute a bundle's results, and compare them"))
    init = command("init", "starting:init", "write a working study to edit")
    init.add_argument("folder", metavar="DIR", nargs="?", default=".", help="where (default: here)")
    init.add_argument("--from", dest="graph", metavar="GRAPH", help="write it around this attribution graph")
    init.add_argument("--transcoders", metavar="NAME", help="the graph's, if it does not name them")
    init.add_argument("--model", metavar="NAME", help="the graph's, if it does not name it")
    export = command("export", "files:export", "write a circuit as our JSON, as EAP-IG's, or as a picture")
    export.add_argument("circuit", metavar="CIRCUIT", help="a file, a built-in circuit, or one in `--store`")
    export.add_argument(
        "--out",
        metavar="FILE",
        help="a .json, .svg, .pdf or .png; or, of directions, a .npy or .safetensors (default: stdout)",
    )
    export.add_argument(
        "--format", choices=("circuitkit", "eap-ig"), default="circuitkit", help="default: ours"
    )
    export.add_argument("--model", help="the model that it is for; EAP-IG's format needs one")
    export.add_argument("--store", metavar="DIR", help=f"take the circuit of this name from {_STORE}")
    for name in ("study", "task"):
        export.add_argument(f"--{name}", metavar="NAME", help=f"its {name}, if the store has it in several")

    sql = on_store("sql", "stores:sql", "query the results with DuckDB")
    sql.add_argument(
        "query", metavar="QUERY", help="SQL over the views scores, pillars, examples, history, runs..."
    )
    diff = on_store(
        "diff", "stores:diff", "list the scores and tests that changed between two runs, and why", None
    )
    diff.add_argument("study", metavar="STUDY", help="a study file, or a study's name in the store")
    diff.add_argument("runs", metavar="RUN", nargs="*", help="two run ids (default: the last two)")
    for sub in (sql, diff):
        sub.add_argument("--format", choices=("table", "csv", "json"), default="table", help="default: table")
    _report_arguments(
        report := on_store("report", "stores:report", "show the latest scores, or write them as a page")
    )
    for sub in (sql, report, export):
        sub.add_argument("--run", metavar="RUN_ID", help="this run, in place of each study's latest")
    merge = on_store("merge", "stores:merge", "add other stores' runs and results to a store")
    merge.add_argument("sources", metavar="SOURCE", nargs="+", help=_STORE)
    remove = on_store(
        "remove", "stores:remove", "delete a study's runs, and the results that only they use", None
    )
    remove.add_argument("study", metavar="STUDY", help="a study file, or a study's name in the store")
    remove.add_argument("--yes", action="store_true", help="do not ask")
    on_store("compact", "stores:compact", "merge a store's small result files")
    on_store("clean", "stores:clean", "delete a store's cached activations, and no result")
    return parser


def _discover_arguments(sub: Any) -> None:
    from circuitkit.discovery import METHODS
    from circuitkit.discovery.options import DEFAULT_METHOD, Options

    sub.add_argument("--method", choices=METHODS, default=DEFAULT_METHOD, help=f"default: {DEFAULT_METHOD}")
    sub.add_argument("--out", metavar="FILE", required=True, help="the scored graph to write, as JSON")
    for key, option in Options.model_fields.items():
        if option.description:
            how: dict[str, Any] = (
                {"metavar": option.title} if option.title else {"action": "store_true", "default": None}
            )
            sub.add_argument(f"--{key.replace('_', '-')}", help=option.description, **how)


def _verify_arguments(sub: Any) -> None:
    sub.add_argument("file", metavar="FILE", help="a .zip that `circuitkit bundle` wrote")
    which = sub.add_mutually_exclusive_group()
    which.add_argument("--all", action="store_true", help="recompute every result, not a sample")
    which.add_argument("--seed", metavar="N", type=int, default=0, help="of the sample (default: 0)")
    sub.add_argument(
        "--trust-code", action="store_true", help="run its metric or chat template, if it has one"
    )
    sub.add_argument("--device", metavar="D", help=_DEVICE)


def _report_arguments(sub: Any) -> None:
    sub.add_argument("--html", metavar="FILE", help="also write one self-contained page")
    sub.add_argument("--svg", metavar="DIR", help="also write the page's plots")
    sub.add_argument("--figures", metavar="DIR", help="also write the page's plots as SVG, PDF and PNG")
    for name, text in (("columns", "of a Markdown or LaTeX table"), ("interventions", "only these")):
        sub.add_argument(
            f"--{name}", metavar="A,B", type=lambda names: names.split(","), default=[], help=text
        )
    sub.add_argument(
        "--format", choices=("table", "markdown", "latex"), default="table", help="default: table"
    )
    sub.add_argument("--study", metavar="NAME", help="only this study (default: all)")
    sub.add_argument(
        "--circuit", metavar="NAME", action="append", default=[], help="only this circuit; repeatable"
    )
    sub.add_argument(
        "--limit", metavar="N", type=_count, default=50, help="show the N best circuits (default: 50)"
    )


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser(argv := sys.argv[1:] if argv is None else argv).parse_args(argv)
    log = logging.getLogger("circuitkit")
    log.addHandler(warnings := _Warnings())
    log.propagate = False
    module, function = arguments.handler.split(":")
    try:
        status: int | None = getattr(import_module(f"{__package__}.{module}"), function)(arguments)
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        print("Interrupted. What was finished is stored.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except OSError as error:
        print(
            f"error: {error}. Nothing stored is lost: mend that, and run the command again.", file=sys.stderr
        )
        return 1
    finally:
        log.removeHandler(warnings)
        log.propagate = True
