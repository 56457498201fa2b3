"""Reading a run's scores as it ends, for those that would mislead."""

from duckdb import DuckDBPyConnection

from circuitkit.steps.run import Run
from circuitkit.store.records import Fields
from circuitkit.store.store import read, rows
from circuitkit.study.plan import Plan

_UNUSUAL = """
SELECT model, task, status, any_value(metric) AS metric, any_value(y_clean) AS y_clean,
    any_value(y_corrupt) AS y_corrupt, if(status = 'error', circuit, NULL) AS circuit,
    if(status = 'error', intervention, NULL) AS intervention
FROM _scores WHERE status <> 'ok' GROUP BY ALL ORDER BY ALL
"""
_CONSEQUENCES = {
    "degenerate": "The baselines are degenerate: F is set to 0, with no band or verdict.",
    "inverted": "The baselines are inverted: check that the columns are not swapped.",
}


def review(run: Run, record: Fields) -> Fields:
    """`record` is as it will be written. Returns what to add to it."""
    read(run.folder.location, lambda database: _note_unusual(run.plan, database), [run.run_id], record)
    return {}


def _note_unusual(plan: Plan, database: DuckDBPyConnection) -> None:
    for row in rows(database, _UNUSUAL):
        if row["status"] == "error":
            cause = "a value is NaN or infinite, so there is no score. Check the metric, or use float32."
            plan.fail(cause, **{name: row[name] for name in ("model", "task", "circuit", "intervention")})
        else:
            means = f"{row['metric']} is {row['y_clean']:.4g} on the clean prompts and {row['y_corrupt']:.4g}"
            plan.warn(
                f"{row['model']}, {row['task']}: {means} on the corrupt ones. {_CONSEQUENCES[row['status']]}"
            )
