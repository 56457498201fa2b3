"""Carrying the audit's tests through their rounds. Each asks for circuits, and reads their stored values."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy

from circuitkit.analyses.analysis import Variant
from circuitkit.audit import AUDIT
from circuitkit.audit.outcomes import NOT_APPLICABLE, Finding
from circuitkit.audit.sequential import LOOK
from circuitkit.audit.subject import Audited, AuditTest, OtherTask
from circuitkit.audit.values import Values
from circuitkit.errors import InputError
from circuitkit.interventions import INTERVENTIONS
from circuitkit.steps.run import Run
from circuitkit.store import results
from circuitkit.study.models import Model
from circuitkit.study.related import RelatedTask
from circuitkit.study.wanted import Candidate, WantedResult, check_lengths

UNSCORED = Finding(None, NOT_APPLICABLE, "Some of its values are missing or not finite; see `failures`.")
SPLICED = Finding(
    None,
    NOT_APPLICABLE,
    "This test is for a circuit that is kept, and this intervention replaces the circuit.",
)
NO_SWAP = Finding(None, NOT_APPLICABLE, "This test is for a direction, under `noising` or `denoising`.")


def _unfit(test: AuditTest, candidate: Candidate, intervention: str) -> Finding | None:
    how = INTERVENTIONS[intervention]
    if test.of_directions:
        return None if candidate.circuit.has_directions and how.paired else NO_SWAP
    return SPLICED if how.is_splice else None


class Audit:
    """One test of one circuit, under one intervention."""

    def __init__(
        self,
        run: Run,
        test: AuditTest,
        candidate: Candidate,
        intervention: str,
        others: Sequence[Candidate],
        norms: Sequence[float],
    ) -> None:
        """`others` are the model's circuits of the same name, on every task of the study."""
        self.test, self.candidate, self.intervention, self._run = test, candidate, intervention, run
        setting, study = candidate.setting, run.study
        related = run.plan.related[setting.model, setting.task].get(test.name, ())
        self._settings = {other.setting.task.label: other.setting for other in related}
        self.subject = Audited(
            candidate.spliced if test.of_directions else candidate.claim,
            candidate.graph,
            study.seed,
            study.n_random,
            n_examples=setting.n_examples(intervention),
            metric=setting.task.metric.name,
            degenerate_below=study.degenerate_below,
            n_search_examples=study.n_search_examples,
            n_greedy_runs=study.n_greedy_runs,
            other_tasks={other.setting.task.label: self._described(other, others) for other in related},
            folds=candidate.folds,
            norms=norms,
            intervention=intervention,
        )
        self._rounds, unfit = test.rounds(self.subject), _unfit(test, candidate, intervention)
        first = [] if unfit else next(self._rounds)
        self.asked = [self._wanted(variant) for variant in first]  # empty once it has ended
        self._scored: dict[tuple[str | None, str], WantedResult] = {}
        self._findings = [unfit] if unfit else []

    def _described(self, other: RelatedTask, others: Sequence[Candidate]) -> OtherTask:
        setting, own_circuit = other
        if self.intervention not in setting.interventions:
            return OtherTask(f"{setting.task.label} has too few prompts for {self.intervention}.")
        if own_circuit is None and self.test.name == "generalization":
            found_there = (
                c for c in others if c.folds.n_examples and c.setting.task.label == setting.task.label
            )
            own_circuit = next((c.circuit for c in found_there if c is not self.candidate), None)
        try:
            check_lengths(self.candidate.graph, setting)
            setting.positions.check(self.candidate.circuit.positions)
        except InputError as error:
            return OtherTask(lacks_positions=str(error))
        return OtherTask(own_circuit=own_circuit)

    def _wanted(self, variant: Variant) -> WantedResult:
        setting = self._settings[variant.task] if variant.task else self.candidate.setting
        if variant.n_examples:
            setting = setting.fewer(self.intervention, variant.n_examples)
        key = setting.keys.result(variant.circuit, self.intervention) if variant.circuit else ""
        return WantedResult(self.candidate, variant, setting, self.intervention, self._run.generation(key))

    def answer(self, values: dict[str, Values]) -> None:
        """Give the test the values of what it has `asked` for, by key.

        One that is not among them ends the test.
        """
        asked, self.asked = self.asked, []
        if any(result.key not in values for result in asked):
            self._findings = [UNSCORED]
            return
        try:
            variants = self._rounds.send([values[result.key] for result in asked])
            while not variants:
                variants = self._rounds.send([])
        except StopIteration as end:
            self._findings = end.value
            return
        self.asked = [self._wanted(variant) for variant in variants]
        again = {_sampled(result) for result in self.asked}
        for result in (result for result in asked if _sampled(result) in again):
            looked = result._replace(variant=result.variant._replace(role=LOOK))
            self._scored[result.variant.name, result.key] = looked
        self._scored.update({(result.variant.name, result.key): result for result in self.asked})

    @property
    def wanted(self) -> Iterator[WantedResult]:
        """Yield its rows of the manifest: its findings, and the circuits that it has asked for."""
        for finding in self._findings:
            yield self._wanted(Variant(self.test.name, finding.detail, None, finding.row))
        yield from self._scored.values()


def _sampled(result: WantedResult) -> tuple[object, ...]:
    """Return what stays the same when a test asks for a circuit again, on more examples."""
    return result.variant.role, result.variant.name, result.variant.task, result.circuit.key


def audits_of(run: Run, candidates: Sequence[Candidate]) -> list[Audit]:
    """The candidates are of one model."""
    tests, namesakes = [AUDIT[name] for name in run.study.tests], defaultdict(list)
    norms = _norms(run, candidates[0].setting.model) if candidates and run.study.needs("norms") else []
    for candidate in candidates:
        namesakes[candidate.name].append(candidate)
    return [
        Audit(run, test, candidate, intervention, namesakes[candidate.name], norms)
        for candidate in candidates
        if candidate.graph.marks_circuit and not candidate.is_stopped
        for intervention in candidate.setting.interventions
        for test in tests
        if not test.of_directions or candidate.circuit.has_directions or test.name in run.study.audit
    ]


def _norms(run: Run, model: Model) -> list[float]:
    """There are none until their job has stored them."""
    if not run.has("graphs", model.norms_key):
        return []
    return list(run.folder.read_json("graphs", model.norms_key)["norms"])


def stored_values(run: Run, asked: Sequence[WantedResult]) -> dict[str, Values]:
    """Return by key the results that are whole and finite."""
    stored, keys_by_place, values = results.stored_results(run.folder), defaultdict(set), {}
    for result in asked:
        keys_by_place[result.setting, result.intervention].add(result.key)
    for (setting, intervention), some in keys_by_place.items():
        keys = sorted(some)
        rows = setting.rows(intervention)
        grid = results.read_grid(run.folder, keys, rows, stored.files_with(keys))
        for key, columns in zip(keys, grid, strict=True):
            if numpy.isfinite(columns).all():
                values[key] = Values.of(setting.first_copies(rows), *columns.T)
    return values
