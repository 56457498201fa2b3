"""What every form of the report shows, as DuckDB aggregates it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection

from circuitkit.audit import AUDIT
from circuitkit.circuits.background import covered
from circuitkit.circuits.names import stage_of
from circuitkit.circuits.shape import LayerShape
from circuitkit.data.tasks import TASKS
from circuitkit.errors import InputError, choices, shown
from circuitkit.interventions import DENOISING, INTERVENTIONS, PATCHING, in_order, order_of
from circuitkit.store.store import rows

ViewRow = dict[str, Any]  # a row of a view, by column


class Names(NamedTuple):
    """These name a circuit in a store."""

    study: str
    model: str
    task: str
    circuit: str


KEY = ", ".join(Names._fields)
Setting = tuple[str, str, str]  # a study, a model and a task


class ExampleSet(NamedTuple):
    """Some of a task's examples, which are numbered from 0."""

    n: int
    first: int
    last: int

    @classmethod
    def of(cls, row: ViewRow) -> "ExampleSet":
        return cls(row["n_examples"], row["first_example"], row["last_example"])


# A circuit ranks by how far F is from 1: under patching or, in a study without it, on average over the
# ablations. One whose F means nothing ranks last. With no corrupt prompts, it ranks by its change in the
# metric.
_TABLES = f"""
CREATE TEMP TABLE manifest_rows AS FROM _wanted WHERE study IN (FROM studies);
CREATE TEMP TABLE interventions AS
SELECT DISTINCT intervention FROM manifest_rows WHERE intervention IN (FROM asked) OR NOT EXISTS (FROM asked);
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
            avg(abs(if(intervention = '{DENOISING.name}', 1, 0) - faithfulness)),
            avg(if(_is_splice(intervention), -1, 1) * abs(change))) AS distance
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


_EXAMPLE_SETS = """
SELECT prompts, count(DISTINCT example) AS n_examples, min(example) AS first_example,
    max(example) AS last_example
FROM _stored_prompts GROUP BY ALL
"""
_CONTENTS = f"""
SELECT {KEY}, nodes, tags['background_names'] AS background, sets.*
FROM _circuits SEMI JOIN shown USING ({KEY}) LEFT JOIN ({_EXAMPLE_SETS}) sets USING (prompts)
"""
_MAP_EXAMPLES = f"""
FROM (SELECT DISTINCT study, model, task, prompts FROM _wanted WHERE role = 'map')
JOIN ({_EXAMPLE_SETS}) USING (prompts)
"""
MOST_REPLIES = 10  # that are shown, of each of the leading circuits under each intervention
_REPLIES = f"""
SELECT g.*, clean AS prompt, count(*) OVER same AS n_examples,
    count(*) FILTER (text <> clean_text) OVER same AS n_changed,
    row_number() OVER (same ORDER BY abs(y_circuit - y_clean) DESC, text = clean_text, example) AS place
FROM generations g JOIN prompts USING (study, model, task, example)
JOIN examples USING ({KEY}, intervention, example)
SEMI JOIN (FROM shown ORDER BY rank LIMIT 3) USING ({KEY})
WHERE intervention IN (FROM interventions)
WINDOW same AS (PARTITION BY {KEY}, intervention)
QUALIFY place <= {MOST_REPLIES} ORDER BY place
"""
# Each circuit on each other model, less the same on the first model that the study lists.
_ACROSS_MODELS = """
FROM _model_comparisons c
JOIN (SELECT study, model AS model_b, task, circuit AS circuit_a, ordinal FROM ranked
      QUALIFY row_number() OVER (PARTITION BY study, task, circuit ORDER BY ordinal) = 1)
    USING (study, model_b, task, circuit_a)
SEMI JOIN (SELECT study, task, circuit AS circuit_a FROM shown) USING (study, task, circuit_a)
WHERE intervention IN (FROM interventions) ORDER BY study, ordinal, c.place
"""
_SAMPLES = f"""
SELECT {KEY}, count(DISTINCT example) AS n_examples, min(example) AS first_example,
    max(example) AS last_example
FROM _values SEMI JOIN shown USING ({KEY}) WHERE tags['stopped_low'] NOT NULL GROUP BY ALL
"""
_SCREENED = """
SELECT study, intervention, screened, count(*) AS n, count(tags['stopped_low']) AS n_stopped,
    min(n_examples) AS fewest
FROM own_scores WHERE screened NOT NULL GROUP BY ALL ORDER BY ALL
"""
_OF_GRAPHS = {
    "errors": "FROM _scores WHERE role = 'errors'",
    **{view: f"FROM {view}" for view in ("beyond_prompt", "supernodes", "influence_correlations")},
}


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
    claimed: list[str] = field(default_factory=list)  # its nodes outside the background, without positions
    background: list[str] = field(default_factory=list)
    in_model: dict[str, int] = field(default_factory=dict)  # how many heads and MLPs the model has
    examples: ExampleSet | None = None
    scores: dict[str, ViewRow] = field(default_factory=dict)
    verdicts: dict[str, ViewRow] = field(default_factory=dict)
    controls: dict[str, ViewRow] = field(default_factory=dict)
    areas: dict[str, ViewRow] = field(default_factory=dict)
    edits: dict[str, ViewRow] = field(default_factory=dict)
    error_nodes: dict[str, ViewRow] = field(default_factory=dict)
    rerouting: dict[str, ViewRow] = field(default_factory=dict)
    side_effects: dict[str, ViewRow] = field(default_factory=dict)
    replies: dict[str, list[ViewRow]] = field(default_factory=dict)  # those that changed come first
    dictionaries: list[ViewRow] = field(default_factory=list)
    alternatives: dict[str, ViewRow] = field(default_factory=dict)
    traced: dict[str, list[ViewRow]] = field(default_factory=lambda: defaultdict(list))  # by `_OF_GRAPHS`
    audit: dict[str, list[ViewRow]] = field(default_factory=lambda: defaultdict(list))

    @property
    def main(self) -> ViewRow:
        """Return its score under patching, or under the first ablation."""
        return self.scores.get(PATCHING.name) or next(iter(self.scores.values()))

    @property
    def method(self) -> str | None:
        """Return the method that found it, if its study did."""
        found = re.match(r"found by (\S+)", self.main["found"] or "")
        return found[1] if found else None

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
    screened: list[ViewRow]  # how many circuits have each outcome of screening
    routing: list[ViewRow]  # each expert's share of the tokens
    across_models: list[ViewRow]  # paired differences in F from the first model
    verdict_counts: list[ViewRow]  # of all circuits, by ablation and verdict
    other_examples: dict[Setting, dict[str, ExampleSet]]  # those of the maps and of the attention weights

    def task_in_words(self, label: str) -> str:
        """A built-in task has a name in words. A file that is named like one is not that task."""
        is_built_in = any(
            task["path"] == label for run in self.runs for task in run["resolved"].get("task", ())
        )
        return (is_built_in and label in TASKS and TASKS[label].phrase) or f'the task "{label}"'

    @property
    def interventions(self) -> list[str]:
        return in_order(self.strong)

    @property
    def interventions_with_f(self) -> list[str]:
        """Return those that the table of F has. The others are read by their change in the metric."""
        only_changes = {x["intervention"] for x in self.scores} - {
            score["intervention"] for score in self.scores if not is_read_by_change(score)
        }
        return [name for name in self.interventions if name not in only_changes]

    @property
    def scores(self) -> list[ViewRow]:
        return [score for entry in self.entries for score in entry.scores.values()]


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
    database.execute("CREATE TEMP TABLE asked AS SELECT unnest($1::VARCHAR[])", [list(choice.interventions)])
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
    entries = _entries(database, roles, "rank" if n_circuits > choice.limit else "study, ordinal")
    _add_contents(database, entries, runs)
    heads = rows(database, "FROM _heads ORDER BY study, ordinal") if "head" in roles else []
    others: dict[Setting, dict[str, ExampleSet]] = defaultdict(dict)
    for row in rows(database, _MAP_EXAMPLES) if "map" in roles else ():
        others[setting_of(row)]["the maps"] = ExampleSet.of(row)
    for row in (row for row in heads if row["examples"]):
        others[setting_of(row)]["the figures on what each node does"] = ExampleSet(*row["examples"])
    unmarked = f"FROM areas ANTI JOIN ranked USING ({KEY}) WHERE status <> 'noisy'"
    counts = (
        "SELECT intervention, verdict, count(*) AS n, false AS uncertain FROM verdicts WHERE verdict NOT "
        "NULL GROUP BY ALL"
    )
    return Summary(
        runs=runs,
        entries=entries,
        n_circuits=n_circuits,
        n_always_strong=n_always_strong,
        n_meaningless=n_meaningless,
        strong=dict(database.execute(strong).fetchall()),
        failures=rows(database, f"FROM failures {ours} ORDER BY cause LIKE 'values %', circuit"),
        alerts=rows(database, "FROM alerts WHERE run_id IN $1", [run["run_id"] for run in runs]),
        performance=rows(database, f"FROM performance {ours}"),
        unmarked=rows(database, unmarked) if "curve" in roles else [],
        strongest=rows(database, _STRONGEST) if "map" in roles else [],
        heads=heads,
        routing=rows(database, "FROM routing") if "routing" in roles else [],
        across_models=rows(database, _ACROSS_MODELS) if any(run["models"][1:] for run in runs) else [],
        verdict_counts=rows(database, counts),
        screened=rows(database, _SCREENED) if _any_has(entries, "screened") else [],
        other_examples=others,
    )


def _any_has(entries: Iterable[ScoredCircuit], tag: str) -> bool:
    return any(tag in dict(score["tags"]) for entry in entries for score in entry.scores.values())


def _add_contents(database: DuckDBPyConnection, entries: list[ScoredCircuit], runs: list[ViewRow]) -> None:
    """Give each circuit its nodes and its examples."""
    models = {(run["study"], model["model"]): model for run in runs for model in run["models"]}
    irregular = {(row["study"], row["model"]): row["irregular"] for row in rows(database, "FROM _shapes")}
    by_names = {entry.names: entry for entry in entries}
    for row in rows(database, _CONTENTS):
        entry, model = by_names[names_of(row)], models[row["study"], row["model"]]
        nodes = {name.partition("@")[0] for name in row["nodes"] or ()} - {"input"}
        background = covered((row["background"] or "").split(), nodes)
        entry.claimed = sorted(nodes - background, key=lambda node: (stage_of(node), len(node), node))
        entry.background = sorted(background)
        layers = irregular.get(entry.names[:2]) or [LayerShape(model["n_heads"])] * model["n_layers"]
        entry.in_model = {"head": sum(layer[0] for layer in layers), "MLP": sum(layer[2] for layer in layers)}
        entry.examples = ExampleSet.of(row) if row["n_examples"] else None
    if _any_has(entries, "stopped_low"):
        for row in rows(database, _SAMPLES):
            by_names[names_of(row)].examples = ExampleSet.of(row)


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
        "rerouting": "rerouting" in roles,
        "side_effects": "side_effects" in roles,
        "audit": bool(roles & AUDIT.keys()),
    }
    for view in (view for view, wanted in views.items() if wanted):
        query = (
            f"FROM {view} WHERE ({KEY}) IN (SELECT ({KEY}) FROM shown) AND intervention IN (FROM "
            "interventions)"
        )
        if view == "audit":  # a join would lose its order
            query = "FROM audit WHERE list_contains((SELECT list(i) FROM interventions t(i)), intervention)"
        for row in sorted(rows(database, query), key=lambda row: order_of(row["intervention"])):
            if (entry := entries.get(names_of(row))) and view == "audit":
                entry.audit[row["intervention"]].append(row)
            elif entry:
                getattr(entry, view.removeprefix("own_"))[row["intervention"]] = row
    for row in rows(database, "FROM dictionaries") if "dictionary" in roles else ():
        if entry := entries.get(names_of(row)):
            entry.dictionaries.append(row)
    if _any_has(entries.values(), "traced"):
        for name, query in _OF_GRAPHS.items():
            for row in rows(database, query):
                if (entry := entries.get(names_of(row))) and row["intervention"] in entry.scores:
                    entry.traced[name].append(row)
    generates = rows(database, "SELECT 1 FROM _wanted WHERE tags['texts'] IS NOT NULL LIMIT 1")
    replies = rows(database, _REPLIES) if generates else []
    for row in sorted(replies, key=lambda row: order_of(row["intervention"])):
        entries[names_of(row)].replies.setdefault(row["intervention"], []).append(row)
    for entry in entries.values():  # these are in units of F
        for name in (name for name, score in entry.scores.items() if not score["meaningful"]):
            for found in (entry.areas, entry.error_nodes):
                found.pop(name, None)
            if not entry.controls.get(name, {}).get("by_change"):
                entry.controls.pop(name, None)
    varying = [i for i in range(3) if len({names[i] for names in entries}) > 1]
    for names, entry in entries.items():
        entry.label = names.circuit + (f" ({', '.join(names[i] for i in varying)})" if varying else "")
    return list(entries.values())


def is_read_by_change(score: ViewRow) -> bool:
    return score["status"] == "unpaired" or INTERVENTIONS[score["intervention"]].is_read_by_change


def names_of(row: ViewRow) -> Names:
    return Names(*(row[name] for name in Names._fields))


def setting_of(row: ViewRow) -> Setting:
    return row["study"], row["model"], row["task"]
