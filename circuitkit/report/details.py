"""What the page shows beyond the table. These queries follow `summarize`, on its connection."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from duckdb import DuckDBPyConnection

from circuitkit.circuits.graph import Graph
from circuitkit.report.graphs.picture import Picture
from circuitkit.report.summary import KEY, MAP_CELLS, ScoredCircuit, Summary, ViewRow, names_of, setting_of
from circuitkit.store.circuits import shape_in
from circuitkit.store.store import rows

N_FEATURED, N_WORST, N_RUNS, N_BINS, MAX_VALUES = 3, 5, 400, 40, 16

# From here on, the views have the featured circuits alone.
# An example's share is on the scale of F, which is their mean; `loss` is what the circuit costs it.
_FEATURED = f"""
CREATE TEMP TABLE featured_rows AS FROM manifest_rows SEMI JOIN featured USING ({KEY})
WHERE intervention IN (FROM interventions) OR nodes IS NOT NULL OR role = 'unit';
CREATE OR REPLACE VIEW _wanted WITH (defer_binding) AS FROM featured_rows;
CREATE TEMP TABLE shares AS
SELECT {KEY}, intervention, v.prompts, example, first_copy, v.y_clean, v.y_corrupt, v.y_circuit, v.metric,
    v.lower_is_better, v.degenerate_below,
    s.y_clean - s.y_corrupt AS gap, (v.y_circuit - v.y_corrupt) / gap AS share,
    (v.y_clean - v.y_circuit) / gap AS loss
FROM (FROM _values WHERE role = 'circuit') v JOIN own_scores s USING ({KEY}, intervention) WHERE meaningful
"""
# A query, and the role that the study must have for it to give anything.
_QUERIES = {
    "spread": (
        f"""SELECT {KEY}, intervention, quantile_cont(share, [0.05, 0.25, 0.5, 0.75, 0.95]) AS quantiles
        FROM shares GROUP BY ALL""",
        "circuit",
    ),
    "worst": (
        f"""WITH worst AS (
            FROM shares WHERE intervention = 'denoising' OR NOT _is_splice(intervention)
            QUALIFY row_number() OVER (PARTITION BY {KEY}, intervention ORDER BY loss DESC, example) <=
            {N_WORST}
        ), mends AS (
            SELECT {KEY}, intervention, example, arg_max(if(role = 'addition', '+', '-') || variant,
                v.y_circuit / gap)
                AS mend, arg_max(v.y_circuit, v.y_circuit / gap) AS y_mended
            FROM _values v JOIN worst w USING ({KEY}, intervention, example)
            WHERE role IN ('addition', 'knockout') AND variant <> 'complement' AND v.y_circuit / gap >
                w.y_circuit / gap
            GROUP BY ALL
        )
        FROM worst JOIN _stored_prompts USING (prompts, example) LEFT JOIN mends USING ({KEY}, intervention,
            example)
        ORDER BY loss DESC, example""",
        "circuit",
    ),
    "by_column": (
        f"""WITH cells AS (
            SELECT {KEY}, intervention, metric, lower_is_better, degenerate_below, first_copy, y_clean,
                y_corrupt, y_circuit, unnest(map_keys(columns)) AS name, unnest(map_values(columns)) AS value
            FROM shares JOIN _stored_prompts USING (prompts, example)
        )
        FROM _scored_by('cells') WHERE NOT starts_with(name, 'pos_')
        WINDOW same AS (PARTITION BY {KEY}, intervention, name)
        QUALIFY count(*) OVER same BETWEEN 2 AND {MAX_VALUES} AND avg(n_examples) OVER same >= 2
        ORDER BY name, try_cast(value AS DOUBLE), value""",
        "circuit",
    ),
    "circuit": (
        f"""SELECT {KEY}, nodes, edges, tags['background_names'] AS background, tags['node_groups'] AS groups,
            _shapes.* EXCLUDE (study, model)
        FROM _circuits LEFT JOIN _shapes USING (study, model)""",
        "circuit",
    ),
    "edges": ("FROM _scored_edges", "circuit"),
    "node_scores": (
        f"""SELECT {KEY}, name, score
        FROM (SELECT study, unnest(scored, recursive := true) FROM _stored_latest)
        JOIN _stored_attributions USING (attributions)
        SEMI JOIN (SELECT {KEY}, unnest(nodes) AS name FROM _circuits) USING ({KEY}, name)""",
        "circuit",
    ),
    "history": (
        f"""FROM history SEMI JOIN featured USING ({KEY})
        WHERE started_at <= (SELECT max(started_at) FROM _stored_latest) AND status IN ('ok', 'inverted')
        QUALIFY dense_rank() OVER (PARTITION BY {KEY} ORDER BY started_at DESC) <= {N_RUNS}
        ORDER BY started_at""",
        "circuit",
    ),
    "models": (
        f"""SELECT study, featured.model, task, circuit, s.model AS other, s.* EXCLUDE ({KEY})
        FROM featured JOIN own_scores s USING (study, task, circuit) WHERE s.meaningful ORDER BY s.ordinal""",
        "circuit",
    ),
    "units": ("FROM units", "unit"),
    "knockouts": ("FROM knockouts WHERE change IS NOT NULL ORDER BY abs(change) DESC", "knockout"),
    "additions": ("FROM additions WHERE change IS NOT NULL ORDER BY change DESC", "addition"),
}
_CURVES = f"""
FROM curves JOIN areas USING ({KEY}, intervention)
ANTI JOIN (FROM ranked ANTI JOIN shown USING ({KEY})) USING ({KEY})
WHERE intervention IN (FROM interventions) AND normalized IS NOT NULL AND curves.status <> 'noisy'
ORDER BY study, model, task, intervention, ranking DESC, circuit, share
"""
_TRAINING = f"""
FROM training ANTI JOIN (FROM ranked ANTI JOIN shown USING ({KEY})) USING ({KEY})
ORDER BY study, model, task, circuit, smallest, step
"""
_POINTS = f"""
SELECT intervention, list(patching_score ORDER BY {KEY}) AS patching,
    list(ablation_score ORDER BY {KEY}) AS ablation, histogram(verdict) AS counts
FROM verdicts WHERE verdict IS NOT NULL GROUP BY ALL
"""
_BINS = f"""
WITH ranges AS (
    SELECT intervention, faithfulness, least(min(faithfulness) OVER same, 0) AS low,
        (greatest(max(faithfulness) OVER same, 1) - low) / {N_BINS} AS width
    FROM own_scores WHERE meaningful WINDOW same AS (PARTITION BY intervention)
)
SELECT intervention, width, low + width * least(floor((faithfulness - low) / width), {N_BINS - 1}) AS start,
    count(*) AS n
FROM ranges GROUP BY ALL ORDER BY ALL
"""
_CHOICES = """
SELECT study, task, metric, list(DISTINCT kind ORDER BY kind) AS kinds,
    list(DISTINCT intervention) AS interventions, min(n_wanted) AS fewest, max(n_wanted) AS most,
    list(DISTINCT mean_set ORDER BY mean_set) FILTER (mean_set IS NOT NULL) AS mean_sets,
    list(DISTINCT found ORDER BY found) FILTER (found IS NOT NULL) AS found,
    bool_or(contains(array_to_string(nodes, ' '), '@')) OR count(tags['n_tokens']) > 0 AS placed,
    count(*) FILTER (tags['level'] <> 'direction') > 0 AS units, count(tags['texts']) > 0 AS generates,
    count(tags['background']) > 0 AS background
FROM _wanted WHERE role = 'circuit' GROUP BY ALL ORDER BY study, task
"""
_MISSED = """
FROM predictions WHERE study IN (FROM studies) AND answer_rank > 1
QUALIFY row_number() OVER (PARTITION BY study, model, task ORDER BY answer_rank DESC, example) <= 3
ORDER BY study, model, task, answer_rank DESC
"""


@dataclass
class Featured:
    entry: ScoredCircuit
    rows: dict[str, list[ViewRow]] = field(default_factory=lambda: defaultdict(list))

    def under(self, intervention: str, name: str) -> list[ViewRow]:
        return [row for row in self.rows[name] if row["intervention"] == intervention]

    @property
    def nodes(self) -> list[str]:
        """Return its nodes, with their positions."""
        return list(self.rows["circuit"][0]["nodes"])

    @property
    def heads(self) -> list[ViewRow]:
        """Return what `attention: true` has found of its nodes."""
        kept = {name.partition("@")[0] for name in self.nodes}
        return [row for row in self.rows["heads"] if row["node"] in kept]

    def kept_at(self, node: str) -> list[str]:
        return [name.partition("@")[2] for name in self.nodes if name.startswith(f"{node}@")]

    @cached_property
    def picture(self) -> Picture:
        """Its edges' scores are discovery's or, with none, what `paths` has measured."""
        [row], scores = self.rows["circuit"], {edge["edge"]: edge["score"] for edge in self.rows["edges"]}
        if not scores:
            by_edge = defaultdict(list)
            for cell in self.rows["paths"]:
                by_edge[cell["edge"]].append(cell["effect"])
            scores = {edge: fmean(effects) for edge, effects in by_edge.items()}
        nodes, groups = None if row["edges"] else self.nodes, json.loads(row["groups"] or "{}")
        background = (row["background"] or "").split()
        graph = Graph(
            nodes, row["edges"] or None, scores, shape=shape_in(row), groups=groups, background=background
        )
        return Picture.of(graph, {node["name"]: node["score"] for node in self.rows["node_scores"]})


@dataclass
class Details:
    summary: Summary
    points: list[ViewRow]  # patching against each ablation
    bins: list[ViewRow]  # a histogram of F
    choices: list[ViewRow]  # for the methods
    missed: list[ViewRow]  # the prompts on which the model ranks the answer lowest
    curves: list[ViewRow]  # of the shown circuits, and of the graphs that mark none
    training: list[ViewRow]  # of their masks
    maps: list[ViewRow]
    featured: list[Featured] = field(default_factory=list)
    changes: list[ViewRow] = field(default_factory=list)  # since each study's previous run


def detail(database: DuckDBPyConnection, summary: Summary, all_shown: bool) -> Details:
    training = rows(database, _TRAINING)
    curves = rows(database, _CURVES) if summary.unmarked or any(e.areas for e in summary.entries) else []
    maps = rows(database, MAP_CELLS) if summary.strongest else []
    points, bins, chosen, missed = (rows(database, query) for query in (_POINTS, _BINS, _CHOICES, _MISSED))
    leading = {entry.names for entry in sorted(summary.entries, key=lambda entry: entry.rank)[:N_FEATURED]}
    featured = {e.names: Featured(e) for e in summary.entries if all_shown or e.names in leading}
    ranks = [shown.entry.rank for shown in featured.values()]
    database.execute("CREATE TEMP TABLE featured AS FROM shown WHERE rank IN $1::BIGINT[]", [ranks])
    database.execute(_FEATURED)
    roles = {role for (role,) in database.execute("SELECT DISTINCT role FROM _wanted").fetchall()}
    for name, (query, role) in _QUERIES.items():
        for row in rows(database, query) if role in roles else ():
            featured[names_of(row)].rows[name].append(row)
    for names, one in featured.items():
        one.rows["heads"] = [row for row in summary.heads if setting_of(row) == names[:3]]
        one.rows["paths"] = [
            row for row in maps if row["edge"] and row["effect"] is not None and setting_of(row) == names[:3]
        ]
    return Details(summary, points, bins, chosen, missed, curves, training, maps, list(featured.values()))
