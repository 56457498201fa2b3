"""What changed between two runs of a study."""

from collections.abc import Sequence

from circuitkit.errors import InputError, choices, shown
from circuitkit.report.summary import Row
from circuitkit.store.folder import Folder
from circuitkit.store.records import read_records, scored_runs
from circuitkit.store.store import read, rows

DIFF = "FROM _diff($1, $2)"


def two_runs(store: str, study: str, asked: Sequence[str]) -> list[str]:
    """Those asked for, or the study's last two."""
    records = read_records(Folder(store))
    runs = [run["run_id"] for run in scored_runs(records, study)]
    if not runs:
        known = sorted({run["study"] for run in scored_runs(records)})
        raise InputError(f"{store} has no finished run of {shown(study)}. {choices(study, known)}")
    for run_id in (run_id for run_id in asked if run_id not in runs):
        raise InputError(f"`{study}` has no finished run {shown(run_id)}. The view `runs` lists them.")
    if len(asked or runs) < 2 or len(asked) > 2:
        raise InputError(
            "give two runs, or none." if asked else f"`{study}` has one finished run. Run it again first."
        )
    return list(asked) or runs[-2:]


def since_previous(store: str, shown_runs: Sequence[Row]) -> list[Row]:
    """For each run that has an earlier one: `study`, `previous`, and the rows of `diff`."""
    records, found = read_records(Folder(store)), []
    for run in shown_runs:
        runs = [record["run_id"] for record in scored_runs(records, run["study"])]
        if at := runs.index(run["run_id"]):
            pair = runs[at - 1 : at + 1]
            changed = read(store, lambda database, pair=pair: rows(database, DIFF, *pair), pair, query=DIFF)  # type: ignore[misc]
            changed.sort(key=lambda row: -abs(row["change"] or 0))
            found.append({"study": run["study"], "previous": pair[0], "rows": changed})
    return found
