"""What happens in a run. It is the only part of one that changes."""

from collections import Counter

from circuitkit.steps.job import Done, Job
from circuitkit.store.records import Fields
from circuitkit.study.models import Model
from circuitkit.study.notes import Notes
from circuitkit.study.plan import Plan
from circuitkit.study.tasks import Task
from circuitkit.study.wanted import WantedResult


class Log(Notes):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.keep_going, plan.warnings, plan.failures)
        self.n_submitted = 0  # jobs
        self.written: set[str] = set()  # the keys of the jobs that are done
        self.new_values = Counter[str]()  # by result, how many values its jobs computed and did not reuse
        self.devices: set[str] = set()
        self.to_load: list[Model] | None = None  # once that has been worked out
        self.wanted: dict[Model, list[WantedResult]] = {}  # settled once discovery is over
        self.looked_at: dict[Model, list[WantedResult]] = {}  # by screening, which has supplied them
        self.scored: list[WantedResult] = []  # all of those, each under the key of its stored values
        self.record: Fields = {}  # as it is stored, once the run has ended

    def note_done(self, job: Job, done: Done) -> None:
        self.written.update([job.key, *done.also_written])
        self.new_values.update(done.new_values)
        if done.device:
            self.devices.add(done.device)

    def has_failed_job(self, model: Model, task: Task) -> bool:
        places = ((failure.model, failure.task, failure.circuit) for failure in self.failures)
        return (model.label, task.label, None) in places
