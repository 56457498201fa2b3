"""Built-in tasks. Each is a `Drawn` in a file of this folder."""

import random

from circuitkit.data.tasks._words import Drawn
from circuitkit.errors import InputError
from circuitkit.prompts.table import Table, from_python
from circuitkit.prompts.tokens import Tokens
from circuitkit.registry import records

TASKS = {task.name: task for task in records(__name__, Drawn)}
DEFAULT_EXAMPLES = 256
_PATIENCE = 5000


def draw(name: str, tokens: Tokens, n: int, seed: int) -> Table:
    """Draw `n` pairs of equal token length, with distinct clean prompts. A larger draw extends a smaller
    one.
    """
    if len(rows := up_to(name, tokens, n, seed)) < n:
        raise InputError(
            f"the task `{name}` has about {len(rows):,} distinct prompts for this tokenizer, not {n:,}. "
            "Lower `n_examples`."
        )
    return from_python(rows, f"task `{name}`")


def up_to(name: str, tokens: Tokens, n: int, seed: int) -> list[dict[str, object]]:
    """Return the rows of that draw, or as many as the task has."""
    rows: dict[str, dict[str, object]] = {}
    misses = 0
    for row in TASKS[name].rows(tokens, random.Random(seed)):
        if row["clean"] in rows or len(tokens.encode(row["clean"])) != len(tokens.encode(row["corrupt"])):
            misses += 1
        else:
            rows[row["clean"]], misses = row, 0
        if len(rows) == n or misses > _PATIENCE:
            break
    return list(rows.values())
