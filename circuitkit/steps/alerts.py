"""A run's scores against the study's expectations. What cannot be checked is a breach, with no value."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import duckdb

from circuitkit.steps.run import Run
from circuitkit.store.records import Fields, read_records
from circuitkit.store.store import read, rows
from circuitkit.study.expectations import ScoreName, matches, view_needs, views_read
from circuitkit.study.schema import Expectation

Scores = Mapping[ScoreName, float | None]  # None where it is missing, or its status is not `ok`

# A run with failures never had its missing scores. One that finished has lost them since.
_EARLIER = """
SELECT w.run_id, w.model, w.task, w.circuit, w.intervention, s.faithfulness
FROM _wanted w JOIN _stored_latest r USING (run_id) LEFT JOIN _scores s USING (run_id, ordinal)
WHERE w.role = 'circuit' AND (s.status = 'ok' OR (s.status IS NULL AND r.status = 'finished'))
"""


class EarlierScores(NamedTuple):
    """What earlier runs say of this run's scores."""

    last: dict[ScoreName, float]  # each one's last F that exists
    lost: set[ScoreName]  # those that may have had a later one, which the store has lost
    gone: list[ScoreName]  # what the previous run scored, and this one does not plan


def alerts(run: Run, database: duckdb.DuckDBPyConnection) -> list[Fields]:
    """Return the rows of the view `alerts`. `database` shows this run."""
    now: dict[ScoreName, float | None] = dict.fromkeys(run.plan.score_names)
    for row in rows(database, "FROM scores WHERE status = 'ok'"):
        now[_name_in(row)] = row["faithfulness"]
    drops = [expectation for expectation in run.study.expect if expectation.max_drop is not None]
    before = _before(run, now, drops) if drops else EarlierScores({}, set(), [])
    found: list[Fields] = []
    for expectation in run.study.expect:
        breaches = (
            _query_breaches(run, expectation, database)
            if expectation.sql
            else _score_breaches(expectation, now, before)
        )
        found += [{"expectation": expectation.label, **breach} for breach in breaches]
    return found


def _name_in(row: Fields) -> ScoreName:
    return ScoreName(*(row[key] for key in ScoreName._fields))


def _score_breaches(expectation: Expectation, now: Scores, before: EarlierScores) -> Iterator[Fields]:
    gone = before.gone if expectation.max_drop is not None else []
    for name in [*now, *gone]:
        if not matches(expectation, name):
            continue
        score, last = now.get(name), before.last.get(name)
        if score is None:
            yield name._asdict() | {"value": None}
        elif expectation.min_faithfulness is not None and score < expectation.min_faithfulness:
            yield name._asdict() | {"value": score}
        elif expectation.max_drop is not None and last is None and name in before.lost:
            yield name._asdict() | {"value": None}
        elif expectation.max_drop is not None and last is not None and last - score > expectation.max_drop:
            yield name._asdict() | {"value": last - score}


def _query_breaches(
    run: Run, expectation: Expectation, database: duckdb.DuckDBPyConnection
) -> Iterator[Fields]:
    assert expectation.sql
    should_fill = view_needs(run.study, run.plan.score_names, run.plan.has_scored_graphs).keys()
    try:
        found = rows(database, expectation.sql)
        views = views_read(expectation.sql, database) & should_fill
        listed = {name for (name,) in database.execute("SHOW TABLES").fetchall()}  # a macro is not
        empty = [view for view in sorted(views & listed) if not found and not _has_rows(database, view)]
    except duckdb.Error as error:  # it bound, and failed on these values
        run.log.fail(f"the expectation `{expectation.label}` failed: {error}")
        yield {}
        return
    if empty:
        run.log.warn(
            f"The expectation `{expectation.label}` cannot be checked: `{empty[0]}` has no rows in this run."
        )
        yield {}
    for row in found:
        numbers: list[Any] = [cell for cell in (row.get("value"), *row.values()) if _is_number(cell)]
        names = {key: None if row.get(key) is None else str(row[key]) for key in ScoreName._fields}
        yield names | {"value": float(numbers[0]) if numbers else None}


def _has_rows(database: duckdb.DuckDBPyConnection, view: str) -> bool:
    return bool(database.execute(f"SELECT 1 FROM {view} LIMIT 1").fetchall())


def _is_number(value: object) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, bool)


def _before(run: Run, now: Scores, drops: list[Expectation]) -> EarlierScores:
    """Go back through the study's runs until each watched score has been found."""
    waiting = {
        name
        for name, f in now.items()
        if f is not None and any(matches(expectation, name) for expectation in drops)
    }
    before, previous = EarlierScores({}, set(), []), True
    if "runs" in run.folder.set_aside:  # a damaged record does not say whose run it was
        before.lost.update(waiting)
    for scores in _earlier_scores(run):
        if scores is None:
            before.lost.update(waiting if previous else ())
            continue
        paired, unpaired = _paired(now, scores)
        before.gone.extend(unpaired if previous else ())
        for name in waiting & paired.keys():
            if (score := paired[name]) is None:
                before.lost.add(name)
            else:
                before.last[name] = score
                waiting.remove(name)
        previous = False
        if not waiting:
            break
    if before.lost:
        run.log.warn(
            f"The store has lost earlier values of {len(before.lost):,} scores. `max_drop` compares each "
            "with the last that exists, and where none does, that is a breach."
        )
    return before


def _earlier_scores(run: Run) -> Iterator[Scores | None]:
    """Yield the scores of each earlier run, the latest first.

    A lost score is None, and so is a run whose manifest is lost.
    """
    records = read_records(run.folder)
    ended = [
        record
        for record in reversed(records.values())
        if record["study"] == run.plan.request.name
        and record.get("manifest")
        and record["run_id"] != run.run_id
    ]
    start = 0
    while some := ended[start : 1 + 8 * start]:  # the previous run is nearly always enough
        readable = [record["run_id"] for record in some if record["status"] != "lost"]
        by_run: dict[str, dict[ScoreName, float | None]] = defaultdict(dict)
        if readable:
            for row in read(run.folder.location, lambda db: rows(db, _EARLIER), readable, query=_EARLIER):
                by_run[row["run_id"]][_name_in(row)] = row["faithfulness"]
        yield from (by_run[record["run_id"]] if record["status"] != "lost" else None for record in some)
        start += len(some)


def _paired(now: Scores, earlier: Scores) -> tuple[Scores, list[ScoreName]]:
    """Return the earlier scores under this run's names, and the names of those that it has no place for.

    Where the one model or task was replaced by another, its scores are still the ones to compare with.
    """
    replaced = {}
    for key in ("model", "task"):
        ours, theirs = ({getattr(name, key) for name in scores} for scores in (now, earlier))
        if len(ours) == len(theirs) == 1:
            replaced[key] = ours.pop()
    paired = {name._replace(**replaced): score for name, score in earlier.items()}
    return paired, [name for name in earlier if name._replace(**replaced) not in now]
