"""The plan minus the store: which of a model's results and baselines a run must compute."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from circuitkit.models.memory import MemoryNeeds, needs, with_tables
from circuitkit.prompts.example import Example
from circuitkit.steps import active, graphs, heads, performance, routing, texts, units
from circuitkit.steps.audit import audits_of, stored_values
from circuitkit.steps.job import Job
from circuitkit.steps.run import Run
from circuitkit.steps.screening import Screening
from circuitkit.store import results
from circuitkit.store.records import Fields
from circuitkit.study.maps import map_results
from circuitkit.study.models import Model
from circuitkit.study.setting import Setting
from circuitkit.study.training import training_results
from circuitkit.study.wanted import WantedResult, empty_results, limits, wanted_results


class MissingResults(NamedTuple):
    """The results of one setting and intervention that the store lacks, each once. There may be none."""

    setting: Setting
    intervention: str
    results: list[WantedResult]


@dataclass(frozen=True)
class Round:
    """What one round must compute."""

    model: Model
    lacking: list[MissingResults]
    settings: list[Setting]  # that no earlier round had. A study with no circuits still has its baselines.
    stored: results.Stored | None = None  # the store as it now is, if this run's own values can be reused


class _Asking:
    """It turns the results that each round asks for into what that round must compute."""

    def __init__(self, run: Run, model: Model, supplied: Iterable[WantedResult] = ()) -> None:
        self._run, self._model = run, model
        self.settings: list[Setting] = []  # that anything is scored on
        self._listed = {result.key for result in supplied}  # the keys that some round has lacked

    def round(self, asked: list[WantedResult]) -> Round:
        lacking: dict[tuple[Setting, str], MissingResults] = {}
        for result in (result for result in asked if result.key):
            place = result.setting, result.intervention
            group = lacking.setdefault(place, MissingResults(result.setting, result.intervention, []))
            is_stored = is_whole(result, self._run.stored) and texts.are_stored(
                self._run, texts.of_result(result)
            )
            if result.key not in self._listed and not is_stored:
                self._listed.add(result.key)
                group.results.append(result)
        settings = [setting.whole or setting for setting, _ in lacking]
        if not self._run.study.circuits:
            settings = [setting for setting in self._run.plan.settings if setting.model is self._model]
        new = [setting for setting in dict.fromkeys(settings) if setting not in self.settings]
        self.settings += new
        return Round(self._model, list(lacking.values()), new)


def screening_rounds(run: Run, model: Model) -> Iterator[Round]:
    """Yield a round for each look. They come before all others, since they decide what else is wanted."""
    asking = _Asking(run, model)
    for asked in Screening(run, graphs.candidates(run, model)).looks() if run.study.screen else ():
        yield replace(asking.round(asked), stored=results.stored_results(run.folder))


class RequestedResults:
    """All that a run wants of one model, to be asked for after discovery.

    The first round has the study's circuits and their analyses. The later ones are the audit's, whose tests
    choose what to score from the values of the rounds before.
    """

    def __init__(self, run: Run, model: Model) -> None:
        self._run, self.model = run, model
        if model not in run.log.wanted:
            run.log.wanted[model] = _wanted(run, model)
        self._first = [result._replace(key=run.generation(result.key)) for result in run.log.wanted[model]]
        candidates = dict.fromkeys(
            result.candidate for result in self._first if result.variant.role == "circuit"
        )
        self.audits = audits_of(run, list(candidates))
        self.observations = heads.planned(run, model, self._first)
        self.unit_observations = units.planned(run, list(candidates))
        self.routings = list(routing.planned(run, model, self._first))
        self._asking = _Asking(run, model, run.log.looked_at[model])
        self.settings = self._asking.settings  # that anything is scored on

    @property
    def wanted(self) -> list[WantedResult]:
        """Return the results of the rounds so far, stored or not."""
        facts = (fact for pair in self.observations.items() for fact in heads.facts(self._run, *pair))
        of_units = (fact for pair in self.unit_observations.items() for fact in units.facts(self._run, *pair))
        return [
            *self._first,
            *(result for audit in self.audits for result in audit.wanted),
            *facts,
            *of_units,
            *(fact for one in self.routings for fact in routing.facts(self._run, one)),
        ]

    @property
    def observing(self) -> list[Job]:
        """Return the jobs that look at heads, units and routing."""
        jobs: list[Job] = [*self.observations.values(), *self.unit_observations.values()]
        jobs += [one.job for one in self.routings]
        return list({job.key: job for job in jobs}.values())

    def rounds(self) -> Iterator[Round]:
        """The caller supplies what each lacks before it asks for the next."""
        yield self._asking.round(self._first)
        going = [audit for audit in self.audits if audit.asked]
        while going:
            values = stored_values(self._run, [result for audit in going for result in audit.asked])
            for audit in going:
                audit.answer(values)
            going = [audit for audit in going if audit.asked]
            missing = self._asking.round([result for audit in going for result in audit.asked])
            lacking = [group for group in missing.lacking if group.results]
            if lacking or missing.settings:
                yield replace(missing, lacking=lacking, stored=results.stored_results(self._run.folder))


def _wanted(run: Run, model: Model) -> list[WantedResult]:
    screening = Screening(run, list(active.with_active_features(run, graphs.candidates(run, model))))
    list(screening.looks())
    run.log.looked_at[model] = screening.scored
    candidates, wanted = screening.candidates(), list[WantedResult]()
    marked = [candidate for candidate in candidates if candidate.graph.marks_circuit]
    first_by_setting = {candidate.setting: candidate for candidate in reversed(marked)}
    for candidate in first_by_setting.values():
        wanted += empty_results(candidate)
    for candidate in candidates:
        wanted += [*wanted_results(run.study, candidate), *training_results(candidate)]
        for warning in limits(run.study, candidate):
            run.log.warn(warning)
    for setting in run.plan.settings:
        wanted += map_results(run.study, setting) if setting.model is model else ()
    return [*wanted, *screening.outgrown]


def is_whole(result: WantedResult, stored: results.Stored) -> bool:
    return not stored.lacking(result.key, len(result.setting.blocks(result.intervention)))


def unknown_baselines(run: Run, missing: Round) -> dict[Setting, dict[str, Example]]:
    """Return by key the examples whose baselines the store lacks. Only the first setting lists a shared
    one.
    """
    known = set() if run.fresh else set(results.baseline_files(run.folder.survey("baselines"), finite=True))
    unknown = {}
    for setting in missing.settings:
        rows = zip(setting.keys.rows, setting.examples, strict=True)
        unknown[setting] = {row.key: example for row, example in rows if row.key not in known}
        known.update(unknown[setting])
    return unknown


def unknown_examples(run: Run, examples: dict[str, Example]) -> dict[str, Example]:
    """Return by key those of these examples whose baselines the store lacks. They are only put to the
    model.
    """
    known = results.baseline_files(run.folder.survey("baselines")) if examples and not run.fresh else {}
    return {key: example for key, example in examples.items() if key not in known}


def stored_baselines(run: Run, setting: Setting) -> dict[int, Fields] | None:
    """Return the baselines by row, as the store now has them, each with its `file`. None if it lacks some."""
    rows = setting.keys.rows
    values = results.baselines_of(run.folder, [row.key for row in rows])
    return {row.number: values[row.key] for row in rows} if all(row.key in values for row in rows) else None


def has_work(run: Run, missing: Round) -> bool:
    if any(group.results for group in missing.lacking) or any(unknown_baselines(run, missing).values()):
        return True
    if not all(texts.are_stored(run, texts.of_baselines(setting)) for setting in missing.settings):
        return True
    return any(unknown_examples(run, performance.without_bos(run, setting)) for setting in missing.settings)


def models_to_load(run: Run) -> list[Model]:
    """Return the models that anything is missing for, as the run begins."""

    def is_needed(model: Model) -> bool:
        if not graphs.has_all_graphs(run, model) or active.jobs(run, model):
            return True
        if any(
            unknown_examples(run, ambiguous.examples) for ambiguous in run.plan.ambiguous_answers_on(model)
        ):
            return True
        if any(has_work(run, missing) for missing in screening_rounds(run, model)):
            return True
        requested = RequestedResults(run, model)
        if any(job.size for job in requested.observing):
            return True
        return any(has_work(run, missing) for missing in requested.rounds())

    if run.log.to_load is None:
        run.log.to_load = [model for model in run.plan.models if is_needed(model)]
    return run.log.to_load


def memory_needed(run: Run, model: Model) -> MemoryNeeds:
    settings = [setting for setting in run.plan.own_settings if setting.model is model]
    discoveries = run.plan.discoveries_on(model)
    examples = [example for setting in settings for example in setting.examples]
    examples += [example for discovery in discoveries for example in discovery.examples]
    n_slots = 0  # of a table of means
    for setting in settings:
        if setting.positional and setting.means:
            longest = max(len(prompt.clean) for prompt in setting.means.prompts)
            n_slots = max(n_slots, len(setting.means.groups) * longest)
    gradients = any(discovery.entry.method.gradients for discovery in discoveries)
    n_new = max(
        (x.task.metric.decoding.max_new_tokens for x in settings if x.task.metric.decoding), default=0
    )
    length = max(len(example.clean) for example in examples) + n_new
    need = needs(
        model.card,
        model.entry.dtype,
        run.study.memory_mb,
        length,
        n_slots,
        gradients,
        model.loading.placement(run.device),
    )
    by_site = [discovery.dictionaries for discovery in discoveries]
    by_site += [dict(c.graph.dictionaries) for c in run.plan.candidates if c.setting.model is model]
    n_scores = max((len(discovery.catalog) for discovery in discoveries), default=0)
    return with_tables(need, model.card, n_scores, (one for some in by_site for one in some.values()))
