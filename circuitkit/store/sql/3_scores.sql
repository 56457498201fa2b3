-- The views of a study's own circuits.
-- A macro that names a view is bound as it is created, which reads files. One that takes it as `_of` is not.

CREATE VIEW examples AS
SELECT study, model, task, circuit, intervention, example, y_clean,
    if(_is_unpaired(degenerate_below), NULL, y_corrupt) AS y_corrupt, y_circuit
FROM _values WHERE role = 'circuit'
ORDER BY study, ordinal, example;

-- A score's tags name its floors: the empty circuit under an ablation, and its background alone.
CREATE MACRO _floors(tags) AS list_filter(
    [{floor_name: 'its background alone', floor_key: tags['background']},
     {floor_name: 'the empty circuit', floor_key: tags['empty']}],
    lambda floor: floor.floor_key IS NOT NULL);

-- The circuits' own scores, with their bands.
CREATE MACRO _own_scores_of(scored, results) AS TABLE
WITH in_roles AS MATERIALIZED (
    -- The interval of a circuit that screening stopped is worked out in audit/sequential.py.
    SELECT * EXCLUDE (nodes, edges) REPLACE (coalesce(tags['stopped_low']::DOUBLE, ci_low) AS ci_low,
        coalesce(tags['stopped_high']::DOUBLE, ci_high) AS ci_high)
    FROM query_table(scored) WHERE role IN ('circuit', 'empty', 'background')
), floor_scores AS MATERIALIZED (
    SELECT run_id, key, any_value(COLUMNS('^(y_circuit|faithfulness|ci_low|ci_high)$'))
    FROM in_roles WHERE role <> 'circuit' GROUP BY ALL
), praised AS MATERIALIZED (
    -- The paired interval lies within that of the two scores' own ends, so most need no look at the values.
    SELECT DISTINCT s.key, prompts, tags['background'] AS background_key, degenerate_below, floor_name, floor_key
    FROM (
        SELECT *, unnest(_floors(tags), recursive := true)
        FROM in_roles WHERE role = 'circuit' AND band_of_f IN ('strong', 'moderate')
    ) s JOIN floor_scores f ON f.run_id = s.run_id AND f.key = floor_key
    WHERE _why_not_above(floor_name, f.faithfulness, s.ci_low - f.ci_high, s.ci_high - f.ci_low) IS NOT NULL
), numbered AS MATERIALIZED (SELECT *, row_number() OVER () AS pair FROM praised),
floor_keys AS (SELECT floor_key AS key FROM praised),
beside_floor AS (
    SELECT pair, degenerate_below, coalesce(first_copy, own.example) AS first_copy, own.y_circuit AS y_first,
        floor.y_circuit AS y_second, own.y_clean, own.y_corrupt
    FROM numbered p JOIN _values_of('praised', results) own ON own.key = p.key
    JOIN _values_of('floor_keys', results) floor ON floor.key = p.floor_key AND floor.example = own.example
    LEFT JOIN _copies_of('praised') c ON c.prompts = p.prompts AND c.example = own.example
), checked AS (
    SELECT key, prompts, background_key,
        arg_max(_why_not_above(floor_name, second_score, ci_low, ci_high), floor_name = 'the empty circuit')
            AS why_not_above_floor
    FROM _differences('beside_floor') JOIN numbered USING (pair) GROUP BY ALL
), with_floors AS (
    SELECT s.*, e.y_circuit AS y_empty, e.faithfulness AS f_empty, b.faithfulness AS f_background,
        checked.why_not_above_floor
    FROM (FROM in_roles WHERE role = 'circuit') s
    LEFT JOIN floor_scores e ON e.run_id = s.run_id AND e.key = s.tags['empty']
    LEFT JOIN floor_scores b ON b.run_id = s.run_id AND b.key = s.tags['background']
    LEFT JOIN checked ON checked.key = s.key AND checked.prompts IS NOT DISTINCT FROM s.prompts
        AND checked.background_key IS NOT DISTINCT FROM s.tags['background']
)
FROM _judged('with_floors');

CREATE VIEW _own_scores AS FROM _own_scores_of('_scores', '_stored_results');

CREATE VIEW _every_own_score AS FROM _own_scores_of('_every_score', '_stored_all_results');

-- A run that did not record a count has NULL for it.
CREATE MACRO _score_columns(own_scores) AS TABLE
SELECT study, model, task, circuit, intervention, n_examples, y_clean, y_corrupt, y_circuit, faithfulness,
    ci_low, ci_high, status, band, recovered, uncertain, metric, mean_set, kind, n_nodes, n_edges,
    n_nodes_listed, n_edges_listed, found,
    CASE WHEN _has_f(status) THEN
        CASE WHEN intervention IN ('patching', 'denoising') THEN if(metric = 'loss', NULL, 0)
             WHEN _is_splice(intervention) THEN 1 ELSE f_empty END
    END AS empty_score,
    _above(y_circuit, if(intervention IN ('patching', 'denoising'), y_corrupt, y_empty), y_clean, status, degenerate_below)
        AS above_empty,
    coalesce(tags['n_background']::INTEGER, 0) AS n_background,
    CASE WHEN _has_f(status) THEN f_background END AS background_score,
    coalesce(tags['level'], rtrim(kind, 's')) AS level, tags['n_tokens']::DOUBLE AS n_tokens,
    why_no_band, change, change_low, change_high, n_flipped, n_distinct, tags['n_aligned']::INTEGER AS n_aligned,
    tags['n_first_token']::INTEGER AS n_first_token, tags['n_left_out']::INTEGER AS n_left_out,
    interchange_accuracy, tags['screened'] AS screened, run_id, ordinal, tags
FROM query_table(own_scores);

CREATE VIEW scores AS
SELECT * EXCLUDE (run_id, ordinal, tags) FROM _score_columns('_own_scores') ORDER BY study, ordinal;

-- Where patching leaves out pairs of unequal length, the ablation is scored again without them.
CREATE VIEW pillars AS
WITH own AS MATERIALIZED (
    SELECT run_id, ordinal, study, model, task, circuit, intervention, key, prompts, metric, n_examples, faithfulness,
        status, band, why_no_band, uncertain, ci_low, why_not_above_floor, lower_is_better, degenerate_below
    FROM _own_scores
), patched AS (FROM own WHERE intervention = 'patching'),
uneven AS MATERIALIZED (
    SELECT a.*, p.key AS patching_key
    FROM own a JOIN patched p USING (run_id, model, task, circuit)
    WHERE _is_ablation(a.intervention) AND a.n_examples <> p.n_examples
), uneven_keys AS (SELECT unnest([key, patching_key]) AS key FROM uneven),
uneven_values AS MATERIALIZED (FROM _values_of('uneven_keys', '_stored_results')),
shared_examples AS (
    SELECT run_id, ordinal, study, model, task, circuit, intervention, metric, why_not_above_floor, lower_is_better,
        degenerate_below, coalesce(first_copy, a.example) AS first_copy, a.y_clean, a.y_corrupt, a.y_circuit
    FROM uneven u JOIN uneven_values a ON a.key = u.key
    JOIN uneven_values p ON p.key = u.patching_key AND p.example = a.example
    LEFT JOIN _copies c ON c.prompts = u.prompts AND c.example = a.example
), scored_again AS (FROM _scored_by('shared_examples')),
ablated AS (
    FROM (FROM own WHERE _is_ablation(intervention)) ANTI JOIN uneven USING (run_id, ordinal)
    UNION ALL BY NAME FROM _judged('scored_again')
)
SELECT a.study, model, task, circuit, a.intervention,
    p.faithfulness AS patching_score, a.faithfulness AS ablation_score,
    _verdict(p.band, a.band, greatest(p.ci_low, a.ci_low)) AS verdict,
    CASE WHEN verdict IS NOT NULL THEN p.uncertain OR a.uncertain END AS uncertain,
    p.n_examples AS n_patching, a.n_examples AS n_ablation,
    CASE WHEN p.status <> 'degenerate' THEN isinf(p.ci_low) OR isinf(a.ci_low) END AS unbounded,
    coalesce(p.why_no_band, a.why_no_band) AS why_no_band
FROM ablated a LEFT JOIN patched p USING (run_id, model, task, circuit)
ORDER BY a.study, a.ordinal;

CREATE VIEW history AS
SELECT run_id, r.started_at, s.* EXCLUDE (run_id, ordinal, tags)
FROM _score_columns('_every_own_score') s JOIN _stored_runs r USING (run_id)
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
WITH with_value AS MATERIALIZED (
    SELECT study, model, task, circuit, intervention, ordinal, metric, lower_is_better, degenerate_below,
        p.columns[regexp_replace(lower(trim(column_name)), '[\s-]+', '_', 'g')] AS value,
        first_copy, y_clean, y_corrupt, y_circuit, example, _floors(tags) AS floors
    FROM query_table(_of) JOIN _stored_prompts p USING (prompts, example)
    WHERE role = 'circuit'
), by_value AS (SELECT * EXCLUDE (example, floors) FROM with_value),
beside_floor AS (
    SELECT study, ordinal, value, floor_name, degenerate_below, first_copy, y_circuit AS y_first, y_second, y_clean,
        y_corrupt
    FROM (SELECT *, unnest(floors, recursive := true) FROM with_value) JOIN (
        SELECT DISTINCT key AS floor_key, example, y_circuit AS y_second
        FROM query_table(_of) WHERE role IN ('empty', 'background')
    ) USING (floor_key, example)
), checked AS (
    SELECT study, ordinal, value,
        arg_max(_why_not_above(floor_name, second_score, ci_low, ci_high), floor_name = 'the empty circuit')
            AS why_not_above_floor
    FROM _differences('beside_floor') GROUP BY ALL
), with_floors AS (
    SELECT s.*, why_not_above_floor FROM _scored_by('by_value') s
    LEFT JOIN checked c ON (c.study, c.ordinal) = (s.study, s.ordinal) AND c.value IS NOT DISTINCT FROM s.value
)
SELECT study, model, task, circuit, intervention,
    if(count(value) OVER () = 0, error('no task has a column ' || column_name), value) AS value,
    n_examples, y_clean, y_corrupt, y_circuit, faithfulness, ci_low, ci_high, status, band, recovered, why_no_band,
    change, change_low, change_high
FROM _judged('with_floors')
ORDER BY study, ordinal, try_cast(value AS DOUBLE), value;

-- The score of every circuit that an analysis derives.
CREATE VIEW variants AS
SELECT study, model, task, circuit, intervention, role, variant, tags['share']::DOUBLE AS share, n_nodes, n_edges,
    n_examples, y_circuit, faithfulness, ci_low, ci_high, status, tags, change, change_low, change_high,
    interchange_accuracy
FROM _scores WHERE role NOT IN ('circuit', 'empty', 'map', 'side_effects', 'look')
ORDER BY study, ordinal;

-- Each example of each derived circuit in a role, beside the circuit's own value.
CREATE MACRO _beside_own(wanted_role, _of := '_values') AS TABLE
SELECT study, model, task, circuit, intervention, k.ordinal, k.variant, k.degenerate_below, example, own.first_copy,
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
