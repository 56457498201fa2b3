"""`circuitkit verify`: a bundle's results are computed again in an empty store, and compared."""

import os
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy

from circuitkit.bundles.unpacking import unpack
from circuitkit.errors import InputError
from circuitkit.flows.executor import Executor, Submit
from circuitkit.flows.study import supply
from circuitkit.steps.audit import stored_values
from circuitkit.steps.missing import Lacking, Missing, Wants, models_to_load
from circuitkit.steps.run import Run, new_run
from circuitkit.store.manifests import read_manifest
from circuitkit.study.plan import Plan
from circuitkit.study.planning import make_plan
from circuitkit.study.wanted import WantedResult, manifest_rows

SAMPLE = 12  # of the circuits' own results, and as many of all others
# Of the largest baseline: what other processors and batches may change.
ROUNDING = {"float32": 0.005, "bfloat16": 0.05}
_NAMES = ("model", "task", "circuit", "intervention", "role", "variant", "key")


class Difference(NamedTuple):
    size: float
    allowed: float
    place: str


class Verified(NamedTuple):
    n_results: int
    n_checked: int
    n_values: int
    differences: list[Difference]  # the largest in each thing that was checked


def verify(file: Path, everything: bool, seed: int, trust_code: bool, device: str | None) -> Verified:
    with TemporaryDirectory() as name, _own_cache(Path(name, "cache")):
        (folder := Path(name, "bundle")).mkdir()
        theirs = new_run(make_plan(unpack(file, folder, trust_code)), repair=False)
        all_wants = _as_stored(theirs, file)
        stored = {
            result.key: result for wants in all_wants for result in reversed(wants.wanted) if result.key
        }
        chosen = list(stored.values()) if everything else _sample(list(stored.values()), seed)
        ours = _recomputed(theirs.plan, chosen, str(Path(name, "again")), device)
        differences = [
            *_differences(theirs, ours, chosen),
            *_differences_of_heads(theirs, ours, all_wants),
            *_differences_of_fits(theirs, ours, all_wants),
        ]
        n_values = sum(result.setting.n_examples(result.intervention) for result in chosen)
        return Verified(len(stored), len(chosen), n_values, differences)


@contextmanager
def _own_cache(folder: Path) -> Iterator[None]:
    """What is learnt of a stranger's files is not kept."""
    before = os.environ.get("CIRCUITKIT_CACHE")
    os.environ["CIRCUITKIT_CACHE"] = str(folder)
    try:
        yield
    finally:
        del os.environ["CIRCUITKIT_CACHE"]
        os.environ.update({"CIRCUITKIT_CACHE": before} if before else {})


def _as_stored(run: Run, file: Path) -> list[Wants]:
    """What its study wants, which must be what its store has, under the same names."""
    mismatch = InputError(
        f"{file}: its results are not those of its study and inputs. It was changed after it was packed, "
        "or is from a circuitkit with another engine: bundle.json has the versions."
    )
    if not run.earlier or models_to_load(run) or not run.folder.has("manifests", run.earlier[-1]["manifest"]):
        raise mismatch
    all_wants = [Wants(run, model) for model in run.plan.models]
    for wants in all_wants:
        list(wants.rounds())
    planned = manifest_rows(run.study, [result for wants in all_wants for result in wants.wanted])
    listed = read_manifest(run.folder, run.earlier[-1]["manifest"], *_NAMES)
    ours, theirs = ([[row.get(name) for name in _NAMES] for row in rows] for rows in (planned, listed))
    if ours != theirs:
        raise mismatch
    return all_wants


def _sample(results: list[WantedResult], seed: int) -> list[WantedResult]:
    rng, keys = random.Random(seed), set[str]()
    for is_own in (True, False):
        some = [result.key for result in results if (result.variant.role == "circuit") == is_own]
        keys.update(rng.sample(some, min(SAMPLE, len(some))))
    return [result for result in results if result.key in keys]


def _recomputed(plan: Plan, results: Sequence[WantedResult], store: str, device: str | None) -> Run:
    run = new_run(replace(plan, request=replace(plan.request, store=store)), device)
    run.folder.create()
    for model in plan.models:
        groups = defaultdict(list)
        for result in (result for result in results if result.setting.model is model):
            groups[result.setting, result.intervention].append(result)
        settings = list(dict.fromkeys(setting.whole or setting for setting, _ in groups))
        lacking = [Lacking(*place, some) for place, some in groups.items()]
        supply(run, Missing(model, lacking, settings), Executor(run.log, Submit(), quiet=False))
    return run


def _differences(theirs: Run, ours: Run, results: Sequence[WantedResult]) -> Iterator[Difference]:
    stored, computed = stored_values(theirs, results), stored_values(ours, results)
    for result in results:
        setting, variant = result.setting, result.variant
        names = (
            setting.model.label,
            setting.task.label,
            result.candidate.name,
            variant.name,
            result.intervention,
        )
        place = ", ".join(filter(None, names))
        if result.key not in stored or result.key not in computed:
            yield Difference(numpy.inf, 0, f"{place}: a value is not finite")
            continue
        old, new = (
            numpy.stack([values.clean, values.corrupt, values.circuit])
            for values in (stored[result.key], computed[result.key])
        )
        gaps, allowed = abs(old - new).max(0), ROUNDING[setting.model.entry.dtype] * abs(new[:2]).max()
        row = setting.rows(result.intervention)[gaps.argmax()]
        yield Difference(float(gaps.max()), float(allowed), f"{place}, example {row}")


def _differences_of_heads(theirs: Run, ours: Run, all_wants: Sequence[Wants]) -> Iterator[Difference]:
    """All of them, since that takes one forward pass."""
    for setting, job in (pair for wants in all_wants for pair in wants.observations.items()):
        replace(job, context=ours.context(setting.model, setting.task), size=1).perform()
        old, new = (run.folder.read_json("graphs", job.key)["nodes"] for run in (theirs, ours))
        for node, facts in new.items():
            for name, value in facts.items():
                gap = abs(numpy.subtract(old.get(node, {}).get(name, numpy.inf), value)).max()
                allowed = 4 * ROUNDING[setting.model.entry.dtype] * max(1, numpy.abs(value).max())
                if name != "pattern" or gap > allowed:  # a pattern is rounded
                    yield Difference(float(gap), allowed, f"{setting.model.label}, {node}'s {name}")


def _differences_of_fits(theirs: Run, ours: Run, all_wants: Sequence[Wants]) -> Iterator[Difference]:
    """What each dictionary explains."""
    jobs = {job.key: (c.setting, job) for wants in all_wants for c, job in wants.unit_observations.items()}
    for setting, job in jobs.values():
        replace(job, context=ours.context(setting.model, setting.task), size=1).perform()
        old, new = (run.folder.read_json("graphs", job.key)["fits"] for run in (theirs, ours))
        for site, (explained, _) in new.items():
            gap = abs((old.get(site, [numpy.inf])[0] or 0) - (explained or 0))
            allowed = 4 * ROUNDING[setting.model.entry.dtype] * max(1, abs(explained or 0))
            yield Difference(gap, allowed, f"{setting.model.label}, what the dictionary at {site} explains")
