"""Screening: each circuit is scored on a growing sample, until what the study asks of it is known."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from circuitkit.analyses.analysis import Variant
from circuitkit.audit import sequential
from circuitkit.audit.sequential import LOOK, UNDECIDED, Interval
from circuitkit.interventions import is_splice
from circuitkit.steps.audit import stored_values
from circuitkit.steps.run import Run
from circuitkit.store.score_facts import ScreeningFacts
from circuitkit.study.setting import Setting
from circuitkit.study.wanted import Candidate, WantedResult

Score = tuple[Candidate, str]  # a circuit under an intervention


class Screening:
    """It reads all that it knows from the store, so going through its looks again gives the same outcome."""

    def __init__(self, run: Run, candidates: Sequence[Candidate]) -> None:
        self._run, self._candidates = run, candidates
        self._intervals = {
            (candidate, name): Interval()
            for candidate in (candidates if run.study.screen else ())
            for name in _screened_under(candidate)
        }
        self._last_samples: dict[Candidate, Setting] = {}
        self._outcomes: dict[Score, str] = dict.fromkeys(self._intervals, UNDECIDED)
        self._stopped: set[Candidate] = set()
        self.scored: list[WantedResult] = []  # in the looks so far

    def looks(self) -> Iterator[list[WantedResult]]:
        """Yield the results of each look, which the caller supplies before it asks for the next.

        A circuit whose values are then missing or not finite is screened no further, and gets every example.
        """
        going, number = list(dict.fromkeys(candidate for candidate, _ in self._intervals)), 0
        samples = {setting: setting.growing() for setting in {candidate.setting for candidate in going}}
        while going:
            asked = [x for one in going for x in self._results(one, samples[one.setting][number])]
            yield asked
            values, lacking = stored_values(self._run, asked), set[Candidate]()
            for result in asked:
                if result.key not in values:
                    lacking.add(result.candidate)
                    continue
                n_looks = len(samples[result.candidate.setting])
                interval = sequential.interval_at_look(values[result.key], n_looks)
                self._intervals[result.candidate, result.intervention] = interval
                self._last_samples[result.candidate] = result.setting
                self.scored.append(result)
            number += 1
            self._judge([candidate for candidate in going if candidate not in lacking])
            going = [
                candidate
                for candidate in going
                if not (candidate in lacking or candidate in self._stopped)
                and number < len(samples[candidate.setting])
            ]

    def _results(self, candidate: Candidate, sample: Setting) -> Iterator[WantedResult]:
        for name in _screened_under(candidate):
            key = self._run.generation(sample.keys.result(candidate.circuit, name))
            variant = Variant(LOOK, f"{len(sample.examples)} examples", candidate.circuit)
            yield WantedResult(candidate, variant, sample, name, key)

    def _judge(self, looked_at: Sequence[Candidate]) -> None:
        """Rivals share a task and an intervention. A circuit stops when all its outcomes are known."""
        screen, rivals, outcomes = self._run.study.screen, defaultdict(list), dict[Score, str]()
        assert screen
        for candidate, name in self._intervals:
            rivals[candidate.setting.task, name].append((candidate, name))
        for scores in rivals.values():
            intervals = [self._intervals[score] for score in scores]
            if screen.above is not None:
                outcomes.update(zip(scores, sequential.sides(intervals, screen.above), strict=True))
            elif screen.best:
                outcomes.update(zip(scores, sequential.among_best(intervals, screen.best), strict=True))
        for candidate in looked_at:
            own = {(candidate, name): outcomes[candidate, name] for name in _screened_under(candidate)}
            is_last = self._last_samples[candidate] is candidate.setting
            if is_last or UNDECIDED not in own.values():
                self._outcomes |= own
                self._stopped.update([] if is_last else [candidate])

    def candidates(self) -> list[Candidate]:
        """Return the circuits with their outcomes. One that stopped has its last sample as its setting."""
        return [self._screened(candidate) for candidate in self._candidates]

    def _screened(self, candidate: Candidate) -> Candidate:
        names = [name for name in _screened_under(candidate) if (candidate, name) in self._outcomes]
        if not names:
            return candidate
        outcomes = {name: self._outcomes[candidate, name] for name in names}
        if candidate not in self._stopped:
            return replace(candidate, screened={name: ScreeningFacts(x) for name, x in outcomes.items()})
        facts = {name: ScreeningFacts(x, *self._intervals[candidate, name]) for name, x in outcomes.items()}
        return replace(candidate, setting=self._last_samples[candidate], screened=facts)

    @property
    def outgrown(self) -> list[WantedResult]:
        """Return the results of all but each circuit's last look, which is its own score."""
        stays = {x: sample for x, sample in self._last_samples.items() if x in self._stopped}
        return [x for x in self.scored if x.setting is not stays.get(x.candidate, x.candidate.setting)]


def _screened_under(candidate: Candidate) -> list[str]:
    names = candidate.setting.interventions if candidate.graph.marks_circuit else ()
    return [name for name in names if not is_splice(name)]
