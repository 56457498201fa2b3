"""The job that scores circuits, and stores their values often enough that a crash loses little."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy
import pyarrow

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.engine import Floats
from circuitkit.engine.warm import BatchCache
from circuitkit.metrics.spec import Reads
from circuitkit.metrics.texts import of_texts
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.job import SAVE_SECONDS, Done, Job
from circuitkit.steps.reuse import Reuse, known_values
from circuitkit.store import results, schemas
from circuitkit.store.folder import Folder
from circuitkit.store.texts import by_example


@dataclass(frozen=True)
class Ablate(Job):
    """Its `name` is the intervention's."""

    step = "ablate"
    circuits: dict[str, Circuit]  # by the key of the result
    blocks: dict[int, list[Example]]
    baselines: dict[int, tuple[float, float]]  # by row
    means: str | None
    reuse: list[Reuse]
    parent: Circuit | None = None  # of which each circuit lacks only a little
    constants: dict[str, str] = field(
        default_factory=dict
    )  # by result, if each has its own in place of means
    mean_set: list[Example] = field(default_factory=list)  # for the means of units
    texts: dict[str, list[str]] = field(default_factory=dict)  # by result, the files of what it generated
    own_texts: list[str] = field(default_factory=list)  # those of the unmodified model

    def perform_warm(self, warm: BatchCache) -> Done:
        """Do the job for a caller in this process, which keeps the batches for its next job."""
        return self.do(Folder(self.context.store, repair=True), warm) if self.size else Done()

    def do(self, folder: Folder, warm: BatchCache | None = None) -> Done:
        keys, output = list(self.circuits), _Output(self, folder)
        earlier_attempts = results.written_by(folder, "results", self.writer)
        saved = results.Stored(results.ResultFile.of(*file) for file in earlier_attempts.items())
        examples = [example for block in self.blocks.values() for example in block]
        block_of = numpy.array([number for number, block in self.blocks.items() for _ in block])
        rows = [example.row for example in examples]
        baselines = numpy.array([self.baselines[row] for row in rows])
        values = known_values(folder, self.reuse, keys, rows, baselines)  # [result, example]
        unknown = numpy.isnan(values).any(0)
        scorer: _Scorer | _TextScorer | None = None
        if unknown.any():
            scorer = _TextScorer(self, folder) if self.texts else _Scorer(self, folder, warm)
        # A GPU needs every block at once to be busy; a CPU is as fast on one block's worth of examples.
        enough = math.inf if scorer and scorer.on_gpu else schemas.BLOCK
        for blocks in _rounds(list(self.blocks), block_of[unknown].tolist(), enough):
            in_round = numpy.isin(block_of, blocks)
            columns, new = (
                numpy.flatnonzero(in_round).tolist(),
                numpy.flatnonzero(in_round & unknown).tolist(),
            )
            left = [i for i, key in enumerate(keys) if not saved.blocks(key).issuperset(blocks)]
            advance(len(keys) * len(columns) - len(left) * len(new))
            while left:
                done = left
                if scorer and new:
                    some = [keys[i] for i in left]
                    scored = scorer.first_values([examples[i] for i in new], some, output.seconds_left())
                    done = left[: len(scored)]
                    values[numpy.ix_(done, new)] = scored
                output.add([keys[i] for i in done], blocks, values[numpy.ix_(done, columns)])
                left = left[len(done) :]
        output.save()
        return Done(scorer.device_name if scorer else None, dict.fromkeys(keys, int(unknown.sum())))


def _rounds(blocks: list[int], blocks_to_compute: list[int], enough: float) -> Iterator[list[int]]:
    """Yield runs of blocks that have `enough` examples to compute. The second list has each one's block."""
    run, count = [], 0
    for block in blocks:
        run.append(block)
        count += blocks_to_compute.count(block)
        if count >= enough or block == blocks[-1]:
            yield run
            run, count = [], 0


class _Scorer:
    """A job's model, with its intervention ready."""

    def __init__(self, job: Ablate, folder: Folder, warm: BatchCache | None) -> None:
        self.session, self._job, self._folder, context = job.session(), job, folder, job.context
        self.on_gpu, self.device_name = self.session.on_gpu, self.session.device_name
        self._replacer = job.replacer(self.session, folder, job.means)
        self._splitter = self.session.splitter(job.circuits.values(), job.mean_set)
        model = (context.loading, context.process_weights, context.device)
        subject = (model, context.metric, job.name, job.means, job.parent, job.blocks)
        self._warm = warm.only(subject, job.room(self.session)) if warm else None

    def first_values(self, examples: Sequence[Example], keys: Sequence[str], seconds: float) -> Floats:
        """Return [result, example], for as many of the results as take about so long, and at least one."""
        from circuitkit.engine.scoring import Scoring, Work

        job, circuits = self._job, [self._job.circuits[key] for key in keys]
        if job.context.metric.reads is Reads.TOKENS:
            advance(len(examples))
            return self._losses(examples, keys[0])[None]
        if job.constants:
            advance(len(examples))
            return self.session.score(
                examples, circuits[:1], job.replacer(self.session, self._folder, job.constants[keys[0]])
            )
        session = self.session
        work = Work(examples, circuits, self._replacer, self._splitter, job.parent, self._warm)
        scoring = Scoring(session.model, session.metric, work)
        began, deadline = time.monotonic(), math.inf
        for progress in scoring:
            advance(round(progress.n_new * progress.share * len(examples)))
            if not progress.is_first_batch:  # the first batch has decided for the others
                continue
            now = time.monotonic()
            if not progress.n_done:
                # On a large model, preparing alone can take the time. It must not be most of the work.
                deadline = began + max(seconds * progress.share, 3 * (now - began))
            elif now > deadline:
                scoring.ask_only_for(progress.n_done)
        values: Floats = scoring.values().numpy()
        return values

    def _losses(self, examples: Sequence[Example], key: str) -> Floats:
        from circuitkit.engine.texts.losses import losses
        from circuitkit.engine.texts.one_pass import Intervened

        job, replacer, splitter = self._job, self._replacer, self._splitter
        if job.constants:
            replacer = job.replacer(self.session, self._folder, job.constants[key])
            splitter = self.session.splitter([job.circuits[key]])
        values: Floats = losses(
            Intervened(splitter, job.circuits[key], replacer, EVERYWHERE), examples
        ).numpy()
        return values


class _TextScorer:
    """It reads texts that are stored, and needs no model."""

    on_gpu, device_name = False, None

    def __init__(self, job: Ablate, folder: Folder) -> None:
        self._job, self._folder, self._own = job, folder, by_example(folder, job.own_texts)

    def first_values(self, examples: Sequence[Example], keys: Sequence[str], seconds: float) -> Floats:
        job, drawn = self._job, by_example(self._folder, self._job.texts[keys[0]])
        owners = [number for number, example in enumerate(examples) for _ in drawn[example.row]]
        texts = [text for example in examples for text in drawn[example.row]]
        repeated = [examples[number] for number in owners]
        values = of_texts(
            job.context.metric, job.note, repeated, texts, [self._own[x.row][0] for x in repeated]
        )
        advance(len(examples))
        return (numpy.bincount(owners, values) / numpy.bincount(owners))[None]


class _Output:
    """Values on their way to a file."""

    def __init__(self, job: Ablate, folder: Folder) -> None:
        self._job, self._folder, self._since = job, folder, time.monotonic()
        self._tables: list[pyarrow.Table] = []
        self._blocks: dict[str, set[int]] = defaultdict(set)

    def seconds_left(self) -> float:
        return SAVE_SECONDS - (time.monotonic() - self._since)

    def add(self, keys: list[str], blocks: list[int], values: Floats) -> None:
        """`values` is [key, example of these blocks]."""
        job = self._job
        rows = [(block, e.row, *job.baselines[e.row]) for block in blocks for e in job.blocks[block]]
        repeated = (numpy.tile(column, len(keys)) for column in zip(*rows, strict=True))
        names = pyarrow.array(keys).take(numpy.arange(len(keys)).repeat(len(rows)))
        self._tables.append(
            pyarrow.table([names, *repeated, values.ravel()], schema=schemas.TABLES["results"])
        )
        for key in keys:
            self._blocks[key].update(blocks)
        if self.seconds_left() < SAVE_SECONDS / 3:
            self.save()

    def save(self) -> None:
        if self._tables:
            results.write_results(
                self._folder, pyarrow.concat_tables(self._tables), self._blocks, self._job.writer
            )
        self._tables, self._blocks, self._since = [], defaultdict(set), time.monotonic()
