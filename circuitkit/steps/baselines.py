"""The model's own value on each clean and corrupt prompt, and what it predicts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from circuitkit.files import digest
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.job import SAVE_SECONDS, Done, Job, in_shares
from circuitkit.steps.missing import Round, unknown_baselines, unknown_examples
from circuitkit.steps.performance import without_bos
from circuitkit.steps.run import Run
from circuitkit.store import results
from circuitkit.store.folder import Folder
from circuitkit.store.schemas import BLOCK

MAX_EXAMPLES = 16 * BLOCK


@dataclass(frozen=True)
class Baselines(Job):
    step = "baselines"
    examples: dict[str, Example]  # by key

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.baselines import predict

        session, saved = self.session(), results.written_by(folder, "baselines", self.writer)
        done = results.baseline_files(saved)
        keys = [key for key in self.examples if key not in done]
        rows, since, step = [], time.monotonic(), MAX_EXAMPLES if session.on_gpu else BLOCK
        for start in range(0, len(keys), step):
            some = keys[start : start + step]
            predictions = predict(
                session.model, [self.examples[key] for key in some], session.metric, session.budget
            )
            rows += [{"key": key, **row._asdict()} for key, row in zip(some, predictions, strict=True)]
            advance(len(some))
            if time.monotonic() - since > SAVE_SECONDS or start + step >= len(keys):
                results.write_baselines(folder, rows, self.writer)
                rows, since = [], time.monotonic()
        return Done(session.device_name)


def jobs(run: Run, missing: Round) -> Iterator[Baselines]:
    for setting, examples in unknown_baselines(run, missing).items():
        context = run.context(missing.model, setting.task)
        keys = sorted(examples, key=lambda key: (len(examples[key].clean), examples[key].clean))
        for share in in_shares(keys, MAX_EXAMPLES):
            yield Baselines(
                context, "baselines", digest(share), len(share), {key: examples[key] for key in share}
            )


def jobs_without_bos(run: Run, missing: Round) -> Iterator[Baselines]:
    for setting in missing.settings:
        if examples := unknown_examples(run, without_bos(run, setting)):
            context = run.context(missing.model, setting.task)
            yield Baselines(context, "baselines", digest([*examples]), len(examples), examples)
