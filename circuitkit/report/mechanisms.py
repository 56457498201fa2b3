"""Maps and heads, in words."""

from collections.abc import Iterator
from itertools import groupby

from circuitkit.interventions import NOISING
from circuitkit.report.summary import ViewRow
from circuitkit.report.words import amount

LITTLE = 0.02  # of a head's attention
_SUBJECTS = {"stream": "The stream", "heads": "Heads", "mlps": "MLPs"}


def setting_of(row: ViewRow) -> tuple[str, str, str]:
    return row["study"], row["model"], row["task"]


def cell_meaning(cell: ViewRow, intervention: str) -> str:
    if cell["effect"] is None:
        return f"change in {cell['metric']}"
    return f"share of the behaviour {'destroyed' if intervention == NOISING.name else 'restored'}"


def strongest(cells: list[ViewRow], setting: tuple[str, ...]) -> Iterator[str]:
    """Yield a sentence for each map and intervention."""
    own = [row for row in cells if setting_of(row) == setting]
    if why := next((row["why_no_effect"] for row in own if row["why_no_effect"]), None):
        yield f"The maps give the change in the metric, and no share of the behaviour: {why}."
    for (kind, reader, name), group in groupby(
        own, lambda row: (row["map"], row["reader"], row["intervention"])
    ):
        rows = list(group)
        listed = (f"{row['node']}{'' if reader else '@' + row['position']} {_cell(row)}" for row in rows)
        subject = f"Edges into {reader}" if reader else _SUBJECTS[kind]
        yield f"{subject}, under {name} ({cell_meaning(rows[0], name)}): {', '.join(listed)}."


def _cell(row: ViewRow) -> str:
    return amount(row["change"], signed=True) if row["effect"] is None else f"{row['effect']:+z.2f}"


def head_line(head: ViewRow, kept_at: list[str]) -> str:
    """Say where a head attends from each position that the circuit keeps it at; or else from `end`, and any
    far sharper.
    """
    clauses = []
    if head["weights"]:
        numbers = {name: number for number, name in enumerate(head["positions"])}
        named = [name for name in numbers if not name.isdecimal()]
        keys = named if len(named) > 1 else list(numbers)

        def favourite(query: str) -> tuple[float, str]:
            return max((head["weights"][numbers[query]][numbers[key]], key) for key in keys)

        queries = [name for name in numbers if name.casefold() in kept_at]
        sharpest = max(named, key=favourite)
        if not queries:
            queries = [sharpest, "end"] if favourite(sharpest)[0] > 2 * favourite("end")[0] else ["end"]
        for query in queries:
            weight, key = favourite(query)
            share = f"{weight:.2f} of its attention goes to `{key}`"
            clauses.append(
                f"from `{query}`, {share if weight >= LITTLE else 'it attends to no named position'}"
            )
    if head["effect"] is not None:
        clauses.append(f"it writes {head['effect']:+z.2f} to the logit difference")
    return "; ".join(clauses)
