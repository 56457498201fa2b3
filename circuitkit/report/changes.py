"""What changed between two runs of a study."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import duckdb

from circuitkit.analyses import ANALYSES
from circuitkit.audit import ASKING_KEYS
from circuitkit.errors import InputError, choices, shown
from circuitkit.report.summary import ViewRow
from circuitkit.store.folder import Folder
from circuitkit.store.records import Fields, read_records, scored_runs
from circuitkit.store.store import read, rows

COLUMNS = (
    *("model", "task", "circuit", "intervention", "kind", "before", "after", "change", "ci_low", "ci_high"),
    *("cause", "test", "detail", "outcome_before", "outcome_after"),
)
ROUNDING = 1e-9
_SCORES = "FROM _diff($1, $2)"
# The study's keys that can change a test of a circuit, and leave the circuit's own score as it was.
_TEST_KEYS = ("seed", "controls", *ASKING_KEYS, "n_stability_runs", "n_search_examples", "n_greedy_runs")


class _Finding(NamedTuple):
    """The name of one row of a test."""

    model: str
    task: str
    circuit: str
    intervention: str
    test: str
    detail: str | None


class _Tests(NamedTuple):
    """These are the tests of one run."""

    rows: dict[_Finding, ViewRow]  # each with its `score` and `outcome`
    prompts: set[str]  # the keys of all that they were scored on


def two_runs(store: str, study: str, asked: Sequence[str]) -> list[str]:
    """Return the runs that were asked for, or the study's last two."""
    records = read_records(Folder(store))
    runs = [run["run_id"] for run in scored_runs(records, study)]
    if not runs:
        known = sorted({run["study"] for run in scored_runs(records)})
        raise InputError(f"{store} has no finished run of {shown(study)}. {choices(study, known)}")
    for run_id in asked:
        if run_id not in runs:
            raise InputError(f"`{study}` has no finished run {shown(run_id)}. The view `runs` lists them.")
    if len(asked or runs) < 2 or len(asked) > 2:
        raise InputError(
            "give two runs, or none." if asked else f"`{study}` has one finished run. Run it again first."
        )
    return list(asked) or runs[-2:]


def since_previous(store: str, shown_runs: Sequence[ViewRow]) -> list[ViewRow]:
    """For each run that has an earlier one, return `study`, `previous`, and the rows of `diff`."""
    records, found = read_records(Folder(store)), []
    for run in shown_runs:
        runs = [record["run_id"] for record in scored_runs(records, run["study"])]
        if at := runs.index(run["run_id"]):
            pair = runs[at - 1 : at + 1]
            changed = changes(store, pair)
            changed.sort(key=lambda row: -abs(row["change"] or 0))
            found.append({"study": run["study"], "previous": pair[0], "rows": changed})
    return found


def changes(store: str, runs: Sequence[str]) -> list[ViewRow]:
    """Return the rows of `diff`, each with every one of `COLUMNS`: the scores, and then the tests."""
    scores = read(store, lambda database: rows(database, _SCORES, *runs), runs, query=_SCORES)
    records = Folder(store).survey("runs", runs)
    tests = _test_changes(store, [records[run_id] for run_id in runs], scores)
    return [dict.fromkeys(COLUMNS) | row for row in (*scores, *tests)]


def _test_changes(store: str, records: list[Fields], scores: list[ViewRow]) -> Iterator[ViewRow]:
    """List the tests that changed: for a score that is listed itself, only those whose overall outcome has
    turned.
    """
    before, after = (_tests_of(store, record) for record in records)
    old_rows = _renamed(before.rows, after.rows)
    listed = {tuple(row[key] for key in COLUMNS[:4]): row for row in scores}
    keys = [record.get("resolved", {}) for record in records]
    cause = ", ".join(
        key for key in _TEST_KEYS if key in keys[0].keys() & keys[1] and keys[0][key] != keys[1][key]
    )
    cause = cause or ("prompts" if before.prompts != after.prompts else "circuit")
    if len({any(row.get("earlier_rules") for row in tests.rows.values()) for tests in (before, after)}) > 1:
        cause = "rules"
    for name in {**after.rows, **old_rows}:
        old, new, own = old_rows.get(name, {}), after.rows.get(name, {}), listed.get(name[:4])
        kind = "changed" if old and new else "added" if new else "removed"
        first, second = old.get("score"), new.get("score")
        change = None if first is None or second is None else second - first
        turned = kind == "changed" and old["outcome"] != new["outcome"]
        moved = first != second if change is None else abs(change) > ROUNDING
        if (turned and name.detail is None) if own else (turned or moved or kind != "changed"):
            yield name._asdict() | {
                "kind": kind,
                "before": first,
                "after": second,
                "change": change,
                "cause": None if kind != "changed" else own["cause"] if own else cause,
                "outcome_before": old.get("outcome"),
                "outcome_after": new.get("outcome"),
            }


def _renamed(old: dict[_Finding, ViewRow], new: dict[_Finding, ViewRow]) -> dict[_Finding, ViewRow]:
    """Where each run has one model, or one task, the two are paired whatever their names."""
    replaced = {}
    for key in ("model", "task"):
        theirs, ours = ({getattr(name, key) for name in names} for names in (old, new))
        if len(ours) == len(theirs) == 1:
            replaced[key] = ours.pop()
    return {name._replace(**replaced): row for name, row in old.items()}


def _tests_of(store: str, record: Fields) -> _Tests:
    asked = record.get("resolved", {})
    queries = ["FROM audit"] if any(map(asked.get, ASKING_KEYS)) else []
    for name, analysis in ANALYSES.items():
        if asked.get(name):
            queries.append(f"SELECT *, '{name}' AS test, NULL AS outcome FROM ({analysis.findings})")
    if not queries:
        return _Tests({}, set())

    def find(database: duckdb.DuckDBPyConnection) -> _Tests:
        found = [row for query in queries for row in rows(database, query)]
        prompts = {row["prompts"] for row in rows(database, "SELECT DISTINCT prompts FROM _wanted")}
        return _Tests({_Finding(*(row[key] for key in _Finding._fields)): row for row in found}, prompts)

    return read(store, find, [record["run_id"]], query=" ".join(queries))
