-- The views of a study's own circuits.
-- A macro that names a view is bound as it is created, which reads files. One that takes it as `_of` is not.

CREATE VIEW examples AS
SELECT study, model, task, circuit, intervention, example, y_clean, y_corrupt, y_circuit
FROM _values WHERE role = 'circuit'
ORDER BY study, ordinal, example;

-- Under an ablation, the tag `empty` is the empty circuit's key. Under the others, it is one of the baselines.
-- The tag `background` is the key of its background alone.
CREATE MACRO _score_columns(scored) AS TABLE
WITH wanted_roles AS MATERIALIZED (
    SELECT * EXCLUDE (nodes, edges, tags), tags['empty'] AS empty_key, tags['background'] AS background_key,
        coalesce(tags['n_background']::INTEGER, 0) AS n_background, tags['n_tokens']::DOUBLE AS n_tokens,
        coalesce(tags['level'], rtrim(kind, 's')) AS level
    FROM query_table(scored) WHERE role IN ('circuit', 'empty', 'background')
), backgrounds AS (
    SELECT run_id, key AS background_key, any_value(faithfulness) AS f_background
    FROM wanted_roles WHERE role = 'background' GROUP BY ALL
), empties AS (
    SELECT run_id, key AS empty_key, any_value(y_circuit) AS y_empty, any_value(faithfulness) AS f_empty
    FROM wanted_roles WHERE role = 'empty' GROUP BY ALL
)
SELECT study, model, task, circuit, intervention, n_examples, y_clean, y_corrupt, y_circuit, faithfulness,
    ci_low, ci_high, status, if(_is_splice(intervention), NULL, band) AS band, recovered,
    if(_is_splice(intervention), NULL, uncertain) AS uncertain, metric, mean_set, kind, n_nodes, n_edges,
    n_nodes_listed, n_edges_listed, found,
    CASE WHEN status IN ('ok', 'inverted') THEN
        CASE WHEN intervention IN ('patching', 'denoising') THEN 0 WHEN intervention = 'noising' THEN 1 ELSE f_empty END
    END AS empty_score,
    _above(y_circuit, if(intervention IN ('patching', 'denoising'), y_corrupt, y_empty), y_clean, status, degenerate_below)
        AS above_empty,
    n_background, CASE WHEN status IN ('ok', 'inverted') THEN f_background END AS background_score,
    level, n_tokens, run_id, ordinal
FROM wanted_roles LEFT JOIN empties USING (run_id, empty_key) LEFT JOIN backgrounds USING (run_id, background_key)
WHERE role = 'circuit';

CREATE VIEW scores AS
SELECT * EXCLUDE (run_id, ordinal) FROM _score_columns('_scores') ORDER BY study, ordinal;

-- Where patching leaves out pairs of unequal length, the ablation is scored again without them.
CREATE VIEW pillars AS
WITH own AS MATERIALIZED (
    SELECT run_id, ordinal, study, model, task, circuit, intervention, key, n_examples, faithfulness, band,
        uncertain, ci_low, lower_is_better, degenerate_below
    FROM _scores WHERE role = 'circuit'
), patched AS (FROM own WHERE intervention = 'patching'),
uneven AS MATERIALIZED (
    SELECT a.run_id, a.ordinal, a.key, p.key AS patching_key, a.lower_is_better, a.degenerate_below
    FROM own a JOIN patched p USING (run_id, model, task, circuit)
    WHERE _is_ablation(a.intervention) AND a.n_examples <> p.n_examples
), uneven_values AS MATERIALIZED (
    FROM _stored_results WHERE key IN (SELECT unnest([key, patching_key]) FROM uneven)
    QUALIFY file = min(file) OVER (PARTITION BY key, block)
), shared_examples AS (
    SELECT run_id, ordinal, lower_is_better, degenerate_below, a.y_clean, a.y_corrupt, a.y_circuit
    FROM uneven u JOIN uneven_values a ON a.key = u.key
    JOIN uneven_values p ON p.key = u.patching_key AND p.example = a.example
), ablated AS (
    FROM (FROM own WHERE _is_ablation(intervention)) ANTI JOIN uneven USING (run_id, ordinal)
    UNION ALL BY NAME
    SELECT s.*, study, model, task, circuit, intervention
    FROM _scored_by('shared_examples') s JOIN own USING (run_id, ordinal)
)
SELECT a.study, model, task, circuit, a.intervention,
    p.faithfulness AS patching_score, a.faithfulness AS ablation_score,
    _verdict(p.band, a.band) AS verdict,
    CASE WHEN verdict IS NOT NULL THEN p.uncertain OR a.uncertain END AS uncertain,
    p.n_examples AS n_patching, a.n_examples AS n_ablation,
    CASE WHEN verdict IS NOT NULL THEN isinf(p.ci_low) OR isinf(a.ci_low) END AS unbounded
FROM ablated a LEFT JOIN patched p USING (run_id, model, task, circuit)
ORDER BY a.study, a.ordinal;

-- The scores that are not clearly nearer the model's than the empty circuit's is, by the paired interval of
-- their difference. The margin is 0.02 of F or, for a band that praises, a tenth of the way to the model.
CREATE VIEW _like_empty AS
WITH own AS MATERIALIZED (SELECT * EXCLUDE (nodes, edges) FROM _scores WHERE role = 'circuit' AND band IS NOT NULL),
first_copies AS (FROM _stored_results SEMI JOIN _blocks USING (key, block, file)),
with_empty AS (
    SELECT run_id, ordinal, band, degenerate_below, c.y_circuit AS y_first, e.y_circuit AS y_second,
        c.y_clean, c.y_corrupt
    FROM own JOIN first_copies c USING (key)
    JOIN (FROM first_copies WHERE key IN (SELECT tags['empty'] FROM own)) e
        ON e.key = own.tags['empty'] AND e.example = c.example
), differences AS (
    SELECT run_id, ordinal, band, ci_low, ci_high, second_score AS empty_score FROM _differences('with_empty')
    UNION ALL SELECT run_id, ordinal, band, ci_low, ci_high, 0 FROM own WHERE intervention = 'patching'
), gains AS (
    SELECT run_id, ordinal, band,
        if(empty_score > 1, -ci_high, ci_low) AS least_gain, if(empty_score > 1, -ci_low, ci_high) AS most_gain,
        if(band = 'low', 0.02, greatest(0.02, 0.1 * abs(1 - empty_score))) AS margin
    FROM differences
)
SELECT run_id, ordinal, most_gain <= -margin AS below_empty
FROM gains WHERE least_gain < margin AND NOT (below_empty AND band = 'low');

CREATE VIEW history AS
SELECT run_id, r.started_at, s.* EXCLUDE (run_id, ordinal)
FROM _score_columns('_every_score') s JOIN _stored_runs r USING (run_id)
ORDER BY r.started_at, ordinal;

-- A circuit's first row lists its nodes and edges.
CREATE VIEW _circuits AS
FROM _wanted WHERE role = 'circuit'
QUALIFY row_number() OVER (PARTITION BY run_id, model, task, circuit ORDER BY nodes IS NULL, ordinal) = 1;

CREATE VIEW circuits AS
SELECT study, model, task, circuit, kind, n_nodes, n_edges, n_nodes_listed, n_edges_listed, nodes, found,
    coalesce(tags['n_background']::INTEGER, 0) AS n_background, string_split(tags['background_names'], ' ') AS background,
    coalesce(tags['level'], rtrim(kind, 's')) AS level, tags['n_tokens']::DOUBLE AS n_tokens
FROM _circuits ORDER BY study, ordinal;

CREATE VIEW _settings AS
SELECT study, unnest(settings, recursive := true) FROM _stored_latest;

CREATE VIEW prompts AS
SELECT DISTINCT study, model, task, example, clean, corrupt, correct, incorrect, columns
FROM (
    SELECT study, model, task, prompts FROM _wanted WHERE role = 'circuit'
    UNION SELECT study, model, task, prompts FROM _settings
) JOIN _stored_prompts USING (prompts)
ORDER BY study, model, task, example;

CREATE VIEW failures AS
SELECT run_id, study, unnest(failures, recursive := true) FROM _stored_latest
UNION ALL
SELECT DISTINCT run_id, study, model, task, circuit, intervention,
    'values are missing from the store; running the study again computes them'
FROM _wanted w LEFT JOIN _sums s USING (key)
WHERE key IS NOT NULL AND role <> 'empty' AND s.n IS DISTINCT FROM w.n_wanted;

-- F within each value of a column of the task: FROM scores_by('template').
CREATE MACRO scores_by(column_name, _of := '_values') AS TABLE
WITH by_value AS (
    SELECT study, model, task, circuit, intervention, ordinal, lower_is_better, degenerate_below,
        p.columns[regexp_replace(lower(trim(column_name)), '[\s-]+', '_', 'g')] AS value,
        y_clean, y_corrupt, y_circuit
    FROM query_table(_of) JOIN _stored_prompts p USING (prompts, example)
    WHERE role = 'circuit'
)
SELECT study, model, task, circuit, intervention,
    if(count(value) OVER () = 0, error('no task has a column ' || column_name), value) AS value,
    n_examples, y_clean, y_corrupt, y_circuit, faithfulness, ci_low, ci_high, status,
    if(_is_splice(intervention), NULL, band) AS band, recovered
FROM _scored_by('by_value')
ORDER BY study, ordinal, try_cast(value AS DOUBLE), value;

-- The score of every circuit that an analysis derives.
CREATE VIEW variants AS
SELECT study, model, task, circuit, intervention, role, variant, tags['share']::DOUBLE AS share, n_nodes, n_edges,
    n_examples, y_circuit, faithfulness, ci_low, ci_high, status, tags
FROM _scores WHERE role NOT IN ('circuit', 'empty', 'map')
ORDER BY study, ordinal;

-- Each example of each derived circuit in a role, beside the circuit's own value.
CREATE MACRO _beside_own(wanted_role, _of := '_values') AS TABLE
SELECT study, model, task, circuit, intervention, k.ordinal, k.variant, k.degenerate_below, example,
    k.y_circuit AS y_first, own.y_circuit AS y_second, own.y_clean, own.y_corrupt
FROM (FROM query_table(_of) WHERE role = wanted_role) k
JOIN (FROM query_table(_of) WHERE role = 'circuit') own USING (study, model, task, circuit, intervention, example);

-- What each derived circuit in a role changes, with a paired interval.
CREATE MACRO _changes(wanted_role, _of := '_values') AS TABLE
WITH role_pairs AS (SELECT * EXCLUDE (example) FROM _beside_own(wanted_role, _of))
SELECT study, model, task, circuit, intervention, variant AS node, n AS n_examples,
    second_score AS circuit_score, first_score AS faithfulness, ratio AS change, ci_low, ci_high
FROM _differences('role_pairs')
ORDER BY study, ordinal;
