"""Built-in tasks. Each has a `METRIC`, and `rows(tokens, rng)`, which draws prompt pairs without end."""

import random
from types import ModuleType

from circuitkit.data.tasks import greater_than, ioi, subject_verb
from circuitkit.errors import InputError
from circuitkit.prompts.table import Table, from_python
from circuitkit.prompts.tokens import Tokens

TASKS: dict[str, ModuleType] = {"ioi": ioi, "greater-than": greater_than, "subject-verb": subject_verb}
DEFAULT_EXAMPLES = 256
_PATIENCE = 5000


def draw(name: str, tokens: Tokens, n: int, seed: int) -> Table:
    """`n` pairs of equal token length, with distinct clean prompts. A larger draw extends a smaller one."""
    rows: dict[str, dict[str, object]] = {}
    misses = 0
    for row in TASKS[name].rows(tokens, random.Random(seed)):
        if row["clean"] in rows or len(tokens.encode(row["clean"])) != len(tokens.encode(row["corrupt"])):
            misses += 1
        else:
            rows[row["clean"]], misses = row, 0
        if len(rows) == n:
            break
        if misses > _PATIENCE:
            raise InputError(
                f"the task `{name}` has about {len(rows):,} distinct prompts for this tokenizer, not {n:,}. "
                "Lower `n_examples`."
            )
    return from_python(rows.values(), f"task `{name}`")
