-- The views of a study's own circuits.

CREATE VIEW examples AS
SELECT study, model, task, circuit, intervention, example, y_clean, y_corrupt, y_circuit
FROM _values WHERE role = 'circuit'
ORDER BY study, position, example;

CREATE MACRO _score_columns(scored) AS TABLE
SELECT study, model, task, circuit, intervention, n_examples, y_clean, y_corrupt, y_circuit, faithfulness,
    ci_low, ci_high, status, band, recovered, uncertain, metric, mean_set, kind, n_nodes, n_edges,
    n_nodes_listed, n_edges_listed, found, run_id, position
FROM query_table(scored) WHERE role = 'circuit';

CREATE VIEW scores AS
SELECT * EXCLUDE (run_id, position) FROM _score_columns('_scores') ORDER BY study, position;

CREATE VIEW pillars AS
WITH own AS MATERIALIZED (SELECT * FROM _score_columns('_scores'))
SELECT study, model, task, circuit, a.intervention,
    p.faithfulness AS patching_score, a.faithfulness AS ablation_score,
    _verdict(p.band, a.band) AS verdict,
    CASE WHEN verdict IS NOT NULL THEN p.uncertain OR a.uncertain END AS uncertain
FROM (FROM own WHERE intervention <> 'patching') a
LEFT JOIN (FROM own WHERE intervention = 'patching') p USING (study, model, task, circuit)
ORDER BY study, a.position;

CREATE VIEW _every_result AS
SELECT r.run_id, r.study, m.* EXCLUDE (manifest, file, n_examples), s.* EXCLUDE (key)
FROM _stored_runs r JOIN _stored_manifests m USING (manifest) JOIN _sums s USING (key)
WHERE r.status IN ('finished', 'partial') AND s.n = m.n_examples;

CREATE VIEW _every_score AS
SELECT * FROM _scored('_every_result');

CREATE VIEW history AS
SELECT run_id, r.started_at, s.* EXCLUDE (run_id, position)
FROM _score_columns('_every_score') s JOIN _stored_runs r USING (run_id)
ORDER BY r.started_at, position;

CREATE VIEW circuits AS
SELECT study, model, task, circuit, kind, n_nodes, n_edges, n_nodes_listed, n_edges_listed, nodes, found
FROM _wanted WHERE role = 'circuit'
QUALIFY row_number() OVER (PARTITION BY study, model, task, circuit ORDER BY position) = 1
ORDER BY study, position;

CREATE VIEW prompts AS
SELECT DISTINCT study, model, task, example, clean, corrupt, correct, incorrect, columns
FROM (SELECT DISTINCT study, model, task, prompts FROM _wanted) JOIN _stored_prompts USING (prompts)
ORDER BY study, model, task, example;

CREATE VIEW failures AS
SELECT run_id, study, unnest(failures, recursive := true) FROM _latest
UNION ALL
SELECT DISTINCT run_id, study, model, task, circuit, intervention,
    'values are missing from the store; running the study again computes them'
FROM _wanted w LEFT JOIN _sums s USING (key)
WHERE s.n IS DISTINCT FROM w.n_wanted
UNION ALL
SELECT run_id, study, NULL, NULL, NULL, NULL,
    'the list of its results is missing from the store; running the study again restores it'
FROM _latest ANTI JOIN _stored_manifests USING (manifest);

-- F within each value of a column of the task: FROM scores_by('template').
CREATE MACRO scores_by(column_name) AS TABLE
WITH sums AS (
    SELECT study, model, task, circuit, intervention, position, lower_is_better, degenerate_below,
        p.columns[regexp_replace(lower(trim(column_name)), '[\s-]+', '_', 'g')] AS value,
        count(*) AS n, sum(y_clean) AS clean_sum, sum(y_corrupt) AS corrupt_sum, sum(y_circuit) AS circuit_sum,
        sum(y_circuit - y_corrupt) AS a, sum(y_clean - y_corrupt) AS b, sum(pow(y_circuit - y_corrupt, 2)) AS aa,
        sum((y_circuit - y_corrupt) * (y_clean - y_corrupt)) AS ab, sum(pow(y_clean - y_corrupt, 2)) AS bb
    FROM _values JOIN _stored_prompts p USING (prompts, example)
    WHERE role = 'circuit'
    GROUP BY ALL
)
SELECT study, model, task, circuit, intervention,
    if(count(value) OVER () = 0, error('no task has a column ' || column_name), value) AS value,
    n_examples, y_clean, y_corrupt, y_circuit, faithfulness, ci_low, ci_high, status, band, recovered
FROM _scored('sums')
ORDER BY study, position, try_cast(value AS DOUBLE), value;
