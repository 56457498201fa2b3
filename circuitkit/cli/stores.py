"""The commands on a store: sql, report, compact and clean."""

import sys
from argparse import Namespace

import duckdb

from circuitkit.cli.files import output_file
from circuitkit.cli.rows import WRITERS
from circuitkit.errors import InputError
from circuitkit.files import MB
from circuitkit.report.report import Report
from circuitkit.store.store import Store, read


def sql(arguments: Namespace) -> None:
    def run(database: duckdb.DuckDBPyConnection) -> None:
        try:
            if not database.extract_statements(arguments.query):
                raise InputError('the query is empty. Try "FROM scores".')
            cursor = database.execute(arguments.query)
            WRITERS[arguments.format](
                [column[0] for column in cursor.description], iter(cursor.fetchone, None)
            )
        except (duckdb.ProgrammingError, duckdb.DataError, duckdb.NotSupportedError) as error:
            raise InputError(
                f"{error}\n`SHOW TABLES` lists the views, and `DESCRIBE scores` the columns."
            ) from None

    try:
        read(Store(arguments.store).location, run)
    except duckdb.IOException as error:
        raise InputError(f"{error}\nCheck the files that the query names.") from None


def report(arguments: Namespace) -> None:
    shown = Report(arguments.store, study=arguments.study, circuits=arguments.circuit, limit=arguments.limit)
    if arguments.html:
        shown.save_html(output_file(arguments.html))
        print(f"Wrote {arguments.html}", file=sys.stderr)
    if arguments.svg:
        print(f"Wrote {len(shown.save_svg(arguments.svg))} plots to {arguments.svg}", file=sys.stderr)
    if arguments.format == "table":
        shown.show()
    else:
        print(shown.markdown() if arguments.format == "markdown" else shown.latex(), end="")


def compact(arguments: Namespace) -> None:
    before, after = Store(arguments.store).compact()
    print(f"Result files: {before:,} before, {after:,} now.")


def clean(arguments: Namespace) -> None:
    print(f"Freed {Store(arguments.store).clean() / MB:,.1f} MB.")
