"""The model's own value on each clean and corrupt prompt, and what it predicts."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from circuitkit.files import digest
from circuitkit.metrics.spec import Reads
from circuitkit.metrics.texts import of_texts
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps import texts
from circuitkit.steps.job import SAVE_SECONDS, Done, Job, in_shares
from circuitkit.steps.missing import Round, unknown_baselines, unknown_examples
from circuitkit.steps.performance import without_bos
from circuitkit.steps.run import Run
from circuitkit.store import results
from circuitkit.store.folder import Folder
from circuitkit.store.records import Fields
from circuitkit.store.schemas import BLOCK
from circuitkit.store.texts import by_example

if TYPE_CHECKING:
    from circuitkit.engine.session import Session

MAX_EXAMPLES = 16 * BLOCK


@dataclass(frozen=True)
class Baselines(Job):
    step = "baselines"
    examples: dict[str, Example]  # by key
    texts: Sequence[Sequence[str]] = ()  # of a task that generates: the files of its clean and corrupt texts

    def do(self, folder: Folder) -> Done:
        session = None if self.texts else self.session()
        done = results.baseline_files(results.written_by(folder, "baselines", self.writer))
        keys = [key for key in self.examples if key not in done]
        rows, since, step = [], time.monotonic(), MAX_EXAMPLES if session and session.on_gpu else BLOCK
        for start in range(0, len(keys), step):
            some = keys[start : start + step]
            examples = [self.examples[key] for key in some]
            found = self._computed(session, examples) if session else self._of_texts(folder, examples)
            rows += [{"key": key, **row} for key, row in zip(some, found, strict=True)]
            advance(len(some))
            if time.monotonic() - since > SAVE_SECONDS or start + step >= len(keys):
                results.write_baselines(folder, rows, self.writer)
                rows, since = [], time.monotonic()
        return Done(session.device_name if session else None)

    def _computed(self, session: "Session", examples: list[Example]) -> list[Fields]:
        from circuitkit.engine.baselines import predict
        from circuitkit.engine.texts.losses import losses
        from circuitkit.engine.texts.one_pass import WholeModel

        if self.context.metric.reads is Reads.ANSWER:
            return [row._asdict() for row in predict(session.model, examples, session.metric, session.budget)]
        prompts = list(
            dict.fromkeys(side for example in examples for side in (example.clean, example.corrupt))
        )
        values = losses(WholeModel(session.splitter([])), [Example(x, x) for x in prompts])
        loss = dict(zip(prompts, values.tolist(), strict=True))
        return [_with_no_prediction(loss[example.clean], loss[example.corrupt]) for example in examples]

    def _of_texts(self, folder: Folder, examples: list[Example]) -> list[Fields]:
        stored = (by_example(folder, files) for files in self.texts)
        sides = [[texts[example.row][0] for example in examples] for texts in stored]
        clean, corrupt = (of_texts(self.context.metric, self.note, examples, x, sides[0]) for x in sides)
        return list(map(_with_no_prediction, clean.tolist(), corrupt.tolist()))


def _with_no_prediction(y_clean: float, y_corrupt: float) -> Fields:
    return {"y_clean": y_clean, "y_corrupt": y_corrupt, "top_tokens": [], "top_probabilities": []}


def jobs(run: Run, missing: Round) -> Iterator[Baselines]:
    for setting, examples in unknown_baselines(run, missing).items():
        context = run.context(missing.model, setting.task)
        keys = sorted(examples, key=lambda key: (len(examples[key].clean), examples[key].clean))
        files = [list(one.files) for one in texts.of_baselines(setting)]
        if not texts.are_stored(run, texts.of_baselines(setting)):  # they have failed
            continue
        for share in in_shares(keys, MAX_EXAMPLES):
            some = {key: examples[key] for key in share}
            yield Baselines(context, "baselines", digest(share), len(share), some, files)


def jobs_without_bos(run: Run, missing: Round) -> Iterator[Baselines]:
    for setting in missing.settings:
        if examples := unknown_examples(run, without_bos(run, setting)):
            context = run.context(missing.model, setting.task)
            yield Baselines(context, "baselines", digest([*examples]), len(examples), examples)
