"""`attention: true`: where the circuits' heads attend, and what their nodes write to the logit difference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from circuitkit.analyses.analysis import Variant
from circuitkit.circuits.positions import Position
from circuitkit.circuits.shape import INPUT, members
from circuitkit.errors import InputError
from circuitkit.facts import Facts
from circuitkit.files import digest
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.job import Done, Job
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder
from circuitkit.study.models import Model
from circuitkit.study.setting import Setting
from circuitkit.study.wanted import WantedResult, no_candidate, wanted_result

MOST_TOKENS = 48  # of the pattern that is shown, and of prompts whose every token is a position


@dataclass(frozen=True)
class HeadFacts(Facts):
    effect: float | None = None  # on the logit difference, through the direct path
    attention: list[list[float]] | None = None  # [query, key], averaged over the examples, at `positions`
    pattern: list[list[float]] | None = None  # [query, key], on one `example`, at its `tokens`
    positions: list[str] | None = None
    tokens: list[str] | None = None
    example: int | None = None
    examples: list[int] | None = (
        None  # how many the means are over, and the numbers of the first and the last
    )


@dataclass(frozen=True)
class ObserveHeads(Job):
    step = "heads"
    examples: list[Example]
    nodes: list[int]
    positions: dict[str, Position]

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.heads import observe

        session, first, positions = self.session(), self.examples[0], list(self.positions.values())
        means = observe(
            session.model, self.examples, self.nodes, positions, self.context.process_weights, session.budget
        )
        if not all(value.isfinite().all() for values in means for value in values.values()):
            raise InputError(f"{self.context.task}: some activations are NaN or infinite. Use float32.")
        shown = [Position("end", offset) for offset in range(1 - min(len(first.clean), MOST_TOKENS), 1)]
        patterns = observe(session.model, [first], self.nodes, shown, False, session.budget).attention
        facts: dict[str, dict[str, object]] = {}
        for node in self.nodes:
            own = facts[session.model.shape.node_names[node]] = {}
            if node in means.effects:
                own["effect"] = float(means.effects[node])
            if node in patterns:
                own["attention"] = means.attention[node].tolist()
                own["pattern"] = patterns[node].round(decimals=3).tolist()
        folder.write_json("graphs", self.key, {"nodes": facts})
        advance(self.size)
        return Done(session.device_name)


def planned(run: Run, model: Model, wanted: Sequence[WantedResult]) -> dict[Setting, ObserveHeads]:
    """Return a job for each task, on the study's own examples, whichever a circuit is scored on."""
    jobs = {}
    for setting in run.plan.settings if run.study.attention else ():
        nodes = 0
        for result in wanted:
            if result.variant.role == "circuit" and result.setting.task is setting.task:
                nodes |= result.circuit.nodes & ~(1 << INPUT)
        if setting.model is not model or not nodes:
            continue
        tokens = setting.positions.every_token if len(setting.positions.every_token) <= MOST_TOKENS else {}
        positions = setting.positions.named | tokens
        key = digest(
            setting.keys.examples,
            "heads",
            model.entry.process_weights,
            hex(nodes),
            list(map(setting.keys.position, positions.values())),
        )
        size, context = int(not run.has("graphs", key)), run.context(model, setting.task)
        jobs[setting] = ObserveHeads(
            context, "attention", key, size, setting.examples, [*members(nodes)], positions
        )
    return jobs


def facts(run: Run, setting: Setting, job: ObserveHeads) -> Iterator[WantedResult]:
    """Yield the manifest's row for each node. There are none until the job is done."""
    if not run.has("graphs", job.key):
        return
    owner, first = no_candidate(setting), setting.examples[0]
    numbers = [example.row for example in setting.examples]
    tokens = list(map(setting.model.card.tokens.text, first.clean[-MOST_TOKENS:]))
    for node, own in run.folder.read_json("graphs", job.key)["nodes"].items():
        if "pattern" in own:
            own |= {"positions": list(job.positions), "tokens": tokens, "example": first.row}
        own |= {"examples": [len(numbers), min(numbers), max(numbers)]}
        yield wanted_result(owner, Variant("head", node, None, HeadFacts(**own)), setting.interventions[0])
