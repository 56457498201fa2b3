"""A study that has been read and checked: all that a run is to do. `planning` makes one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from circuitkit.study.ambiguous import AmbiguousAnswers, ambiguous_answers
from circuitkit.study.discovery import Discovery
from circuitkit.study.expectations import ScoreName
from circuitkit.study.models import Model
from circuitkit.study.notes import Failure
from circuitkit.study.related import RelatedTask
from circuitkit.study.request import Request
from circuitkit.study.setting import Setting
from circuitkit.study.tasks import Task
from circuitkit.study.wanted import Candidate

Related = Mapping[str, Sequence[RelatedTask]]  # a test of the audit -> the other tasks that it scores


@dataclass(frozen=True, eq=False)
class Plan:
    request: Request
    command: str  # run, or discover
    models: Sequence[Model]
    discoveries: Sequence[Discovery]
    warnings: Sequence[str]
    settings: Sequence[Setting] = ()  # one for each model and task
    related: Mapping[tuple[Model, Task], Related] = field(default_factory=dict)
    candidates: Sequence[Candidate] = ()  # from files or from Python
    names: Sequence[str] = ()  # of all its circuits, those to be discovered and the edits included
    keep_going: bool = False
    failures: Sequence[Failure] = ()

    def discoveries_on(self, model: Model) -> list[Discovery]:
        return [discovery for discovery in self.discoveries if discovery.model is model]

    def ambiguous_answers_on(self, model: Model) -> list[AmbiguousAnswers]:
        return [ambiguous for ambiguous in self._ambiguous_answers if ambiguous.model is model]

    @cached_property
    def _ambiguous_answers(self) -> list[AmbiguousAnswers]:
        related = [
            other.setting for tests in self.related.values() for some in tests.values() for other in some
        ]
        readers: list[Setting | Discovery] = [*self.settings, *self.discoveries, *related]
        encoders = {(reader.model, reader.task): reader.encoder for reader in readers}
        return [ambiguous_answers(model, task, encoder) for (model, task), encoder in encoders.items()]

    @cached_property
    def own_settings(self) -> set[Setting]:
        """Return the settings of the study's own tasks, whichever of their rows each circuit is scored on."""
        held_out = {discovery.scored_on for discovery in self.discoveries if discovery.scored_on}
        return {*self.settings, *held_out, *(candidate.setting for candidate in self.candidates)}

    @property
    def tasks(self) -> set[Task]:
        """Return every task that anything is found or scored on."""
        tasks = {discovery.task for discovery in self.discoveries}
        tasks.update(setting.task for setting in self.settings)
        for related in self.related.values():
            tasks.update(other.setting.task for others in related.values() for other in others)
        return tasks

    @property
    def has_scored_graphs(self) -> bool:
        """Say whether it has scored graphs or may have, since a file that cannot be read might be one."""
        return bool(self.discoveries or self.failures) or any(c.graph.scores for c in self.candidates)

    @property
    def score_names(self) -> list[ScoreName]:
        """Name every score that the study should have, those of broken circuits included."""
        broken = [failure.circuit for failure in self.failures if failure.circuit]
        return [
            ScoreName(setting.model.label, setting.task.label, circuit, intervention)
            for setting in self.settings
            for circuit in dict.fromkeys([*self.names, *broken])
            for intervention in setting.interventions
        ]
