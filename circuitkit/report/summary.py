"""What every form of the report shows, as DuckDB aggregates it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from duckdb import DuckDBPyConnection

from circuitkit.errors import InputError, choices, shown
from circuitkit.interventions import INTERVENTIONS, PATCHING, in_order
from circuitkit.store.store import rows

Row = dict[str, Any]
NAMES = ("study", "model", "task", "circuit")
KEY = ", ".join(NAMES)

# A circuit ranks by F under patching or, in a study without it, by its mean over the ablations.
_TABLES = f"""
CREATE TEMP TABLE listed AS FROM _wanted;
CREATE OR REPLACE VIEW _wanted AS FROM listed;
CREATE TEMP TABLE block_sums AS FROM _blocks;
CREATE OR REPLACE VIEW _blocks AS FROM block_sums;
CREATE TEMP TABLE own AS FROM _score_columns('_scores') WHERE study IN (FROM studies);
CREATE TEMP TABLE verdicts AS FROM pillars WHERE study IN (FROM studies);
CREATE TEMP TABLE ranked AS
SELECT *, row_number() OVER (ORDER BY score DESC NULLS LAST, study, ordinal) AS rank FROM (
    SELECT {KEY}, min(ordinal) AS ordinal, bool_and(band IS NOT DISTINCT FROM 'strong') AS always_strong,
        coalesce(max(faithfulness) FILTER (intervention = '{PATCHING.name}'), avg(faithfulness)) AS score
    FROM own GROUP BY ALL
)
"""


@dataclass
class Entry:
    """A circuit on one model and task. Its dicts are by intervention."""

    names: tuple[str, ...]
    rank: int
    label: str = ""
    scores: dict[str, Row] = field(default_factory=dict)
    verdicts: dict[str, Row] = field(default_factory=dict)
    controls: dict[str, Row] = field(default_factory=dict)
    areas: dict[str, Row] = field(default_factory=dict)

    @property
    def main(self) -> Row:
        """Its score under patching, or under the first ablation."""
        return self.scores.get(PATCHING.name) or next(iter(self.scores.values()))


@dataclass
class Summary:
    runs: list[Row]
    entries: list[Entry]  # those shown
    n_circuits: int
    n_always_strong: int
    strong: dict[str, tuple[int, int]]  # intervention -> how many circuits are strong, of how many
    failures: list[Row]

    @property
    def interventions(self) -> list[str]:
        return in_order(self.strong)


def summarize(
    database: DuckDBPyConnection, study: str | None, circuits: Sequence[str], limit: int
) -> Summary:
    """Leaves the temporary tables `own`, `verdicts` and `shown` for the page's queries."""
    runs = rows(database, "FROM runs WHERE run_id IN (SELECT run_id FROM _stored_latest) ORDER BY study")
    if not runs:
        raise InputError("the store has no finished run. Run a study first; the view `runs` lists attempts.")
    _check_names("study", [study] if study else [], [run["study"] for run in runs])
    runs = [run for run in runs if study in (None, run["study"])]
    for run in runs:
        run.update({name: json.loads(run[name]) for name in ("versions", "resolved")})
    database.execute("CREATE TEMP TABLE studies AS SELECT unnest($1)", [[run["study"] for run in runs]])
    database.execute(_TABLES)
    _check_names(
        "circuit", circuits, [row["circuit"] for row in rows(database, "SELECT circuit FROM ranked")]
    )
    database.execute(
        "CREATE TEMP TABLE shown AS FROM ranked WHERE len($1::VARCHAR[]) = 0 OR circuit IN $1::VARCHAR[] "
        "ORDER BY rank LIMIT $2",
        [list(circuits), limit],
    )
    [totals] = rows(database, "SELECT count(*) AS n, count(*) FILTER (always_strong) AS strong FROM ranked")
    strong = "SELECT intervention, count(*) FILTER (band = 'strong'), count(*) FROM own GROUP BY ALL"
    return Summary(
        runs,
        _entries(database, runs, "rank" if totals["n"] > limit else "study, ordinal"),
        totals["n"],
        totals["strong"],
        {name: (high, total) for name, high, total in database.execute(strong).fetchall()},
        rows(database, "FROM failures WHERE study IN (FROM studies) ORDER BY cause LIKE 'values %', circuit"),
    )


def _check_names(kind: str, asked: Sequence[str], known: list[str]) -> None:
    for name in asked:
        if name not in known:
            hint = choices(name, known) if len(known) < 30 else "The view `scores` lists them."
            raise InputError(f"the store has no {kind} {shown(name)}. {hint}")


def _entries(database: DuckDBPyConnection, runs: list[Row], order: str) -> list[Entry]:
    listed = rows(database, f"FROM shown ORDER BY {order}")
    entries = {(names := names_of(row)): Entry(names, row["rank"]) for row in listed}
    views = {"scores": "own", "verdicts": "verdicts"}
    views |= {"controls": "controls"} if asked_for(runs, "controls") else {}
    views |= {"areas": "areas"} if asked_for(runs, "curves") else {}
    for attribute, view in views.items():
        found = rows(database, f"FROM {view} SEMI JOIN shown USING ({KEY})")
        for row in sorted(found, key=lambda row: list(INTERVENTIONS).index(row["intervention"])):
            getattr(entries[names_of(row)], attribute)[row["intervention"]] = row
    varying = [i for i in range(3) if len({names[i] for names in entries}) > 1]
    for names, entry in entries.items():
        entry.label = names[3] + (f" ({', '.join(names[i] for i in varying)})" if varying else "")
    return list(entries.values())


def asked_for(runs: list[Row], key: str) -> bool:
    return any(run["resolved"].get(key) for run in runs)


def names_of(row: Row) -> tuple[str, ...]:
    return tuple(row[name] for name in NAMES)
