"""A file of prompts beside a task's own: the list to set them `against`, or the texts for `side_effects`."""

from dataclasses import replace

from circuitkit.errors import InputError, shown
from circuitkit.interventions import INTERVENTIONS
from circuitkit.metrics.spec import BUILT_IN
from circuitkit.prompts.columns import LOOSE_NAMES, ROLES, names_for
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.formats import read_table
from circuitkit.prompts.table import Table, column_name
from circuitkit.study.means import with_groups
from circuitkit.study.request import Request
from circuitkit.study.schema import TaskEntry
from circuitkit.study.setting import Setting
from circuitkit.study.tasks import Task, Warn
from circuitkit.study.texts import for_metric


def read_prompts(request: Request, path: str, task: Task) -> tuple[Table, str]:
    """Return the file, and its column of prompts, which is named as the task's or in any usual way."""
    names = (*names_for("clean", task.entry.columns), *ROLES["clean"], *LOOSE_NAMES)
    table = request.tables.get(path) or read_table(request.path(path), task.entry.encoding, names)
    column = next((name for name in names if name in table.columns), None)
    if not (table.rows and column):
        raise InputError(f"{table.source}: there are no prompts. Give one on each line, or a column `text`.")
    return table, column


def like(encoder: Encoder, table: Table, column: str) -> Encoder:
    """Return an encoder that reads these prompts as that one reads its task's."""
    shared = {role: name for role, name in encoder.roles.items() if name in table.columns}
    roles = {
        role: name
        for role, name in shared.items()
        if role in ("system", "prefill") or role.startswith("pos_")
    }
    return Encoder(
        table,
        roles | {"clean": column},
        encoder.tokens,
        encoder.prepend_bos,
        encoder.literal_answers,
        render=encoder.render,
    )


def with_side_effects(request: Request, setting: Setting, warn: Warn) -> Setting:
    """The other texts are read as they are, with no chat template."""
    study, model = request.study, setting.model
    if not study.side_effects:
        return setting
    names = [name for name in setting.interventions if INTERVENTIONS[name].runs_on_any_text]
    why = "on other texts there is no corrupt prompt, donor, trained constant or mean for each position"
    if not names:
        raise InputError(
            f"`side_effects` has no intervention to measure, since {why}. Add `knockout-zero`, "
            "`knockout-mean`, `steer`, `zero` or `mean`."
        )
    if others := [name for name in setting.interventions if name not in names]:
        warn(f"`side_effects` leaves out {', '.join(others)}, since {why}.")
    table, column = read_prompts(request, study.side_effects, setting.task)
    task = Task("side effects", TaskEntry(path=study.side_effects), BUILT_IN["loss"], table)
    encoder = Encoder(
        table, {"clean": column}, model.card.tokens, model.entry.prepend_bos, literal_answers=True
    )
    examples = for_metric(encoder.examples(range(len(table.rows))), task, encoder)
    if setting.means:
        examples = with_groups(examples, table, study.mean)
        for example in (example for example in examples if example.group not in setting.means.groups):
            raise InputError(
                f"{table.source}, {table.rows[example.row].place}: the task has no means for the "
                f"`{column_name(study.mean.group_by)}` {shown(example.group)}. Use one of the task's groups."
            )
    texts = Setting(model, task, encoder, examples, names, setting.means, setting.seed, setting.draws)
    return replace(setting, side_effects=texts)
