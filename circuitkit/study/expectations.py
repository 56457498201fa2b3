"""A study's `expect`: checked for mistakes before any work, and against the scores after every run."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import duckdb

from circuitkit.errors import InputError, at
from circuitkit.store.store import read, rows
from circuitkit.study.schema import Expectation

NAMES = ("model", "task", "circuit", "intervention")
Names = tuple[str, ...]  # a value for each of NAMES
Scores = Mapping[Names, float | None]  # None where it is degenerate or missing


def check_expectations(expectations: Sequence[Expectation], planned: Sequence[Names]) -> None:
    for number, one in enumerate(expectations):
        with at(f"`expect[{number}]`"):
            if one.sql:
                read(None, partial(_bind, one.sql))
            elif not any(_matches(one, names) for names in planned):
                known = {
                    key: sorted({names[i] for names in planned})
                    for i, key in enumerate(NAMES)
                    if getattr(one, key)
                }
                listed = "; ".join(f"{key}: {', '.join(values[:20])}" for key, values in known.items())
                raise InputError(
                    f"this matches no score of the study ({listed or 'no circuits'}). Correct it."
                )


def _bind(sql: str, database: duckdb.DuckDBPyConnection) -> None:
    try:
        if [statement.type for statement in database.extract_statements(sql)] != [
            duckdb.StatementType.SELECT
        ]:
            raise InputError("`sql` must be one SELECT, whose rows are the breaches. Write it as one.")
        database.sql(sql)
    except duckdb.Error as error:
        raise InputError(f"the SQL cannot be run: {error}") from None


def _matches(one: Expectation, names: Names) -> bool:
    pairs = ((getattr(one, key), name) for key, name in zip(NAMES, names, strict=True))
    return all(glob in (None, name) or fnmatchcase(name, glob) for glob, name in pairs)


def usable_scores(database: duckdb.DuckDBPyConnection) -> Scores:
    found = rows(database, "FROM scores WHERE status IN ('ok', 'inverted')")
    return {tuple(row[key] for key in NAMES): row["faithfulness"] for row in found}


def breaches(
    one: Expectation, database: duckdb.DuckDBPyConnection, now: Scores, before: Scores
) -> Iterator[dict[str, Any]]:
    """Rows of `alerts`. `now` has every planned score, and `before` those of the previous run."""
    if one.sql:
        for row in rows(database, one.sql):
            numbers: Iterator[Any] = (x for x in (row.get("value"), *row.values()) if _is_number(x))
            names = {key: None if row.get(key) is None else str(row[key]) for key in NAMES}
            yield {"expectation": one.label, **names, "value": next(map(float, numbers), None)}
        return
    # Where the one model or task was replaced by another, its scores are still the ones to compare with.
    varying = [
        i for i in range(len(NAMES)) if i > 1 or any(len({n[i] for n in run}) > 1 for run in (now, before))
    ]
    earlier = {tuple(names[i] for i in varying): (names, score) for names, score in before.items()}
    pairs = [
        (names, score, earlier.pop(tuple(names[i] for i in varying), (names, None))[1])
        for names, score in now.items()
    ]
    gone = [(names, None, score) for names, score in earlier.values() if one.max_drop is not None]
    for where, score, previous in (pair for pair in (*pairs, *gone) if _matches(one, pair[0])):
        if score is None:
            value = None
        elif one.min_faithfulness is not None and score < one.min_faithfulness:
            value = score
        elif one.max_drop is not None and previous is not None and previous - score > one.max_drop:
            value = previous - score
        else:
            continue
        yield {"expectation": one.label, **dict(zip(NAMES, where, strict=True)), "value": value}


def _is_number(value: object) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, bool)
