"""A short hash of each input of a score, from which `diff` says why the score changed."""

from dataclasses import dataclass, replace

from circuitkit.circuits.circuit import Circuit
from circuitkit.facts import Facts
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.interventions.intervention import ReplacementInputs
from circuitkit.prompts.columns import LOOSE_NAMES, ROLES, names_for
from circuitkit.study.setting import Setting


@dataclass(frozen=True)
class InputHashes(Facts):
    """The prompts are hashed as text, so that another tokenizer counts as a change of the model alone."""

    model: str
    template: str
    prompts: str
    tokens: str  # for a change that none of the others explains
    metric: str
    mean: str
    groups: str
    positions: str = ""
    circuit: str = ""

    def with_circuit(self, setting: Setting, circuit: Circuit) -> "InputHashes":
        named = (position for position in sorted(circuit.anchors) if position.name not in ("", "end"))
        positions = "".join(setting.keys.position(position)[:4] for position in named)
        return replace(self, positions=positions, circuit=circuit.key[:12])


def input_hashes(setting: Setting, intervention: str) -> InputHashes:
    """Hash the inputs that all circuits share under this intervention."""
    how, hashes = INTERVENTIONS[intervention], _of_setting(setting)
    usual = ReplacementInputs(process_weights=True, means=None, groups=(), seed=0)
    if how.key(usual) != how.key(usual._replace(process_weights=setting.model.entry.process_weights)):
        hashes = replace(hashes, model=hashes.model + "u")
    if not how.uses_mean_set:
        hashes = replace(hashes, mean="", groups="")
    elif how.positional and setting.keys.from_end:
        hashes = replace(hashes, groups=_short([(example.group, True) for example in setting.examples]))
    elif how.donors:
        hashes = replace(hashes, mean=_short(hashes.mean, setting.seed, setting.draws))
    return replace(hashes, mean=_short(how.key(setting.keys.options))) if how.trained else hashes


def _of_setting(setting: Setting) -> InputHashes:
    model, task, encoder, examples = setting.model, setting.task, setting.encoder, setting.examples
    named = {name for role in ROLES for name in names_for(role, task.entry.columns)} - {*LOOSE_NAMES}
    known = [column for column in sorted(encoder.table.columns) if column in named]  # read or not
    columns = [encoder.roles["clean"], encoder.roles.get("corrupt", ""), *known]
    prompts = [(e.row, *map(encoder.table.rows[e.row].cells.get, columns)) for e in examples]
    return InputHashes(
        model=_short([model.key, model.entry.prepend_bos, bool(model.entry.chat)]),
        template=_short(encoder.wrapping(examples[0].row)),
        prompts=_short([prompts, task.entry.literal_answers, task.entry.columns]),
        tokens=_short([(e.clean, e.corrupt, e.correct, e.incorrect, e.counterparts) for e in examples]),
        metric=_short([task.metric.definition, task.metric.lower_is_better]),
        mean=_short(setting.means and setting.means.texts),
        groups=_short([(example.group, False) for example in examples]),
    )


def _short(*parts: object) -> str:
    return digest(*parts)[:12]
