"""Reading a run's scores as it ends: for those that would mislead, and against the study's expectations."""

from collections.abc import Sequence

import duckdb

from circuitkit.statistics import EMPTY_MATTERS
from circuitkit.steps import performance
from circuitkit.steps.alerts import alerts
from circuitkit.steps.causes import warn_of_identical_models, why_empty_scores
from circuitkit.steps.log import Log
from circuitkit.steps.missing import RequestedResults
from circuitkit.steps.run import Run
from circuitkit.store import results
from circuitkit.store.records import Fields
from circuitkit.store.store import read, rows

FAR_BELOW = 0.1  # in F
_SCORES = f"""
SELECT model, task, status, any_value(metric) AS metric, any_value(y_clean ORDER BY ordinal) AS y_clean,
    any_value(y_corrupt ORDER BY ordinal) AS y_corrupt, any_value(why_not_ok ORDER BY ordinal) AS why,
    list({{'circuit': circuit, 'intervention': intervention}}) FILTER (status = 'error') AS broken,
    list((intervention, faithfulness) ORDER BY n_examples, faithfulness)
        FILTER (role = 'empty' AND isfinite(ci_low) AND faithfulness >= {EMPTY_MATTERS}) AS empties
FROM _scores WHERE role IN ('circuit', 'empty', 'map') OR status = 'error' GROUP BY ALL ORDER BY ALL
"""


# Under noising or a knockout, a circuit does well by lowering F.
_OVERFITTED = f"""
SELECT model, task, circuit, intervention, held.faithfulness AS held_out, trained.faithfulness AS trained
FROM (FROM _scores WHERE role = 'circuit') held
JOIN (FROM _scores WHERE role = 'trained') trained USING (model, task, circuit, intervention)
WHERE held.status = 'ok' AND trained.status = 'ok' AND if(
    _is_splice(intervention) AND intervention <> 'denoising',
    held.faithfulness - trained.faithfulness > {FAR_BELOW} AND held.ci_low > trained.faithfulness,
    trained.faithfulness - held.faithfulness > {FAR_BELOW} * greatest(1, trained.faithfulness)
        AND held.ci_high < trained.faithfulness)
ORDER BY held.ordinal
"""


def review(run: Run, by_model: Sequence[RequestedResults], record: Fields) -> list[Fields]:
    """`record` is as it will be written. Returns the run's alerts."""
    if run.recalled.warnings is not None and _all_finite(run, by_model):
        # Setting up the views would take longer than a small circuit, and they would say the same again.
        run.log.warnings += [warning for warning in run.recalled.warnings if warning not in run.log.warnings]
        return []

    def queries(database: duckdb.DuckDBPyConnection) -> list[Fields]:
        _note_unusual(run, by_model, rows(database, _SCORES))
        warn_of_identical_models(run, by_model)
        _note_performance(run, by_model)
        if any(discovery.trained_on for discovery in run.plan.discoveries):
            _note_overfitting(run.log, database)
        return alerts(run, database) if run.study.expect else []

    names = " ".join([_SCORES, *(f"scores {expected.sql or ''}" for expected in run.study.expect)])
    return read(run.folder.location, queries, [run.run_id], record, names)


def _all_finite(run: Run, by_model: Sequence[RequestedResults]) -> bool:
    stored = results.stored_results(run.folder)
    return not any(stored.is_broken(result.key) for requested in by_model for result in requested.wanted)


def _note_unusual(run: Run, by_model: Sequence[RequestedResults], groups: list[Fields]) -> None:
    for row in groups:
        for place in row["broken"] or ():
            cause = "a value is NaN or infinite, so there is no score. Check the metric, or use float32."
            run.log.fail(cause, model=row["model"], task=row["task"], **place)
        if row["status"] in ("error", "unpaired"):
            continue
        where = f"{row['model']}, {row['task']}:"
        means = (
            f"{where} {row['metric']} is {row['y_clean']:.4g} on the clean prompts and {row['y_corrupt']:.4g}"
        )
        means += " on the corrupt ones."
        if row["status"] == "degenerate":
            run.log.warn(
                f"{means} With no gap between the two, F means nothing: it is stored as 0 with the status "
                "`degenerate`."
            )
        elif row["status"] == "inverted":
            run.log.warn(
                f"{means} The corrupt prompts do better, so the status is `inverted`. Check that the "
                "columns are not swapped."
            )
        elif row["status"] == "noisy":
            run.log.warn(
                f"{means} F has no finite interval, because {row['why']}. Read the change in the metric "
                "instead."
            )
        if row["empties"]:  # of each intervention, the score on the most examples is given
            scores = ", ".join(sorted(f"{x:.2f} under {name}" for name, x in dict(row["empties"]).items()))
            found = f"{where} the empty circuit, which keeps nothing, has F = {scores}."
            causes = why_empty_scores(run, by_model, row["model"], row["task"])
            run.log.warn(
                " ".join(
                    [
                        found,
                        "So part of every score comes without the circuit, and `above_empty` is the share "
                        "of the rest that the circuit gains.",
                        *causes,
                    ]
                )
            )


def _note_overfitting(log: Log, database: duckdb.DuckDBPyConnection) -> None:
    for row in rows(database, _OVERFITTED):
        log.warn(
            f"{row['model']}, {row['task']}: under {row['intervention']}, {row['circuit']} has F = "
            f"{row['trained']:.2f} on the prompts that it was trained on, and {row['held_out']:.2f} on "
            "held-out ones. The mask has overfitted: give it more `n_examples`, or fewer `steps`."
        )


def _note_performance(run: Run, by_model: Sequence[RequestedResults]) -> None:
    """Note how the model does, once for each model and task, on the first rows of it that were scored."""
    own = [
        setting
        for requested in by_model
        for setting in requested.settings
        if setting in run.plan.own_settings
    ]
    for setting in {(setting.model, setting.task): setting for setting in reversed(own)}.values():
        for warning in performance.warnings(run, setting):
            run.log.warn(warning)
