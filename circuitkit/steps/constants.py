"""The constants of `optimal`, which are trained once for each circuit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from circuitkit.circuits.circuit import Circuit
from circuitkit.errors import at
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.job import Done, Job, in_shares
from circuitkit.steps.missing import Round
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder

CIRCUITS_A_JOB = 16


@dataclass(frozen=True)
class TrainConstants(Job):
    step = "means"
    circuits: dict[str, Circuit]  # by the key of its file
    prompts: list[Example]
    seed: int

    def do(self, folder: Folder) -> Done:
        from circuitkit.training.constants import train_constants

        session = self.session()
        keys = [key for key in self.circuits if self.context.fresh or not folder.has("cache/means", key)]
        advance(self.size - len(keys))
        trained = train_constants(
            session.model,
            session.load,
            self.prompts,
            [self.circuits[key] for key in keys],
            self.seed,
            session.budget,
        )
        with at(self.context.task):
            for key, constants in zip(keys, trained, strict=True):
                folder.write_array("cache/means", key, constants.table.cpu().numpy(), groups={})
                advance(1)
        return Done(session.device_name, also_written=keys)


def jobs(run: Run, missing: Round) -> Iterator[TrainConstants]:
    planned = set[str]()
    for setting, name, results in missing.lacking:
        if not INTERVENTIONS[name].trained:
            continue
        circuits = {setting.keys.constants_file(result.circuit, name): result.circuit for result in results}
        keys = [key for key in circuits if key not in planned and not run.has("cache/means", key)]
        planned.update(keys)
        context = run.context(missing.model, setting.task)
        for share in in_shares(keys, min(CIRCUITS_A_JOB, math.ceil(len(keys) / run.n_workers))):
            some = {key: circuits[key] for key in share}
            yield TrainConstants(
                context, "constants", digest(share), len(share), some, [*setting.unscored], setting.seed
            )
