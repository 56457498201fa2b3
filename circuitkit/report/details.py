"""What the page shows beyond the table. These queries follow `summarize`, on its connection."""

from dataclasses import dataclass, field

from duckdb import DuckDBPyConnection

from circuitkit.report.summary import KEY, Entry, Row, Summary, asked_for, names_of
from circuitkit.store.store import rows

N_FEATURED, N_WORST, N_RUNS, N_BINS = 3, 5, 30, 40

# An example's share is on the scale of F, which is their mean; `loss` is what the circuit costs it.
_SHARES = f"""
CREATE TEMP TABLE shares AS
SELECT {KEY}, intervention, v.prompts, example, v.y_clean, v.y_corrupt, v.y_circuit,
    (v.y_circuit - v.y_corrupt) / (s.y_clean - s.y_corrupt) AS share,
    (v.y_clean - v.y_circuit) / (s.y_clean - s.y_corrupt) AS loss
FROM (FROM _values SEMI JOIN featured USING ({KEY}) WHERE role = 'circuit') v
JOIN own s USING ({KEY}, intervention) WHERE s.status IN ('ok', 'inverted')
"""
_QUERIES = {
    "spread": f"""
        SELECT {KEY}, intervention, quantile_cont(share, [0.05, 0.25, 0.5, 0.75, 0.95]) AS quantiles
        FROM shares GROUP BY ALL""",
    "worst": f"""
        FROM shares JOIN _stored_prompts USING (prompts, example)
        QUALIFY row_number() OVER (PARTITION BY {KEY}, intervention ORDER BY loss DESC, example) <= {N_WORST}
        ORDER BY loss DESC, example""",
    "circuit": f"FROM circuits SEMI JOIN featured USING ({KEY})",
    "history": f"""
        FROM history SEMI JOIN featured USING ({KEY})
        WHERE started_at <= (SELECT max(started_at) FROM _stored_latest)
        QUALIFY dense_rank() OVER (PARTITION BY {KEY} ORDER BY started_at DESC) <= {N_RUNS}
        ORDER BY started_at""",
    "knockouts": f"FROM knockouts SEMI JOIN featured USING ({KEY}) ORDER BY abs(change) DESC",
    "curves": f"FROM curves SEMI JOIN featured USING ({KEY}) ORDER BY share",
}
_POINTS = """
SELECT intervention, list(patching_score) AS patching, list(ablation_score) AS ablation,
    histogram(verdict) AS counts
FROM verdicts WHERE verdict IS NOT NULL GROUP BY ALL
"""
_BINS = f"""
WITH ranges AS (
    SELECT intervention, faithfulness, least(min(faithfulness) OVER same, 0) AS low,
        (greatest(max(faithfulness) OVER same, 1) - low) / {N_BINS} AS width
    FROM own WHERE band IS NOT NULL WINDOW same AS (PARTITION BY intervention)
)
SELECT intervention, width, low + width * least(floor((faithfulness - low) / width), {N_BINS - 1}) AS start,
    count(*) AS n
FROM ranges GROUP BY ALL
"""
_CHOICES = """
SELECT study, task, metric, list(DISTINCT kind ORDER BY kind) AS kinds,
    list(DISTINCT intervention) AS interventions, min(n_wanted) AS fewest, max(n_wanted) AS most,
    list(DISTINCT mean_set ORDER BY mean_set) FILTER (mean_set IS NOT NULL) AS mean_sets,
    list(DISTINCT found ORDER BY found) FILTER (found IS NOT NULL) AS found,
    bool_or(contains(array_to_string(nodes, ' '), '@')) AS placed
FROM _wanted WHERE role = 'circuit' AND study IN (FROM studies) GROUP BY ALL ORDER BY study, task
"""


@dataclass
class Featured:
    entry: Entry
    rows: dict[str, list[Row]] = field(default_factory=lambda: {name: [] for name in _QUERIES})

    def main(self, name: str) -> list[Row]:
        """The rows for its main intervention."""
        return [row for row in self.rows[name] if row["intervention"] == self.entry.main["intervention"]]


@dataclass
class Details:
    summary: Summary
    featured: list[Featured]
    points: list[Row]  # patching against each ablation
    bins: list[Row]  # a histogram of F
    choices: list[Row]  # for the methods


def detail(database: DuckDBPyConnection, summary: Summary, all_shown: bool) -> Details:
    leading = {entry.names for entry in sorted(summary.entries, key=lambda entry: entry.rank)[:N_FEATURED]}
    featured = {e.names: Featured(e) for e in summary.entries if all_shown or e.names in leading}
    ranks = [one.entry.rank for one in featured.values()]
    database.execute("CREATE TEMP TABLE featured AS FROM shown WHERE rank IN $1::BIGINT[]", [ranks])
    database.execute(_SHARES)
    for name, query in _QUERIES.items():
        if name not in ("knockouts", "curves") or asked_for(summary.runs, name):
            for row in rows(database, query):
                featured[names_of(row)].rows[name].append(row)
    return Details(summary, list(featured.values()), *(rows(database, q) for q in (_POINTS, _BINS, _CHOICES)))
