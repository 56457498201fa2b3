"""One run of a study: its waves of jobs in order, and its record in the store."""

import platform
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import pyarrow

from circuitkit import __version__
from circuitkit.errors import InputError
from circuitkit.files import digest
from circuitkit.interrupts import interruptible
from circuitkit.planning.plan import Plan
from circuitkit.planning.results import manifest_rows
from circuitkit.planning.setting import ENGINE_VERSION
from circuitkit.stages.jobs import Job, Wave
from circuitkit.stages.missing import lacking
from circuitkit.stages.progress import Advance, progress_bar
from circuitkit.stages.work import ModelWork
from circuitkit.store import schemas
from circuitkit.store.folder import RepairingFolder
from circuitkit.store.records import Record, read_records
from circuitkit.store.results import stored_blocks
from circuitkit.store.store import Store, read, rows
from circuitkit.store.views import write_script

_LIBRARIES = ("torch", "transformers", "transformer-lens", "prefect", "duckdb", "pyarrow")
_UNUSUAL = """
SELECT model, task, status, any_value(metric) AS metric, any_value(y_clean) AS y_clean,
    any_value(y_corrupt) AS y_corrupt, if(status = 'error', circuit, NULL) AS circuit,
    if(status = 'error', intervention, NULL) AS intervention
FROM _scores WHERE status <> 'ok' GROUP BY ALL ORDER BY ALL
"""


class Run:
    def __init__(self, plan: Plan, device: str | None = None, quiet: bool = False) -> None:
        self.plan, self.device, self.quiet = plan, device, quiet
        self.folder = RepairingFolder(plan.request.store)
        self.folder.check_writable()
        stored = stored_blocks(self.folder)
        self.parts = [ModelWork(plan, model, self.folder, stored, device) for model in plan.models]
        self.record = Record(self.folder, **self._description())
        self.finished = False
        self._devices: set[str] = set()

    @property
    def has_work(self) -> bool:
        return any(part.has_work for part in self.parts)

    def load_first_model(self) -> None:
        """So that a model which is refused is refused before anything is written."""
        for part in self.parts:
            if part.has_work and not (self.plan.keep_going and len(self.parts) > 1):
                from circuitkit.stages.compute import load_model

                load_model(part.model, self.device, self.quiet)
                return

    def waves(self, n_workers: int = 1) -> Iterator[Wave]:
        for part in self.parts:
            yield from part.waves(n_workers)

    def run_here(self) -> None:
        """Every job in this process, with no orchestration."""
        self.load_first_model()
        with self.recorded():
            for wave in self.waves():
                with self.watching(wave) as advance:
                    for job in wave.jobs:
                        from circuitkit.stages.compute import compute

                        self.collect(job, partial(compute, job, advance))

    def watching(self, wave: Wave) -> AbstractContextManager[Advance]:
        """A context that gives the function to which the wave's jobs report progress."""
        return progress_bar(wave.title, sum(job.size for job in wave.jobs), self.quiet or not wave.jobs)

    def collect(self, job: Job, outcome: Callable[[], str]) -> None:
        """Wait for a job, which names its device. With `keep_going`, only an OSError stops the run."""
        try:
            with interruptible():
                self._devices.add(outcome())
        except Exception as error:
            if not self.plan.keep_going or isinstance(error, OSError):
                raise
            self.plan.fail(f"{job.name} failed: {_cause(error)}", None, job.context.model, job.context.task)

    @contextmanager
    def recorded(self) -> Iterator[None]:
        self._warn_of_moved_revisions()
        self.folder.create()
        with self.record.beating():
            try:
                with interruptible():
                    yield
                    self._finish()
            except BaseException as error:
                with suppress(OSError):  # the disk may be full; the run then shows as killed
                    status = "failed" if isinstance(error, Exception) else "interrupted"
                    self.record.end(status, error=_cause(error), device=self._device_names())
                raise

    def _device_names(self) -> str:
        return ", ".join(sorted(self._devices)) or "none"

    def _description(self) -> dict[str, Any]:
        request = self.plan.request
        versions = {
            "circuitkit": __version__,
            "engine": str(ENGINE_VERSION),
            "python": platform.python_version(),
        }
        models = [
            {
                "model": model.label,
                "source": model.located.source,
                "revision": model.located.identity,
                **model.entry.model_dump(include={"dtype", "process_weights", "prepend_bos"}),
                "n_layers": model.card.shape.n_layers,
                "n_heads": model.card.shape.n_heads,
            }
            for model in self.plan.models
        ]
        return {
            "study": request.name,
            "resolved": request.study.model_dump(mode="json") | {"store": str(request.store)},
            "versions": versions | {name: version(name) for name in _LIBRARIES},
            "models": models,
            "warnings": self.plan.warnings,
            "failures": self.plan.failures,
        }

    def _warn_of_moved_revisions(self) -> None:
        records = read_records(self.folder).values()
        ours = [r for r in records if r["study"] == self.plan.request.name and r.get("manifest")]
        before = {model["model"]: model["revision"] for record in ours for model in record["models"]}
        for model in self.plan.models:
            if (old := before.get(model.label, new := model.located.identity)) != new:
                self.plan.warn(
                    f"{model.label} has moved from revision {old[:12]} to {new[:12]} since this study's last "
                    "run, so its scores are those of other weights. `model.revision` pins a hub model."
                )

    def _finish(self) -> None:
        for path in [*self.folder.files("prompts"), *self.folder.files("manifests")]:
            self.folder.open(path)  # an earlier run's damaged file would otherwise warn in every query
        wanted = [result for part in self.parts for result in part.wanted]
        for setting in {result.candidate.setting for result in wanted}:
            self._write("prompts", setting.texts_key, setting.texts, schemas.PROMPTS)
        listed = list(manifest_rows(self.plan.request.study, wanted))
        self._write("manifests", manifest := digest(listed), listed, schemas.MANIFESTS)
        write_script(self.folder)
        self.record.update(manifest=manifest)
        self._note_unusual_scores()

        stored, counts = stored_blocks(self.folder), Counter[str]()
        new = {result.key for part in self.parts for result in part.lacking}
        for result in wanted:
            if not lacking(result, stored):
                derived = "" if result.variant.role == "circuit" else "derived_"
                counts[derived + ("computed" if result.key in new else "cached")] += 1
            elif not self.plan.failures:
                raise RuntimeError(f"result files disappeared from {self.folder.root} during the run")
        totals = {name: counts[name] for name in ("computed", "cached", "derived_computed", "derived_cached")}
        self.record.end(
            "partial" if self.plan.failures else "finished", device=self._device_names(), **totals
        )
        self.finished = True

    def _write(self, kind: str, key: str, content: list[dict[str, Any]], schema: Any) -> None:
        """The schema's first column names the file."""
        if not self.folder.has(kind, key):
            table = pyarrow.Table.from_pylist([{schema.names[0]: key, **row} for row in content], schema)
            schemas.write_table(self.folder.path(kind, key), table)

    def _note_unusual_scores(self) -> None:
        for row in read(
            Store(self.folder.root), lambda database: rows(database, _UNUSUAL), self.record.run_id
        ):
            model, task = row["model"], row["task"]
            if row["status"] == "error":
                cause = "a value is NaN or infinite, so there is no score. Check the metric, or use float32."
                self.plan.fail(cause, row["circuit"], model, task, row["intervention"])
                continue
            means = f"{row['metric']} is {row['y_clean']:.4g} on the clean prompts and {row['y_corrupt']:.4g}"
            consequence = {
                "degenerate": "The baselines are degenerate: F is set to 0, with no band or verdict.",
                "inverted": "The baselines are inverted: check that the columns are not swapped.",
            }[row["status"]]
            self.plan.warn(f"{model}, {task}: {means} on the corrupt ones. {consequence}")


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}".rstrip(": ")
