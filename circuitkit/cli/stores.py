"""The commands on a store: sql, diff, report, merge, remove, compact and clean."""

import sys
from argparse import Namespace
from pathlib import Path

import duckdb

from circuitkit.cli.files import output_file
from circuitkit.cli.rows import WRITERS, write
from circuitkit.errors import InputError
from circuitkit.files import MB
from circuitkit.report.changes import COLUMNS, changes, two_runs
from circuitkit.report.report import Report
from circuitkit.store import merging, removal
from circuitkit.store.folder import Folder
from circuitkit.store.leases import refuse_beside_others
from circuitkit.store.store import Store, read
from circuitkit.study.request import is_study_file, open_study, store_of


def _store(text: str) -> Store:
    return Store(store_of(text))


def _study_in_store(arguments: Namespace) -> tuple[str, str]:
    """Return a study's name, and its store's location."""
    if is_study_file(arguments.study) and Path(arguments.study).expanduser().exists():
        request = open_study(arguments.study, arguments.store)
        return request.name, Store(request.store).location
    return arguments.study, _store(arguments.store or "results").location


def sql(arguments: Namespace) -> None:
    def run(database: duckdb.DuckDBPyConnection) -> None:
        if not database.extract_statements(arguments.query):
            raise InputError('the query is empty. Try "FROM scores".')
        write(database.execute(arguments.query), arguments.format)

    try:
        read(
            _store(arguments.store).location,
            run,
            [arguments.run] if arguments.run else [],
            query=arguments.query,
        )
    except (duckdb.ProgrammingError, duckdb.DataError, duckdb.NotSupportedError) as error:
        raise InputError(
            f"{error}\n`SHOW TABLES` lists the views, and `DESCRIBE scores` the columns."
        ) from None
    except duckdb.IOException as error:
        raise InputError(f"{error}\nCheck the files that the query names.") from None


def diff(arguments: Namespace) -> None:
    study, store = _study_in_store(arguments)
    runs = two_runs(store, study, arguments.runs)
    print(f"From {runs[0]} to {runs[1]}", file=sys.stderr)
    WRITERS[arguments.format](list(COLUMNS), (tuple(row.values()) for row in changes(store, runs)))


def report(arguments: Namespace) -> None:
    if arguments.columns and arguments.format == "table":
        raise InputError("`--columns` is for `--format markdown` or `latex`. Add one, or remove it.")
    chosen = {
        "circuits": arguments.circuit,
        "interventions": arguments.interventions,
        "limit": arguments.limit,
    }
    shown = Report(store_of(arguments.store), study=arguments.study, run_id=arguments.run, **chosen)
    table = None if arguments.format == "table" else getattr(shown, arguments.format)(arguments.columns)
    if arguments.html:
        shown.save_html(output_file(arguments.html))
        print(f"Wrote {arguments.html}", file=sys.stderr)
    for folder, save in ((arguments.svg, shown.save_svg), (arguments.figures, shown.save_figures)):
        if folder:
            print(f"Wrote {len(save(folder))} files to {folder}", file=sys.stderr)
    if table is None:
        shown.show()
    else:
        print(table, end="")


def merge(arguments: Namespace) -> None:
    sources, target = (
        [_store(text).location for text in arguments.sources],
        Folder(store_of(arguments.store), True),
    )
    target.check_writable()
    if target.location in sources:
        raise InputError(f"{target.location} is both a source and the `--store`. Name it once.")
    for source in sources:
        n_runs, n_results = merging.merge(Folder(source), target)
        print(f"From {source}: {n_runs:,} runs and {n_results:,} results were new.")


def remove(arguments: Namespace) -> int:
    study, store = _study_in_store(arguments)
    refuse_beside_others(Folder(store))
    going = removal.plan_removal(Folder(store), study)
    print(
        f"This deletes the study `{study}` from {store}: {len(going.runs):,} runs, and the "
        f"{len(going.results):,} "
        f"results and {len(going.files):,} other files that no other run uses."
    )
    if not arguments.yes:
        if not sys.stdin.isatty():
            raise InputError("nothing is deleted. To confirm, pass `--yes`.")
        if input("Delete them? [y/N] ").strip().lower() not in ("y", "yes"):
            print("Nothing is deleted.")
            return 1
    removal.remove(Folder(store), going)
    print("Deleted.")
    return 0


def compact(arguments: Namespace) -> None:
    before, after = _store(arguments.store).compact()
    print(f"Result files: {before:,} before, {after:,} now.")


def clean(arguments: Namespace) -> None:
    print(f"Freed {_store(arguments.store).clean() / MB:,.1f} MB.")
