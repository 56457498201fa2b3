"""The prompts that means are taken over."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from circuitkit.errors import InputError, choices, shown
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.prompts import chat
from circuitkit.prompts.columns import find_columns, names_for
from circuitkit.prompts.encode import A_WORD, Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.formats import read_table
from circuitkit.prompts.table import Cell, Table, as_text, column_name, is_blank, places
from circuitkit.study.request import Request
from circuitkit.study.schema import MeanSet
from circuitkit.study.tasks import Task, Warn

SMALL_GROUP = 5


@dataclass(frozen=True)
class MeanPrompts:
    prompts: list[Example]  # each with its tokens as `clean`
    description: str
    texts: list[tuple[str, str]]  # each prompt's group and text, in order
    mixed_lengths: bool  # whether a group's prompts and examples have several token lengths
    from_end: bool  # whether positions count back from the last token. With one length, that changes nothing.

    @cached_property
    def key(self) -> str:
        return digest(sorted((prompt.group, prompt.clean) for prompt in self.prompts))

    @cached_property
    def groups(self) -> dict[str, str]:
        """Return a hash of each group's prompts."""
        ordered = sorted(self.prompts, key=lambda prompt: (prompt.group, prompt.clean))
        return {name: digest([p.clean for p in group]) for name, group in groupby(ordered, lambda p: p.group)}

    def described(self, positional: bool) -> str:
        if not (positional and self.mixed_lengths):
            return self.description
        return f"{self.description}, aligned at their {'ends' if self.from_end else 'starts'}"

    def replaces_nothing(self, examples: Sequence[Example], encoder: Encoder, name: str) -> str | None:
        """Say why a positional mean would give an example its own activations back, if it would."""
        alone = [e for e in examples if self._distinct[e.group] == {e.clean}]
        if alone:
            rows = places(encoder.table.rows[example.row] for example in alone)
            return (
                f"{encoder.table.source}: under {name}, the mean for {len(alone)} of {len(examples)} "
                f"rows ({rows}) "
                "is over nothing but that prompt, so every circuit would score as the model does."
            )
        lengths = {group: sorted(map(len, prompts))[-2:] for group, prompts in self._distinct.items()}
        for example in examples:
            if (
                example.clean in self._distinct[example.group]
                and len(example.clean) > lengths[example.group][0]
            ):
                alone_at = "first tokens" if self.from_end else "last token"
                what = (
                    f"have the longest prompt that means are taken over, so {name} does not ablate its "
                    f"{alone_at}. That can raise its score"
                )
                encoder.notice(what, encoder.table.rows[example.row])
        return None

    @cached_property
    def _distinct(self) -> dict[str, set[tuple[int, ...]]]:
        distinct = defaultdict(set)
        for prompt in self.prompts:
            distinct[prompt.group].add(prompt.clean)
        return distinct


def with_groups(examples: Sequence[Example], table: Table, mean: MeanSet) -> list[Example]:
    """Give each example the group that its means are taken in."""
    if (group_by := mean.group_by) is None:
        return list(examples)
    column = column_name(group_by)
    if column not in table.columns:
        raise InputError(
            f"{table.source}: `mean.group_by` names {shown(group_by)}, which is not a column. "
            + choices(column, table.columns)
        )
    result = []
    for example in examples:
        row = table.rows[example.row]
        if is_blank(cell := row.cells.get(column, "")):
            raise InputError(
                f"{table.source}, {row.place}: `{column}` is empty, so it has no group. Fill it in."
            )
        result.append(replace(example, group=as_text(cell).strip()))
    return result


def plan_means(
    request: Request, task: Task, encoder: Encoder, examples: list[Example], warn: Warn
) -> MeanPrompts:
    mean = request.study.mean
    if mean.path is None:
        sides = ((e.clean if mean.over == "clean" else e.corrupt, e) for e in examples)
        prompts = [Example(tokens, tokens, row=e.row, group=e.group) for tokens, e in sides]
        cells = [encoder.table.rows[example.row].cells[encoder.roles[mean.over]] for example in examples]
        description = f"the {len(prompts)} {mean.over} prompts that are scored"
    else:
        prompts, cells = prompts_of_file(request, mean.path, task, encoder, examples, warn)
        description = f"the {len(prompts)} {mean.over} prompts of {mean.path}"
    positional = [name for name in request.study.interventions if INTERVENTIONS[name].positional]
    reaches: dict[str, int] = {}
    for prompt in prompts:
        reaches[prompt.group] = max(reaches.get(prompt.group, 0), len(prompt.clean))
    for example in examples:
        place = f"{encoder.table.source}, {encoder.table.rows[example.row].place}"
        if example.group not in reaches:
            raise InputError(
                f"{place}: no prompt of {mean.path} is in the group {shown(example.group)}. Add one."
            )
        if positional and len(example.clean) > reaches[example.group]:
            raise InputError(
                f"{place}: {positional[0]} needs a mean at position "
                f"{reaches[example.group] - example.start}, which no prompt of the mean "
                f"set{' in its group' * bool(mean.group_by)} reaches. Add a prompt as long as this one, or "
                "use `mean`."
            )
    sizes = Counter(prompt.group for prompt in prompts)
    small = {e.group: sizes[e.group] for e in examples if mean.group_by and sizes[e.group] < SMALL_GROUP}
    if small:
        listed = ", ".join(f"{group}: {size}" for group, size in sorted(small.items()))
        warn(
            f"{encoder.table.source}: {len(small)} groups of `{mean.group_by}` have under {SMALL_GROUP} "
            "prompts "
            f"({listed}), so their means keep much of each prompt. Use more examples, or larger groups."
        )
    description += f", separately for each value of the column `{mean.group_by}`" if mean.group_by else ""
    texts = sorted((prompt.group, as_text(cell)) for prompt, cell in zip(prompts, cells, strict=True))
    mixed_lengths = _has_mixed_lengths(examples, prompts)
    from_end = mixed_lengths and mean.align == "end"
    prompts = [replace(prompt, from_end=from_end) for prompt in prompts]
    return MeanPrompts(prompts, description, texts, mixed_lengths, from_end)


def _has_mixed_lengths(examples: list[Example], prompts: list[Example]) -> bool:
    lengths: dict[str, set[int]] = {example.group: set() for example in examples}
    for prompt in (*examples, *prompts):
        lengths.get(prompt.group, set()).add(len(prompt.clean))
    return any(len(some) > 1 for some in lengths.values())


def prompts_of_file(
    request: Request, path: str, task: Task, encoder: Encoder, scored: Sequence[Example], warn: Warn
) -> tuple[list[Example], list[Cell]]:
    """The file may name its columns as the task does, or in any of the usual ways."""
    over, mapping = request.study.mean.over, task.entry.columns
    table = read_table(
        request.path(path), task.entry.encoding, (*names_for(over, mapping), *names_for(over, {}))
    )
    if not table.rows:
        raise InputError(f"{table.source}: there are no prompts to take means over. Add some.")
    own: dict[str, str] = {}
    if over in mapping and column_name(mapping[over]) in table.columns:
        own[over] = mapping[over]
    found = find_columns(table, [over], own)
    roles = {"clean": found[over]}
    if any(INTERVENTIONS[name].trained for name in request.study.interventions):
        roles |= {role: column for role, column in found.items() if role.startswith("pos_")}
    roles |= {role: role for role in chat.ROLES if encoder.render and role in table.columns}
    # Its prompts must end as the scored ones do, or means that count from the end would be a token off.
    keeps_spaces = any(encoder.tokens.text(example.clean[-1]).endswith(" ") for example in scored)
    reader = Encoder(
        table,
        roles,
        encoder.tokens,
        encoder.prepend_bos,
        encoder.literal_answers,
        render=encoder.render,
        possible_answers=() if keeps_spaces else [A_WORD],
    )
    prompts = with_groups(reader.examples(range(len(table.rows))), table, request.study.mean)
    for warning in reader.warnings():
        warn(warning)
    return prompts, [row.cells[roles["clean"]] for row in table.rows]
