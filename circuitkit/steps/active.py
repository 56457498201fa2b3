"""Which features fire on a task's clean prompts. A circuit's random rivals are drawn from those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.claims import UnitClaim
from circuitkit.circuits.positions import EVERYWHERE, Where
from circuitkit.circuits.units import UnitSite
from circuitkit.files import digest
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps import graphs
from circuitkit.steps.job import Done, Job
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder
from circuitkit.study.models import Model
from circuitkit.study.wanted import Candidate


@dataclass(frozen=True)
class FindActive(Job):
    step = "heads"
    examples: list[Example]
    circuit: Circuit
    places: list[tuple[UnitSite, Where]]

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.units.observation import active_features

        session = self.session()
        active = active_features(session.splitter([self.circuit]), self.examples, self.places)
        folder.write_json("graphs", self.key, {"active": active})
        advance(self.size)
        return Done(session.device_name)


def _job(run: Run, candidate: Candidate) -> FindActive | None:
    graph, setting = candidate.graph, candidate.setting
    if not (graph.dictionaries and graph.marks_circuit and (run.study.n_random or run.study.tests)):
        return None
    assert isinstance(candidate.claim, UnitClaim)
    own = candidate.claim.feature_places
    places = sorted({*own, *((site, EVERYWHERE) for site, _ in own)}, key=_described)
    if not places:
        return None
    anchors = sorted(candidate.circuit.anchors)
    tokens = [[row.token_at(anchor) for anchor in anchors] for row in setting.keys.rows]
    key = digest(setting.keys.examples, "active", [*map(_described, places)], tokens)
    size, context = int(not run.has("graphs", key)), run.context(setting.model, setting.task)
    return FindActive(context, "active features", key, size, setting.examples, candidate.circuit, places)


def _described(place: tuple[UnitSite, Where]) -> str:
    site, where = place
    return f"{site.name} {site.identity} {where.inverted} {sorted(map(str, where.positions))}"


def planned(run: Run, model: Model) -> dict[Candidate, FindActive]:
    """Return the job of each circuit that needs one, whether or not it is done."""
    given = any(candidate.graph.dictionaries for candidate in run.plan.candidates)
    if not (given or any(discovery.dictionaries for discovery in run.plan.discoveries_on(model))):
        return {}
    jobs = {candidate: _job(run, candidate) for candidate in graphs.candidates(run, model)}
    return {candidate: job for candidate, job in jobs.items() if job}


def jobs(run: Run, model: Model) -> list[FindActive]:
    return list({job.key: job for job in planned(run, model).values() if job.size}.values())


def with_active_features(run: Run, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
    """Until its job is done, as in `check`, a circuit's rivals are drawn from all features, to be counted."""
    for candidate in candidates:
        if (job := _job(run, candidate)) and not job.size:
            numbers = run.folder.read_json("graphs", job.key)["active"]
            yield replace(candidate, active=dict(zip(job.places, numbers, strict=True)))
        else:
            yield candidate
