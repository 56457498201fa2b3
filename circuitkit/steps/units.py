"""What a circuit's leading units do, and how much of its site each of its dictionaries explains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from circuitkit.analyses.analysis import Variant
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.claims import UnitClaim
from circuitkit.circuits.units import ERROR, Unit
from circuitkit.facts import Facts
from circuitkit.files import digest
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.job import Done, Job
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder
from circuitkit.study.wanted import Candidate, WantedResult, wanted_result

N_CONTEXT = 6  # tokens that are shown before a unit's peak


@dataclass(frozen=True)
class UnitDescription(Facts):
    """The first three lists go together, and give the unit's largest activations."""

    activations: list[float]
    tokens: list[str]
    contexts: list[str]
    promotes: list[str]
    score: float | None
    label: str | None


@dataclass(frozen=True)
class DictionaryFit(Facts):
    explained: float  # the share of its site's variance
    n_active: float  # features on a token, on average
    width: int


@dataclass(frozen=True)
class ObserveUnits(Job):
    step = "heads"
    examples: list[Example]
    circuit: Circuit
    units: list[Unit]

    def do(self, folder: Folder) -> Done:
        from circuitkit.engine.units.observation import observe_units

        session = self.session()
        units, fits = observe_units(
            session.splitter([self.circuit]), self.examples, self.units, session.budget
        )
        by_name = {
            "units": {u.name: x for u, x in units.items()},
            "fits": {s.name: x for s, x in fits.items()},
        }
        folder.write_json("graphs", self.key, by_name)
        advance(self.size)
        return Done(session.device_name)


def planned(run: Run, candidates: Sequence[Candidate]) -> dict[Candidate, ObserveUnits]:
    jobs = {}
    for candidate in candidates:
        if not isinstance(claim := candidate.claim, UnitClaim):
            continue
        leading = filter(None, map(claim.unit, claim.leading(candidate.graph.scores)))
        units, setting = (
            [unit for unit in leading if unit.number != ERROR and not unit.site.is_mixture],
            candidate.setting,
        )
        sites = [
            (site.name, site.dictionary and site.dictionary.identity) for site in claim.space.dictionary_sites
        ]
        sites += [("directions", x.identity) for x in [claim.space.directions] if x]
        if not (units or sites):
            continue
        key = digest(setting.keys.examples, "units", sites, [unit.name for unit in units])
        size, context = int(not run.has("graphs", key)), run.context(setting.model, setting.task)
        jobs[candidate] = ObserveUnits(
            context, "units", key, size, setting.examples, candidate.circuit, units
        )
    return jobs


def facts(run: Run, candidate: Candidate, job: ObserveUnits) -> Iterator[WantedResult]:
    """Yield the manifest's row for each unit and dictionary. There are none until the job is done."""
    if not run.has("graphs", job.key):
        return
    stored, setting = run.folder.read_json("graphs", job.key), candidate.setting
    claim = candidate.claim
    assert isinstance(claim, UnitClaim)
    text, prompts = setting.model.card.tokens.text, {example.row: example for example in setting.examples}
    for name, (peaks, promoted) in stored["units"].items():
        before = (prompts[row].clean[max(prompts[row].start, at - N_CONTEXT) : at] for _, _, row, at in peaks)
        description = UnitDescription(
            activations=[value for value, *_ in peaks],
            tokens=[text(token) for _, token, *_ in peaks],
            contexts=["".join(map(text, tokens)) for tokens in before],
            promotes=list(map(text, promoted)),
            score=claim.score(claim.node(name), candidate.graph.scores) if candidate.graph.scores else None,
            label=candidate.graph.labels.get(name),
        )
        yield wanted_result(candidate, Variant("unit", name, None, description), setting.interventions[0])
    for site, (explained, n_active) in stored["fits"].items():
        fit = DictionaryFit(explained, n_active, candidate.graph.dictionaries[site].width)
        yield wanted_result(candidate, Variant("dictionary", site, None, fit), setting.interventions[0])
