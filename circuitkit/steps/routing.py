"""For a mixture of experts: where each task's tokens go, and how far each intervention changes that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
N_EXAMPLES, MOST_CIRCUITS = 16, 10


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


@dataclass(frozen=True)
class ObserveRerouting(Job):
    """Its `name` is the intervention's."""

    step = "heads"
    examples: list[Example]
    circuits: list[Circuit]
    means: str | None
    mean_set: list[Example]

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.means import compute_means
        from circuitkit.engine.routing import rerouting

        session, is_stored = self.session(), not self.means or folder.has("cache/means", self.means)
        if not (
            is_stored or INTERVENTIONS[self.name].means
        ):  # its constants have failed, or were cleaned away
            return Done()
        replacer = self.replacer(session, folder, self.means if is_stored else None)
        if not is_stored:
            replacer = replace(replacer, means=compute_means(session.model, self.mean_set, session.budget))
        splitter = session.splitter(self.circuits, self.mean_set)
        folder.write_json(
            "graphs", self.key, {"shares": rerouting(splitter, self.examples, self.circuits, replacer)}
        )
        advance(self.size)
        return Done(session.device_name)


class Observation(NamedTuple):
    job: ObserveRouting | ObserveRerouting
    candidates: list[Candidate]  # that its facts are of
    intervention: str


def planned(run: Run, model: Model, wanted: Sequence[WantedResult]) -> Iterator[Observation]:
    if not UnitSpace(model.card.shape, model.card.d_mlp).sites_of("expert"):
        return
    for setting in (setting for setting in run.plan.settings if setting.model is model):
        key, context = digest(setting.keys.examples, "routing"), run.context(model, setting.task)
        job = ObserveRouting(context, "routing", key, int(not run.has("graphs", key)), setting.examples)
        yield Observation(job, [no_candidate(setting)], setting.interventions[0])
    own = [result for result in wanted if result.variant.role == "circuit"]
    first, alike = (
        list(dict.fromkeys(result.candidate.name for result in own))[:MOST_CIRCUITS],
        defaultdict(list),
    )
    for result in (result for result in own if result.candidate.name in first):
        alike[result.setting, result.intervention, result.means_file].append(result)
    for results in alike.values():
        yield Observation(
            _rerouting_job(run, results), [x.candidate for x in results], results[0].intervention
        )


def _rerouting_job(run: Run, results: list[WantedResult]) -> ObserveRerouting:
    setting, name, circuits = results[0].setting, results[0].intervention, [x.circuit for x in results]
    sample = set(setting.fewer(name, N_EXAMPLES).rows(name))
    examples = [example for block in setting.blocks(name) for example in block if example.row in sample]
    key = digest([result.key for result in results], "rerouting", sorted(sample))
    mean_set = setting.means.prompts if setting.means else []
    context, size = run.context(setting.model, setting.task), int(not run.has("graphs", key))
    return ObserveRerouting(context, name, key, size, examples, circuits, results[0].means_file, mean_set)


def facts(run: Run, observation: Observation) -> Iterator[WantedResult]:
    """Yield the manifest's rows. There are none until the job is done."""
    job, candidates, intervention = observation
    stored = run.folder.read_json("graphs", job.key) if run.has("graphs", job.key) else {}
    for layer, lists in stored.get("layers", {}).items():
        yield wanted_result(
            candidates[0], Variant("routing", layer, None, LayerRouting(*lists)), intervention
        )
    for candidate, shares in zip(candidates, stored.get("shares", ()), strict=False):
        if shares:
            found = Rerouting(shares[0], shares[1], len(job.examples))
            yield wanted_result(candidate, Variant("rerouting", None, None, found), intervention)
