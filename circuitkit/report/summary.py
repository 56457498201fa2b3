"""What every form of the report shows, as DuckDB aggregates it."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection

from circuitkit.audit import AUDIT
from circuitkit.errors import InputError, choices, shown
from circuitkit.interventions import INTERVENTIONS, NOISING, PATCHING, in_order
from circuitkit.store.store import rows

ViewRow = dict[str, Any]  # a row of a view, by column


class Names(NamedTuple):
    """These name a circuit in a store."""

    study: str
    model: str
    task: str
    circuit: str


KEY = ", ".join(Names._fields)

# A circuit ranks by how far F is from 1: under patching or, in a study without it, on average over the
# ablations. One whose F means nothing ranks last.
_TABLES = f"""
CREATE TEMP TABLE manifest_rows AS FROM _wanted WHERE study IN (FROM studies);
CREATE OR REPLACE VIEW _wanted WITH (defer_binding) AS FROM manifest_rows;
CREATE TEMP TABLE block_sums AS FROM _blocks;
CREATE OR REPLACE VIEW _blocks WITH (defer_binding) AS FROM block_sums;
CREATE TEMP TABLE score_rows AS FROM _scores;
CREATE OR REPLACE VIEW _scores WITH (defer_binding) AS FROM score_rows;
CREATE TEMP TABLE own_score_rows AS FROM _own_scores;
CREATE OR REPLACE VIEW _own_scores WITH (defer_binding) AS FROM own_score_rows;
CREATE TEMP TABLE own_scores AS
SELECT *, status IN ('ok', 'inverted') AS meaningful FROM _score_columns('_own_scores')
WHERE intervention IN (FROM interventions);
CREATE TEMP TABLE verdicts AS FROM pillars WHERE intervention IN (FROM interventions);
CREATE TEMP TABLE ranked AS
SELECT *, row_number() OVER (ORDER BY meaningful DESC, distance NULLS LAST, study, ordinal) AS rank FROM (
    SELECT {KEY}, min(ordinal) AS ordinal,
        bool_and(band IS NOT DISTINCT FROM 'strong') FILTER (NOT _is_splice(intervention)) AS always_strong,
        bool_or(meaningful) AS meaningful,
        coalesce(min(abs(1 - faithfulness)) FILTER (intervention = '{PATCHING.name}'),
            avg(abs(1 - faithfulness)) FILTER (NOT _is_splice(intervention)),
            avg(abs(if(intervention = '{NOISING.name}', 0, 1) - faithfulness))) AS distance
    FROM own_scores GROUP BY ALL
)
"""

# A cell of a map shows its effect or, where F means nothing, the change in the metric.
MAP_CELLS = """
SELECT *, coalesce(effect, change) AS shown FROM maps
WHERE shown IS NOT NULL AND intervention IN (FROM interventions)
"""
_STRONGEST = f"""
FROM ({MAP_CELLS}) WHERE try_cast(position AS INTEGER) IS NULL
QUALIFY row_number() OVER (
    PARTITION BY study, model, task, intervention, map, reader ORDER BY abs(shown) DESC, node, position) <= 6
ORDER BY study, model, task, map, reader, intervention, abs(shown) DESC
"""


class ReportFilter(NamedTuple):
    """What a report is asked to show. An empty list is all."""

    study: str | None
    circuits: Sequence[str]
    interventions: Sequence[str]
    limit: int


@dataclass
class ScoredCircuit:
    """A circuit on one model and task. Its dicts are by intervention."""

    names: Names
    rank: int
    label: str = ""
    scores: dict[str, ViewRow] = field(default_factory=dict)
    verdicts: dict[str, ViewRow] = field(default_factory=dict)
    controls: dict[str, ViewRow] = field(default_factory=dict)
    areas: dict[str, ViewRow] = field(default_factory=dict)
    edits: dict[str, ViewRow] = field(default_factory=dict)
    error_nodes: dict[str, ViewRow] = field(default_factory=dict)
    dictionaries: list[ViewRow] = field(default_factory=list)
    alternatives: dict[str, ViewRow] = field(default_factory=dict)
    audit: dict[str, list[ViewRow]] = field(default_factory=lambda: defaultdict(list))

    @property
    def main(self) -> ViewRow:
        """Return its score under patching, or under the first ablation."""
        return self.scores.get(PATCHING.name) or next(iter(self.scores.values()))

    @property
    def worst_first(self) -> list[str]:
        return sorted(
            self.scores,
            key=lambda name: (
                not self.scores[name]["meaningful"],
                INTERVENTIONS[name].is_splice,
                -abs(1 - (self.scores[name]["faithfulness"] or 0)),
            ),
        )


@dataclass
class Summary:
    runs: list[ViewRow]
    entries: list[ScoredCircuit]  # those shown
    n_circuits: int
    n_always_strong: int
    n_meaningless: int
    strong: dict[str, int]  # intervention -> how many circuits are strong
    failures: list[ViewRow]
    alerts: list[ViewRow]
    performance: list[ViewRow]
    unmarked: list[ViewRow]  # the areas of scored graphs that mark no circuit
    strongest: list[ViewRow]  # the leading cells of each map
    heads: list[ViewRow]  # what `attention: true` has found of each node

    @property
    def interventions(self) -> list[str]:
        return in_order(self.strong)

    @property
    def mixes_counts(self) -> bool:
        """Say whether scores that stand side by side are over different numbers of examples."""
        counts = {
            (*entry.names[:3], s["n_examples"]) for entry in self.entries for s in entry.scores.values()
        }
        return len(counts) > len({entry.names[:3] for entry in self.entries})


def summarize(database: DuckDBPyConnection, choice: ReportFilter) -> Summary:
    """Summarize the scores, leaving the temporary tables `own_scores`, `verdicts`, `ranked` and `shown` for
    the page.
    """
    runs = rows(database, "FROM runs WHERE run_id IN (SELECT run_id FROM _stored_latest) ORDER BY study")
    if not (runs := [run for run in runs if run["command"] == "run"]):
        raise InputError("the store has no finished run. Run a study first; the view `runs` lists attempts.")
    _check_names("study", [choice.study] if choice.study else [], [run["study"] for run in runs])
    runs = [run for run in runs if choice.study in (None, run["study"])]
    for run in runs:
        run.update({name: json.loads(run[name]) for name in ("versions", "resolved")})
    database.execute("CREATE TEMP TABLE studies AS SELECT unnest($1)", [[run["study"] for run in runs]])
    database.execute(
        "CREATE TEMP TABLE interventions AS SELECT unnest($1)", [[*(choice.interventions or INTERVENTIONS)]]
    )
    database.execute(_TABLES)
    for kind, asked in (("intervention", choice.interventions), ("circuit", choice.circuits)):
        known = asked and rows(
            database, f"SELECT DISTINCT {kind} FROM _wanted WHERE {kind} IS NOT NULL ORDER BY ALL"
        )
        _check_names(kind, asked, [row[kind] for row in known or ()])
    database.execute(
        "CREATE TEMP TABLE shown AS FROM ranked WHERE len($1::VARCHAR[]) = 0 OR circuit IN $1::VARCHAR[] "
        "ORDER BY rank LIMIT $2",
        [list(choice.circuits), choice.limit],
    )
    totals = "SELECT count(*), count(*) FILTER (always_strong), count(*) FILTER (NOT meaningful) FROM ranked"
    [(n_circuits, n_always_strong, n_meaningless)] = database.execute(totals).fetchall()
    strong = "SELECT intervention, count(*) FILTER (band = 'strong') FROM own_scores GROUP BY ALL"
    roles = {role for (role,) in database.execute("SELECT DISTINCT role FROM _wanted").fetchall()}
    ours = "WHERE study IN (FROM studies)"
    return Summary(
        runs,
        _entries(database, roles, "rank" if n_circuits > choice.limit else "study, ordinal"),
        n_circuits,
        n_always_strong,
        n_meaningless,
        dict(database.execute(strong).fetchall()),
        rows(database, f"FROM failures {ours} ORDER BY cause LIKE 'values %', circuit"),
        rows(database, "FROM alerts WHERE run_id IN $1", [run["run_id"] for run in runs]),
        rows(database, f"FROM performance {ours}"),
        rows(database, f"FROM areas ANTI JOIN ranked USING ({KEY}) WHERE status <> 'noisy'")
        if "curve" in roles
        else [],
        rows(database, _STRONGEST) if "map" in roles else [],
        rows(database, "FROM _heads ORDER BY study, ordinal") if "head" in roles else [],
    )


def _check_names(kind: str, asked: Sequence[str], known: list[str]) -> None:
    for name in asked:
        if name not in known:
            hint = choices(name, known) if len(known) < 30 else "The view `scores` lists them."
            raise InputError(f"the store has no {kind} {shown(name)}. {hint}")


def _entries(database: DuckDBPyConnection, roles: set[str], order: str) -> list[ScoredCircuit]:
    listed = rows(database, f"FROM shown ORDER BY {order}")
    entries = {(names := names_of(row)): ScoredCircuit(names, row["rank"]) for row in listed}
    edited = rows(database, "SELECT 1 FROM _wanted WHERE tags['base'] IS NOT NULL LIMIT 1")
    views = {"own_scores": True, "verdicts": True, "controls": "control" in roles, "areas": "curve" in roles}
    views |= {
        "edits": bool(edited),
        "alternatives": "avoided" in roles,
        "error_nodes": "errors" in roles,
        "audit": bool(roles & AUDIT.keys()),
    }
    for view in (view for view, wanted in views.items() if wanted):
        query = (
            f"FROM {view} WHERE ({KEY}) IN (SELECT ({KEY}) FROM shown) AND intervention IN (FROM "
            "interventions)"
        )
        if view == "audit":  # a join would lose its order
            query = "FROM audit WHERE list_contains((SELECT list(i) FROM interventions t(i)), intervention)"
        for row in sorted(
            rows(database, query), key=lambda row: list(INTERVENTIONS).index(row["intervention"])
        ):
            if (entry := entries.get(names_of(row))) and view == "audit":
                entry.audit[row["intervention"]].append(row)
            elif entry:
                getattr(entry, view.removeprefix("own_"))[row["intervention"]] = row
    for row in rows(database, "FROM dictionaries") if "dictionary" in roles else ():
        if entry := entries.get(names_of(row)):
            entry.dictionaries.append(row)
    for entry in entries.values():  # these are in units of F
        for name in (name for name, score in entry.scores.items() if not score["meaningful"]):
            for found in (entry.controls, entry.areas, entry.error_nodes):
                found.pop(name, None)
    varying = [i for i in range(3) if len({names[i] for names in entries}) > 1]
    for names, entry in entries.items():
        entry.label = names.circuit + (f" ({', '.join(names[i] for i in varying)})" if varying else "")
    return list(entries.values())


def names_of(row: ViewRow) -> Names:
    return Names(*(row[name] for name in Names._fields))
