"""The keys of a study that would have no effect."""

from collections.abc import Sequence

from circuitkit.errors import InputError
from circuitkit.interventions import INTERVENTIONS
from circuitkit.study.circuits import GivenCircuit
from circuitkit.study.notes import Notes
from circuitkit.study.schema import MeanSet, Split, Study


def warn_of_unused_keys(study: Study, given: Sequence[GivenCircuit], notes: Notes) -> None:
    interventions = [INTERVENTIONS[name] for name in study.interventions]
    interventions += [INTERVENTIONS[entry.intervention] for entry in study.circuits if entry.intervention]
    unused = MeanSet(path=study.mean.path if any(how.trained for how in interventions) else None)
    if study.mean.model_dump() != unused.model_dump() and not any(how.uses_mean_set for how in interventions):
        notes.warn("`mean` is not used: the study has no mean intervention.")
    elif "align" in study.mean.model_fields_set and not any(how.positional for how in interventions):
        notes.warn("`mean.align` is not used: the study has no positional mean.")
    elif "draws" in study.mean.model_fields_set and not any(how.donors for how in interventions):
        notes.warn("`mean.draws` is not used: the study has no `resample`.")
    holds_out = study.held_out or any(entry.discover and entry.held_out for entry in study.circuits)
    if study.split != Split() and not (holds_out or any(circuit.avoids for circuit in given)):
        notes.warn("`split` is not used in a run: nothing is held out. Set `held_out: true`.")


def check_analyses_have_circuits(study: Study) -> None:
    if (
        asked := study.analyses
        + study.tests
        + [key for key in ("attention", "side_effects", "screen") if getattr(study, key)]
    ) and not study.circuits:
        raise InputError(f"`{asked[0]}` tests circuits, and the study has no `circuits`. List some.")
