"""The full audit of the IOI circuit on 128 prompts, and its rows for docs/published.md."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import gpt2
from benchmarks.command import circuitkit
from benchmarks.measure import best_of, print_machine, print_table
from circuitkit import Store

_ROWS = """
SELECT intervention, test, coalesce(detail, ''), score, if(test = 'completeness', score * (y_clean -
    y_corrupt), NULL),
    a.ci_low, a.ci_high, p_value, outcome, note
FROM audit a JOIN scores USING (intervention) WHERE detail IS NULL OR test <> 'minimality'
"""


def main() -> None:
    print_machine()
    with TemporaryDirectory() as name:
        store = Path(name, "results")
        costs = {
            title: circuitkit("run", "ioi-audit", "--store", store)
            for title in ("the audit", "again, cached")
        }
        [(results,)] = Store(store).sql("SELECT max(computed + derived_computed) FROM runs").fetchall()
        rows = Store(store).sql(_ROWS).fetchall()
    with gpt2.unit(gpt2.load()[1]) as unit:
        [one] = best_of({"unit": unit}).values()
    table = ([title, *cost, cost.seconds / one] for title, cost in costs.items())
    print_table(
        f"`circuitkit run ioi-audit`: {results} results",
        ["run", "seconds", "peak MB", "plain forwards"],
        table,
    )
    print_table(
        "The audit",
        ["intervention", "test", "detail", "score", "in the metric", "from", "to", "p", "outcome", "note"],
        rows,
    )


if __name__ == "__main__":
    main()
