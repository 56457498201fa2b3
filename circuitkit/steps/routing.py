"""For a mixture of experts: where each task's tokens go, and how far each intervention changes that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from circuitkit.analyses.analysis import Variant
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.units import UnitSpace
from circuitkit.facts import Facts
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.job import Done, Job
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder
from circuitkit.study.models import Model
from circuitkit.study.wanted import Candidate, WantedResult, no_candidate, wanted_result

# Counting takes a second run of the circuit, so it is done for a study's first circuits, on a sample.
N_EXAMPLES, MOST_CIRCUITS = 16, 20


@dataclass(frozen=True)
class LayerRouting(Facts):
    """Each list has a value for each routed expert."""

    shares: list[float]  # of the tokens after BOS, that are sent to it
    weights: list[float]  # its mean weight over all of those tokens
    end_shares: list[float]  # of the last tokens


@dataclass(frozen=True)
class Rerouting(Facts):
    rerouted: float  # the share of tokens that go to other experts in some layer
    rerouted_a_layer: float
    n_sampled: int  # examples


@dataclass(frozen=True)
class ObserveRouting(Job):
    step = "heads"
    examples: list[Example]

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.routing import expert_use

        session = self.session()
        use = expert_use(session.model, self.examples, session.budget)
        folder.write_json(
            "graphs", self.key, {"layers": {f"m{layer}": x.tolist() for layer, x in use.items()}}
        )
        advance(self.size)
        return Done(session.device_name)

    def facts(self, stored: dict[str, Any]) -> Iterator[Variant]:
        return (Variant("routing", name, None, LayerRouting(*x)) for name, x in stored["layers"].items())


@dataclass(frozen=True)
class ObserveRerouting(Job):
    """Its `name` is the intervention's."""

    step = "heads"
    examples: list[Example]
    circuit: Circuit
    means: str | None
    mean_set: list[Example]

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.routing import rerouting

        if self.means and not folder.has("cache/means", self.means):  # the job that computes them has failed
            return Done()
        session = self.session()
        splitter, replacer = (
            session.splitter([self.circuit], self.mean_set),
            self.replacer(session, folder, self.means),
        )
        folder.write_json(
            "graphs", self.key, {"shares": rerouting(splitter, self.examples, self.circuit, replacer)}
        )
        advance(self.size)
        return Done(session.device_name)

    def facts(self, stored: dict[str, Any]) -> Iterator[Variant]:
        if stored["shares"]:
            anywhere, a_layer = stored["shares"]
            yield Variant("rerouting", None, None, Rerouting(anywhere, a_layer, len(self.examples)))


class Observation(NamedTuple):
    job: ObserveRouting | ObserveRerouting
    candidate: Candidate
    intervention: str


def planned(run: Run, model: Model, wanted: Sequence[WantedResult]) -> Iterator[Observation]:
    if not UnitSpace(model.card.shape, model.card.d_mlp).sites_of("expert"):
        return
    for setting in (setting for setting in run.plan.settings if setting.model is model):
        key, context = digest(setting.keys.examples, "routing"), run.context(model, setting.task)
        job = ObserveRouting(context, "routing", key, int(not run.has("graphs", key)), setting.examples)
        yield Observation(job, no_candidate(setting), setting.interventions[0])
    own = [result for result in wanted if result.variant.role == "circuit"]
    first = set(list(dict.fromkeys(result.candidate.name for result in own))[:MOST_CIRCUITS])
    for result in (result for result in own if result.candidate.name in first):
        yield Observation(_rerouting_job(run, result), result.candidate, result.intervention)


def _rerouting_job(run: Run, result: WantedResult) -> ObserveRerouting:
    setting, name, how = result.setting, result.intervention, INTERVENTIONS[result.intervention]
    sample = set(setting.fewer(name, N_EXAMPLES).rows(name))
    examples = [example for block in setting.blocks(name) for example in block if example.row in sample]
    means = setting.keys.means_file(setting.positional) if how.means else None
    means = setting.keys.constants_file(result.circuit, name) if how.trained else means
    key = digest(result.key, "rerouting", sorted(sample))
    mean_set = setting.means.prompts if setting.means and how.means and result.circuit.units else []
    context, size = run.context(setting.model, setting.task), int(not run.has("graphs", key))
    return ObserveRerouting(context, name, key, size, examples, result.circuit, means, mean_set)


def facts(run: Run, observation: Observation) -> Iterator[WantedResult]:
    """Yield the manifest's rows. There are none until the job is done."""
    job, candidate, intervention = observation
    if run.has("graphs", job.key):
        for variant in job.facts(run.folder.read_json("graphs", job.key)):
            yield wanted_result(candidate, variant, intervention)
