"""A run's record and manifest: opened before its first step, and closed after its last."""

import platform
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.metadata import version

from circuitkit import __version__
from circuitkit.audit.sequential import LOOK
from circuitkit.engine import ENGINE_VERSION
from circuitkit.errors import InputError, cause_of
from circuitkit.interrupts import interruptible
from circuitkit.steps.missing import RequestedResults, is_whole
from circuitkit.steps.review import review
from circuitkit.steps.run import Run, as_store_is_now
from circuitkit.steps.tables import tables
from circuitkit.store import upkeep
from circuitkit.store.leases import leased
from circuitkit.store.manifests import write_manifest
from circuitkit.store.metrics import note_renewal
from circuitkit.store.migrations import audits
from circuitkit.store.records import Fields, Record
from circuitkit.store.results import stored_results
from circuitkit.store.views import write_script
from circuitkit.study.manifest import manifest_rows, names_in
from circuitkit.study.wanted import WantedResult

_LIBRARIES = ("torch", "transformers", "transformer-lens", "prefect", "duckdb", "pyarrow")


@contextmanager
def recorded(planned: Run) -> Iterator[tuple[Run, list[RequestedResults]]]:
    """Give the run as it is under its lease, and a list for what it has requested of each model."""
    name = planned.plan.request.name
    with leased(planned.folder, f"the run {planned.run_id} of `{name}`", study=name):
        run = as_store_is_now(planned)
        _warn_of_moved_revisions(run)
        _note_renewals(run)
        started_at = _start(run)
        record = Record(run.folder, run.run_id, started_at=started_at, **_description(run), **_events(run))
        with record.beating():
            try:
                with interruptible():
                    by_model: list[RequestedResults] = []
                    yield run, by_model
                    closing = tables(run, by_model)
                    if run.plan.command == "run":
                        closing |= _close(run, by_model, record.fields | closing)
                    upkeep.tidy(run.folder)
                record.end("partial" if run.log.failures else "finished", **_events(run), **closing)
            except BaseException as error:
                with suppress(OSError, InputError):  # the disk may be full; the run then shows as killed
                    status = "failed" if isinstance(error, Exception) else "interrupted"
                    record.end(status, error=cause_of(error), **_events(run))
                raise
        run.log.record = record.fields


def _note_renewals(run: Run) -> None:
    """After `--fresh`, no value that a user's metric gave before is served again, in any study."""
    if renewal := run.plan.request.renewal:
        for metric in {task.metric.source.digest for task in run.plan.tasks if task.metric.source}:
            note_renewal(run.folder, metric, renewal, run.run_id)


def _events(run: Run) -> Fields:
    """Return what the log has so far."""
    failures = [{key: x for key, x in failure._asdict().items() if x} for failure in run.log.failures]
    device = ", ".join(sorted(run.log.devices)) or "none"
    return {"warnings": list(run.log.warnings), "failures": failures, "device": device}


@cache
def _versions() -> dict[str, str]:
    ours = {"circuitkit": __version__, "engine": str(ENGINE_VERSION), "python": platform.python_version()}
    return ours | {name: version(name) for name in _LIBRARIES}


def _description(run: Run) -> Fields:
    plan = run.plan
    models = [
        {"model": model.label, "source": model.located.source, "revision": model.located.revision}
        | model.entry.model_dump(exclude={"name", "revision"})
        | {"prepend_bos": model.entry.bos, "backend": model.backend}
        | {name: getattr(model.card.shape, name) for name in ("n_layers", "n_heads")}
        for model in plan.models
    ]
    return {
        "study": plan.request.name,
        "source": plan.request.source,
        "command": plan.command,
        "resolved": run.study.model_dump(mode="json") | {"store": plan.request.store},
        "versions": _versions(),
        "models": models,
        "backend": ", ".join(sorted({model.backend for model in plan.models})),
    }


def _start(run: Run) -> str:
    """The views show the run that started last, so this one must not seem older than one that has ended."""
    start = datetime.now(UTC)
    if run.earlier and (last := datetime.fromisoformat(run.earlier[-1]["started_at"])) >= start:
        run.log.warn(
            f"This study's last run is dated {last:%Y-%m-%d %H:%M} UTC, ahead of this machine's clock. This "
            "run is dated just after it. Check both machines' clocks."
        )
        start = last + timedelta(microseconds=1)
    return start.isoformat(timespec="microseconds")


def _warn_of_moved_revisions(run: Run) -> None:
    before = {model["model"]: model["revision"] for record in run.earlier for model in record["models"]}
    for model in run.plan.models:
        if (old := before.get(model.label, new := model.located.revision)) != new:
            run.log.warn(
                f"{model.label} has moved from revision {old[:12]} to {new[:12]} since this study's last "
                "run, so its scores are those of other weights. `model.revision` pins a hub model."
            )


def _close(run: Run, by_model: list[RequestedResults], record: Fields) -> Fields:
    wanted = run.log.scored = [result for requested in by_model for result in requested.wanted]
    rows, last = list(manifest_rows(run.study, wanted)), run.earlier[-1]["manifest"] if run.earlier else None
    manifest = write_manifest(run.folder, rows, last, lambda number: names_in(wanted[number]))
    fields = {"manifest": manifest, **_counts(run, wanted)}
    if not run.recalled.last_record:
        if lost := upkeep.repair(run.folder, run.plan.request.name):
            run.log.warn(
                "The files that list these runs' results are gone, so the runs leave the view `history`: "
                f"{', '.join(lost)}."
            )
        audits.migrate(run.folder)
        write_script(run.folder)
    pending = record | fields | _events(run) | {"status": "finished"}
    return fields | {"alerts": review(run, by_model, pending)}


def _counts(run: Run, wanted: list[WantedResult]) -> dict[str, int]:
    stored, counts = stored_results(run.folder), Counter[str]()
    for result in wanted:
        if not result.key:
            continue
        if not is_whole(result, stored):
            if not run.log.failures:
                raise RuntimeError(f"result files disappeared from {run.folder.location} during the run")
        elif result.variant.role == LOOK:
            counts["examples_computed"] += run.log.new_values[result.key]
        elif result.variant.role != "empty":
            prefix = "" if result.variant.role == "circuit" else "derived_"
            counts[prefix + ("cached" if is_whole(result, run.stored) else "computed")] += 1
            counts[prefix + "examples_computed"] += run.log.new_values[result.key]
    names = ("computed", "cached", "derived_computed", "derived_cached", "examples_computed")
    sizes = {x.key: x.setting.n_examples(x.intervention) for x in wanted if x.key and is_whole(x, stored)}
    n_new = sum(min(run.log.new_values[key], size) for key, size in sizes.items())
    # A look's values are among those of the next, and are not counted twice.
    n_needed = sum(sizes.get(key, 0) for key in {x.key for x in wanted if x.variant.role != LOOK})
    values = {"values_computed": n_new, "values_cached": max(0, n_needed - n_new)}
    return {name: counts[name] for name in names} | values
