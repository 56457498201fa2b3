"""The SQL definitions, for values that are in memory."""

import threading
from collections.abc import Sequence
from typing import Any

import duckdb

from circuitkit.engine import Floats
from circuitkit.statistics import DEGENERATE_BELOW, macros

_SCORES = """
WITH given AS (
    SELECT circuit, 'patching' AS intervention, '' AS metric, false AS lower_is_better,
        $below AS degenerate_below, unnest($first_copies) AS first_copy,
        unnest(clean) AS y_clean, unnest(corrupt) AS y_corrupt, unnest(y) AS y_circuit
    FROM (
        SELECT unnest($clean) AS clean, unnest($corrupt) AS corrupt, unnest($values) AS y,
            generate_subscripts($values, 1) AS circuit
    )
)
SELECT faithfulness, ci_low, ci_high, status, y_clean, y_corrupt FROM _scored_by('given') ORDER BY circuit
"""
_PREPARE_FIELLER = """
PREPARE fieller AS SELECT _fieller(m, t, a, b, aa, ab, bb)
FROM (SELECT $1::DOUBLE, $2::DOUBLE, $3::DOUBLE, $4::DOUBLE, $5::DOUBLE, $6::DOUBLE, $7::DOUBLE)
    AS sums(m, t, a, b, aa, ab, bb)
"""
_of_thread = threading.local()


def _database() -> duckdb.DuckDBPyConnection:
    """A connection serves one thread."""
    if not hasattr(_of_thread, "database"):
        _of_thread.database = duckdb.connect(config={"threads": 1}).execute(macros() + _PREPARE_FIELLER)
    return _of_thread.database


def scores(
    clean: Floats, corrupt: Floats, values: Floats, first_copies: Sequence[int]
) -> list[dict[str, Any]]:
    """Compute the scores from three arrays [circuit, example].

    Identical examples have the same number in `first_copies`.
    """
    given = {"clean": clean.tolist(), "corrupt": corrupt.tolist(), "values": values.tolist()}
    cursor = _database().execute(
        _SCORES, given | {"first_copies": list(first_copies), "below": DEGENERATE_BELOW}
    )
    return [
        dict(zip((column[0] for column in cursor.description), row, strict=True)) for row in cursor.fetchall()
    ]


def fieller(top: Floats, bottom: Floats, t_point: float) -> tuple[float, float]:
    """Return the ends of the interval of sum(top) / sum(bottom), whose entries are independent pairs."""
    sums = (len(top), t_point, top.sum(), bottom.sum(), top @ top, top @ bottom, bottom @ bottom)
    arguments = ", ".join(f"{float(x):.17e}" for x in sums)
    [((low, high),)] = _database().execute(f"EXECUTE fieller({arguments})").fetchall()
    return low, high
