"""Mean activations over a mean set."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.job import SAVE_SECONDS, Done, Job
from circuitkit.steps.missing import Round
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder
from circuitkit.store.schemas import BLOCK


@dataclass(frozen=True)
class ComputeMeans(Job):
    step = "means"
    prompts: list[Example]
    positional: bool

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.means import MeanSums

        session, checkpoint, done = self.session(), digest(self.key, "sums"), 0
        prompts = sorted(self.prompts, key=lambda prompt: (len(prompt.clean), prompt.group, prompt.clean))
        running = MeanSums(session.model, prompts, self.positional)
        if not self.context.fresh and (saved := folder.find("cache/parts", checkpoint, folder.read_array)):
            sums, facts = saved
            running.sums.numpy()[:], done = sums, facts["done"]
            advance(done)
        since, step = time.monotonic(), 16 * BLOCK if session.on_gpu else BLOCK
        for start in range(done, len(prompts), step):
            if time.monotonic() - since > SAVE_SECONDS:
                folder.write_array("cache/parts", checkpoint, running.sums.numpy(), done=start)
                since = time.monotonic()
            running.add(some := prompts[start : start + step], session.budget)
            advance(len(some))
        means = running.means()
        folder.write_array("cache/means", self.key, means.table.cpu().numpy(), groups=means.groups)
        folder.delete("cache/parts", checkpoint)
        return Done(session.device_name)


def jobs(run: Run, missing: Round) -> Iterator[ComputeMeans]:
    users = [lacking for lacking in missing.lacking if INTERVENTIONS[lacking.intervention].means]
    needed = {
        lacking.setting.keys.means_file(lacking.setting.positional) for lacking in users if lacking.results
    }
    settings = {
        lacking.setting.keys.means_file(lacking.setting.positional): lacking.setting for lacking in users
    }
    for key, setting in settings.items():
        assert setting.means
        prompts = setting.means.prompts if key in needed and not run.has("cache/means", key) else []
        context = run.context(missing.model, setting.task)
        yield ComputeMeans(context, "means", key, len(prompts), prompts, setting.positional)
