"""`circuitkit verify`: a bundle's values are computed again, and all else is derived again from them."""

import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from circuitkit.bundles import differences
from circuitkit.bundles.deriving import derive_store, differing_files
from circuitkit.bundles.differences import Difference
from circuitkit.bundles.layout import FACTS, INSTRUCTIONS, PAGE, README, STORE, drawn_by
from circuitkit.bundles.pages import is_same_page
from circuitkit.bundles.unpacking import unpack
from circuitkit.errors import InputError
from circuitkit.files import MB, parse_json, read_text
from circuitkit.flows.executor import Executor, Submit
from circuitkit.flows.study import supply
from circuitkit.report.report import Report
from circuitkit.steps import active, discover, performance, spellings
from circuitkit.steps.missing import MissingResults, RequestedResults, Round
from circuitkit.steps.run import Run, new_run
from circuitkit.store.manifests import read_manifest
from circuitkit.study.plan import Plan
from circuitkit.study.planning import make_plan
from circuitkit.study.wanted import WantedResult

SAMPLE = 12  # of the circuits' own results, and as many of all others
_NAMES = ("model", "task", "circuit", "intervention", "role", "variant", "key")


class Verified(NamedTuple):
    n_results: int
    n_checked: int
    n_values: int
    differences: list[Difference]  # the largest in each thing that was computed again
    edited: list[str]  # the files that do not follow from the values
    unchecked: list[str]  # sentences that say what was taken as it is


def verify(file: Path, everything: bool, seed: int, trust_code: bool, device: str | None) -> Verified:
    with TemporaryDirectory() as name, _own_cache(Path(name, "cache")):
        (folder := Path(name, "bundle").resolve()).mkdir()
        theirs = new_run(make_plan(unpack(file, folder, trust_code)), repair=False)
        derived = _derived(theirs, str(folder.with_name("derived") / STORE), file)
        same_figures = parse_json(read_text(folder / FACTS, MB)).get("drawn_by") == drawn_by()
        edited = list(differing_files(theirs.folder, derived.folder)) or list(
            _edited_pages(folder, same_figures)
        )
        stored = {result.key: result for result in reversed(derived.log.scored) if result.key}
        chosen = list(stored.values()) if everything else _sample(list(stored.values()), seed)
        ours = new_run(_in_store(theirs, str(folder.with_name("again"))), device)
        found = list(_recomputed(derived, ours, chosen, everything))
        n_values = sum(result.setting.n_examples(result.intervention) for result in chosen)
        unchecked = list(_unchecked(theirs, everything, same_figures))
        return Verified(len(stored), len(chosen), n_values, found, edited, unchecked)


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


def _in_store(run: Run, store: str) -> Plan:
    return replace(run.plan, request=replace(run.plan.request, store=store))


def _derived(theirs: Run, store: str, file: Path) -> Run:
    """Run the bundle's study on its values. It must want just the results that the bundle names."""
    last = theirs.earlier[-1] if theirs.earlier else None
    if last and theirs.folder.has("manifests", last["manifest"]):
        run = derive_store(_in_store(theirs, store), theirs.folder, last)
        if run and _names(run, run.log.record["manifest"]) == _names(theirs, last["manifest"]):
            return run
    raise InputError(
        f"{file}: its results are not those of its study and inputs. It was changed after it was packed, "
        f"or is from another version of circuitkit: {FACTS} has the versions."
    )


def _names(run: Run, manifest: str) -> list[list[object]]:
    return [[row.get(name) for name in _NAMES] for row in read_manifest(run.folder, manifest, *_NAMES)]


def _edited_pages(folder: Path, same_figures: bool) -> Iterator[str]:
    """Draw the page again, from a store that has been checked."""

    def text_of(path: Path) -> bytes | None:
        if not path.is_file():
            return None
        return (
            path.read_bytes()
            if same_figures
            else re.sub(rb"(?s)<svg[^>]*xmlns:xlink.*?</svg>", b"", path.read_bytes())
        )

    Report(folder / STORE).save_html(again := folder.with_name(PAGE))
    theirs, ours = text_of(folder / PAGE), text_of(again)
    if not (theirs and ours and is_same_page(theirs, ours)):
        yield PAGE
    if text_of(folder / README) != INSTRUCTIONS.encode():
        yield README


def _sample(results: list[WantedResult], seed: int) -> list[WantedResult]:
    rng, keys = random.Random(seed), set[str]()
    for is_own in (True, False):
        some = [result.key for result in results if (result.variant.role == "circuit") == is_own]
        keys.update(rng.sample(some, min(SAMPLE, len(some))))
    return [result for result in results if result.key in keys]


def _recomputed(
    theirs: Run, ours: Run, results: Sequence[WantedResult], everything: bool
) -> Iterator[Difference]:
    """Compute these results in an empty store, with all that takes only one pass over the prompts."""
    ours.folder.create()
    do = Executor(ours.log, Submit(), quiet=False)
    for model in theirs.plan.models:
        requested, known = RequestedResults(theirs, model), set(ours.folder.entries("graphs"))
        list(requested.rounds())
        groups = defaultdict(list)
        for result in (result for result in results if result.setting.model is model):
            groups[result.setting, result.intervention].append(result)
        do("spellings", spellings.jobs(ours, model))
        lacking = [MissingResults(*place, some) for place, some in groups.items()]
        supply(ours, Round(model, lacking, requested.settings), do)
        observing = [
            *requested.observations.items(),
            *((c.setting, job) for c, job in requested.unit_observations.items()),
            *((c.setting, job) for c, job in active.planned(theirs, model).items()),
        ]
        for setting, job in {job.key: (setting, job) for setting, job in observing}.values():
            replace(job, context=ours.context(model, setting.task), size=1).perform()
        if everything:
            do("discovery", discover.scoring_jobs(ours, model))
            do("graphs", discover.averaging_jobs(ours, model))
        if ours.log.failures:
            raise InputError(f"some values cannot be computed on this machine: {ours.log.failures[0].cause}")
        for setting in requested.settings:
            place = f"{model.label}, {setting.task.label}"
            for keys in ([row.key for row in setting.keys.rows], [*performance.without_bos(theirs, setting)]):
                yield from differences.of_predictions(theirs, ours, model, keys, place)
        for doubts in theirs.plan.ambiguous_answers_on(model):
            yield from differences.of_predictions(theirs, ours, model, [*doubts.examples], model.label)
        for key in sorted(
            (ours.folder.entries("graphs").keys() - known) & theirs.folder.entries("graphs").keys()
        ):
            yield from differences.of_graph(theirs, ours, model, key)
    yield from differences.of_texts(theirs, ours, theirs.plan.request.name)
    yield from differences.of_results(theirs, ours, results)


def _unchecked(run: Run, everything: bool, same_figures: bool) -> Iterator[str]:
    discoveries = run.plan.discoveries
    if taken := [
        name for one in discoveries if not (everything and one.entry.method.score) for name in one.names
    ]:
        yield (
            f"How these circuits were found was not repeated: {', '.join(dict.fromkeys(taken))}. They "
            "were taken as they are stored, with their scores, training curves and stability."
        )
    if not same_figures:
        yield (
            f"The figures of {PAGE} were drawn by another version of matplotlib or Graphviz, so only its "
            "text was "
            "compared. Draw them again: unpack the bundle, and run `circuitkit report --html`."
        )
