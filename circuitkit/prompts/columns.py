"""Which column plays which role, and what a cell in it means."""

import ast
import re
import warnings
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from itertools import pairwise

from circuitkit.errors import InputError, choices, shown
from circuitkit.files import parse_json
from circuitkit.prompts.spacing import is_unspaced
from circuitkit.prompts.table import Cell, Table, as_text, column_name

# Our name, then those of auto-circuit, EAP-IG and feature-circuits. Text comes before token ids.
ROLES = {
    "clean": ("clean", "clean_prefix"),
    "corrupt": ("corrupt", "corrupted", "patch_prefix"),
    "correct": ("correct", "answers", "clean_answer", "correct_idx", "clean_answer_idx"),
    "incorrect": (
        *("incorrect", "wrong_answers", "patch_answer", "corrupted_answer", "corrupted_answers"),
        *("incorrect_idx", "corrupted_answer_idx", "corrupted_answers_idx"),
    ),
    "year": ("year", "label", "correct", "correct_idx"),
    "system": ("system",),
    "prefill": ("prefill",),
}
LOOSE_NAMES = ("prompt", "text")  # of the clean prompts, in a file that has no better column


def names_for(role: str, mapping: Mapping[str, str]) -> tuple[str, ...]:
    if role in mapping:
        return (column_name(mapping[role]),)
    return (*ROLES[role], *LOOSE_NAMES) if role == "clean" else ROLES[role]


def has_role(table: Table, role: str, mapping: Mapping[str, str]) -> bool:
    return role in mapping or any(name in table.columns for name in names_for(role, mapping))


def has_pairs(table: Table, mapping: Mapping[str, str]) -> bool:
    """A column that seems meant for corrupt prompts counts, so that a slip in its name is refused."""
    others = [name for name in table.columns if name not in (*ROLES["correct"], *ROLES["incorrect"])]
    seems_meant = any(re.search("corrupt|counterfactual", name) for name in others)
    return (
        has_role(table, "corrupt", mapping)
        or seems_meant
        or bool(get_close_matches("corrupt", others, cutoff=0.8))
    )


def find_columns(table: Table, roles: Collection[str], mapping: Mapping[str, str]) -> dict[str, str]:
    """Map each of these roles to its column, and each position too, as `pos_<name>`."""
    found = {name: name for name in table.columns if name.startswith("pos_")}
    for role in [*roles, *(name for name in mapping if name.startswith("pos_"))]:
        names = names_for(role, mapping)
        present = [name for name in names if name in table.columns]
        present = [name for name in present if name not in LOOSE_NAMES] or present
        if not present:
            hint = " For a `label` of years, set `task.metric: greater_than`." * (
                role == "correct" and "label" in table.columns
            )
            raise InputError(
                f"{table.source}: there is no column `{names[0]}`; the columns are "
                f"{', '.join(table.columns)}. Add it, or map yours with `task.columns: "
                f"{{{role}: NAME}}`.{hint}"
            )
        _check_one_meaning(table, role, present)
        found[role] = present[0]
    return found


def _check_one_meaning(table: Table, role: str, columns: list[str]) -> None:
    """Several columns may go by a role's names if they say the same. Text is read before token ids."""
    first, *others = columns
    if role == "year":  # `correct` holds the year only in a file that has no better column
        others = [column for column in others if column not in ROLES["correct"]]
    for other in (column for column in others if holds_ids(column) == holds_ids(first)):
        for row in table.rows:
            if row.cells.get(first) != row.cells.get(other):
                raise InputError(
                    f"{table.source}: both `{first}` and `{other}` could be the column `{role}`, and they "
                    f"differ at {row.place}. Choose with `task.columns: {{{role}: {first}}}`, or remove one."
                )


def check_mapping(mapping: Mapping[str, str]) -> None:
    for role in mapping:
        if role not in ROLES and not role.startswith("pos_"):
            raise InputError(
                f"{shown(role)} is not one of our column names, which go on the left. "
                + choices(role, [*ROLES, "pos_<name>"])
            )


def holds_ids(column: str) -> bool:
    return column.endswith("_idx")


def whole_number(cell: Cell) -> int | None:
    """pandas and spreadsheets write 4 as 4.0 in a column that has a gap."""
    match = re.fullmatch(r"\s*([0-9]{1,18})(?:[.,]0{1,2})?\s*", cell) if isinstance(cell, str) else None
    return int(match[1]) if match else None


def token_ids(cell: Cell, column: str, vocab: int) -> tuple[int, ...]:
    if isinstance(cell, str):
        listed = re.fullmatch(r"\s*[\[(](.*)[\])]\s*", cell, re.DOTALL)
        cell = tuple(listed[1].replace(",", " ").split()) if listed else (cell,)
    ids = []
    for entry in cell:
        token = whole_number(entry)
        if token is None:
            raise InputError(
                f"`{column}` has {shown(entry)}, but a column whose name ends in `_idx` holds token ids. "
                "Write a whole number, or a list such as [16840, 23685]."
            )
        if token >= vocab:
            raise InputError(
                f"`{column}` has the token id {token}, outside this model's vocabulary of {vocab:,}. The "
                "file was probably made for another model: use that model, or give the answers as text."
            )
        ids.append(token)
    return tuple(ids)


def prompt_text(cell: Cell, column: str, literal: bool) -> str:
    """A prompt may be a list of spans, which a CSV file holds as the text that Python or JSON prints."""
    spans = _listed_texts(cell) if isinstance(cell, str) else cell
    if isinstance(cell, str) and not spans:
        return cell
    joints = [(left[-1], right[0]) for left, right in pairwise(filter(None, spans))]
    if not joints or any(x.isspace() or is_unspaced(x) for joint in joints for x in joint):
        return "".join(spans)
    if isinstance(cell, str) and literal:
        return cell
    as_printed = " If the brackets are the prompt, set `task.literal_answers: true`." * isinstance(cell, str)
    raise InputError(
        f"`{column}` is a list of spans with no spaces between them: {shown(as_text(cell))}. Give the prompt "
        f"as one text, or begin each word's span with its space.{as_printed}"
    )


def _listed_texts(cell: str) -> tuple[str, ...]:
    """It is empty unless the whole cell spells a list of texts."""
    if not re.fullmatch(r"""\s*\[\s*['"].*['"]\s*\]\s*""", cell, re.DOTALL):
        return ()
    try:
        value = parse_json(cell)
    except InputError:
        value = _python_list(cell)
    return tuple(value) if isinstance(value, list) and all(isinstance(x, str) for x in value) else ()


def answer_texts(cell: Cell) -> tuple[str, ...]:
    """Return one answer, or the list that a cell spells in JSON or as Python prints it."""
    if not isinstance(cell, str):
        return cell
    if not re.fullmatch(r"\s*\[.*\]\s*", cell, re.DOTALL):
        return (cell,)
    try:
        value = parse_json(cell)
    except InputError:
        if not re.match(r"""\s*\[\s*['"]""", cell):
            return (cell,)  # a word in brackets, such as [MASK]
        value = _python_list(cell)
    if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        raise InputError(f'{shown(cell)} is not a list of answers. Write it as [" a", " b"].')
    return tuple(value)


def _python_list(text: str) -> object:
    if re.search(r"""['"]\s+['"]""", re.sub(r"""(['"]) \1(?=\s*[,\]])""", "", text)):
        return None  # NumPy prints no commas, and Python would join the answers into one
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
