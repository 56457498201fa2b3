"""Maps and heads, in words."""

from collections.abc import Iterator
from itertools import groupby

from circuitkit.interventions import NOISING
from circuitkit.report.details import Featured
from circuitkit.report.summary import ViewRow, setting_of
from circuitkit.report.words import names
from circuitkit.report.words.numbers import amount, change_amount, listed

LITTLE = 0.02  # of a head's attention
LEAST_EFFECT = 0.01  # that is worth naming
MAPS = (
    "A map swaps one part at a time between the two runs of each pair. Denoising puts the part's clean value "
    "into the corrupt run, and measures the share of the behaviour that this restores. Noising puts its "
    "corrupt value into the clean run, and measures the share that this destroys. A negative share means "
    "that "
    "the part works against the behaviour."
)
_SUBJECTS = {
    "stream": "places in the residual stream",
    "heads": "heads",
    "mlps": "MLPs",
    "experts": "experts",
}


def cell_meaning(cell: ViewRow) -> str:
    if cell["effect"] is None:
        return f"change in {names.metric(cell['metric'])}"
    return f"share of the behaviour {'destroyed' if cell['intervention'] == NOISING.name else 'restored'}"


def cell_reading(cell: ViewRow) -> str:
    """Give one cell of a map, with its 95% interval."""
    part = cell["edge"] or _part(cell)
    if cell["effect"] is None:
        return (
            f"{part}: {cell['intervention']} changes {names.metric(cell['metric'])} by {change_amount(cell)}."
        )
    low, high, verb = cell["ci_low"], cell["ci_high"], "restores"
    if cell["intervention"] == NOISING.name:
        low, high, verb = 1 - high, 1 - low, "destroys"
    return (
        f"{part}: {cell['intervention']} {verb} {cell['effect']:z.1%} of the behaviour [{low:z.1%}, "
        f"{high:z.1%}]."
    )


def strongest(cells: list[ViewRow], setting: tuple[str, ...]) -> Iterator[str]:
    """Yield a sentence for each map and intervention."""
    own = [row for row in cells if setting_of(row) == setting]
    if why := next((row["why_no_effect"] for row in own if row["why_no_effect"]), None):
        yield f"These maps give the change in the metric, and no share of the behaviour, because {why}."
    for (kind, reader, name), group in groupby(
        own, lambda row: (row["map"], row["reader"], row["intervention"])
    ):
        subject = f"edges into {reader}" if reader else _SUBJECTS[kind]
        if notable := [row for row in group if row["effect"] is None or abs(row["effect"]) >= LEAST_EFFECT]:
            each = listed(f"{_part(row)} ({_value(row)})" for row in notable)
            yield f"Under {name}, the strongest {subject} are {'those from ' * bool(reader)}{each}."
        else:
            yield f"Under {name}, none of the {subject} moves the behaviour by {LEAST_EFFECT:.0%}."


def _part(row: ViewRow) -> str:
    if row["reader"]:
        return row["node"]
    return f"{'layer ' + row['node'][1:] if row['map'] == 'stream' else row['node']} at {row['position']}"


def _value(row: ViewRow) -> str:
    return amount(row["change"], signed=True) if row["effect"] is None else f"{row['effect']:z.0%}"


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
            share = f"{weight:.0%} of its attention goes to `{key}`"
            clauses.append(
                f"From `{query}`, {share if weight >= LITTLE else 'it attends to no named position'}."
            )
    elif head["node"].startswith("a"):
        clauses.append("It mixes tokens through a state or a convolution, so it has no attention pattern.")
    if head["effect"] is not None:
        clauses.append(f"Its direct effect on the logit difference is {head['effect']:+z.2f}.")
    return " ".join(clauses)


def about_scores(featured: Featured) -> str:
    """Say what the scores in a circuit's drawing measure, and over which examples."""
    entry, picture = featured.entry, featured.picture
    meaning = names.score_meaning(entry.method, entry.main["metric"])
    if entry.traced:
        meaning = "the share of the attribution graph's influence that lies in weaker nodes"
    meaning += ", over the examples that the circuit was found on" * bool(entry.method)
    sentences = [f"A node's score is {meaning}."] * any(node.score is not None for node in picture.nodes)
    if featured.rows["edges"]:
        sentences.append(f"An edge's score is {meaning}.")
    elif any(edge.score is not None for edge in picture.edges):
        sentences.append(
            "An edge's score is the share of the behaviour that it carries: the mean of what "
            "denoising restores and noising destroys, over the examples of the maps."
        )
    return " ".join(sentences)
