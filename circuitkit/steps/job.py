"""A job is one call of a step. It is plain data with all that a worker needs, and it writes its own files."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from circuitkit.files import digest
from circuitkit.metrics.spec import MetricSpec
from circuitkit.models import dictionaries
from circuitkit.models.memory import room_to_hold
from circuitkit.models.placement import Loading
from circuitkit.store.folder import Folder
from circuitkit.store.metrics import note_read

if TYPE_CHECKING:
    from circuitkit.engine.replacement import Replacer
    from circuitkit.engine.session import Session

SAVE_SECONDS = 25.0  # about the most work that a kill loses


@dataclass(frozen=True)
class Context:
    store: str
    run_id: str
    model: str
    task: str
    loading: Loading
    process_weights: bool
    metric: MetricSpec
    device: str | None
    budget: int | None  # bytes for activations
    fresh: bool
    main_memory: int | None  # bytes, where a worker has only a share of its machine


@dataclass(frozen=True)
class Done:
    """What a job tells its run."""

    device: str | None = None  # the name of the one that it used
    new_values: dict[str, int] = field(default_factory=dict)  # by result, how many it could not reuse
    also_written: list[str] = field(default_factory=list)  # the keys of files besides its own


@dataclass(frozen=True)
class Job:
    """With a `size` of 0, a job stands for work that the store has already."""

    step: ClassVar[str]
    context: Context
    name: str
    key: str  # of the file that it writes, or of its share of a step
    size: int  # in the units in which it reports progress

    def do(self, folder: Folder) -> Done:
        raise NotImplementedError

    def perform(self) -> Done:
        return self.do(Folder(self.context.store, repair=True)) if self.size else Done()

    @property
    def title(self) -> str:
        return f"{self.name}: {self.context.model}, {self.context.task}"

    @property
    def writer(self) -> str:
        """Return the mark on its files, by which a second attempt finds what the first one saved."""
        return digest(self.context.run_id, self.key)

    def room(self, session: "Session") -> int:
        """Return bytes for batches that stay warm."""
        if self.context.budget:
            return self.context.budget
        return room_to_hold(session.model.device, session.model.n_bytes, self.context.main_memory)

    def session(self) -> "Session":
        """Open a session on this process's model. This is where a run first imports torch."""
        from circuitkit.engine.session import Session
        from circuitkit.metrics.custom import metric_function
        from circuitkit.models.resident import resident

        context = self.context
        model = resident(context.loading, context.device)
        return Session(model, metric_function(context.metric, self.note), context.budget, dictionaries.load)

    def note(self, path: str, content: str) -> None:
        """Note a file that the user's metric has read."""
        note_read(Folder(self.context.store), self.context.metric.key[1], path, content)

    def replacer(self, session: "Session", folder: Folder, means_file: str | None) -> "Replacer":
        """Return the intervention that the job is named after, with its means or constants."""
        from circuitkit.engine.means import Means
        from circuitkit.engine.replacement import Replacer

        means = None
        if means_file:
            table, facts = folder.read_array("cache/means", means_file)
            means = Means.stored(table, facts["groups"], session.model.device)
        return Replacer(self.name, means, self.context.process_weights)


def in_shares(keys: list[str], size: int) -> list[list[str]]:
    """With no keys there is one empty share, whose job shows that the store has the work."""
    return [keys[start : start + size] for start in range(0, len(keys), size)] if keys else [[]]
