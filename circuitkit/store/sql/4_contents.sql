-- What the model predicts, what discovery scored, and what each circuit is made of.

CREATE VIEW predictions AS
SELECT study, model, task, example, clean, correct, top_tokens[1] AS top_token, answer_rank, top_tokens,
    top_probabilities, y_clean, y_corrupt, metric
FROM _settings JOIN _stored_predictions USING (predictions) JOIN _stored_prompts USING (prompts, example)
QUALIFY row_number() OVER (PARTITION BY study, model, task, example ORDER BY predictions) = 1
ORDER BY study, model, task, example;

CREATE VIEW performance AS
SELECT study, model, task, metric, count(*) AS n_examples, avg(y_clean) AS y_clean, avg(y_corrupt) AS y_corrupt,
    avg((answer_rank = 1)::INTEGER) AS top_1, median(answer_rank) AS median_rank,
    min(example) AS first_example, max(example) AS last_example
FROM predictions GROUP BY ALL ORDER BY ALL;

-- Of the shown runs and, unless a run is named, of each study's latest `discover`.
CREATE VIEW attributions AS
WITH searches AS (
    SELECT run_id, study, scored FROM _stored_runs, _stored_pinned
    WHERE command = 'discover' AND status = 'finished' AND NOT pinned
    QUALIFY row_number() OVER (PARTITION BY study ORDER BY started_at DESC) = 1
), named AS (
    SELECT run_id, study, unnest(scored, recursive := true)
    FROM (SELECT run_id, study, scored FROM _stored_latest UNION ALL FROM searches)
)
SELECT study, model, task, circuit, name, score,
    row_number() OVER (PARTITION BY run_id, model, task, circuit ORDER BY abs(score) DESC, name) AS rank, run_id
FROM named JOIN _stored_attributions USING (attributions)
ORDER BY study, run_id, model, task, circuit, rank;

CREATE VIEW _shapes AS
SELECT DISTINCT study, model, n_layers, n_heads, d_model, parallel, mlps, irregular,
    coalesce(all_nodes, _n_nodes(n_layers, n_heads, mlps)) AS all_nodes,
    coalesce(all_edges, _n_edges(n_layers, n_heads, parallel, mlps)) AS all_edges
FROM _settings;

-- Each whole node of a node circuit. A layer's heads are one stage, and its MLP the next.
-- A node has an edge from every node whose stage is below its `reach`.
CREATE VIEW _staged_nodes AS
SELECT DISTINCT study, model, task, circuit, node,
    CASE node WHEN 'input' THEN -1 WHEN 'logits' THEN 2 * n_layers
        ELSE 2 * regexp_extract(node, '[0-9]+')::INTEGER + starts_with(node, 'm')::INTEGER END AS stage,
    stage - (parallel AND starts_with(node, 'm'))::INTEGER AS reach,
    if(starts_with(node, 'a') AND coalesce(irregular[stage // 2 + 1][2], 1) = 1, ['<q>', '<k>', '<v>'], ['']) AS inputs
FROM (
    SELECT *, unnest([split_part(name, '@', 1) FOR name IN nodes IF NOT regexp_matches(name, '^[\w-]+\.[nfesd]')] || ['input', 'logits']) AS node
    FROM _circuits JOIN _shapes USING (study, model) WHERE kind = 'nodes'
);

CREATE MACRO _source_of(edge) AS split_part(edge, '->', 1);
CREATE MACRO _target_of(edge) AS regexp_extract(edge, '->([^<@]+)', 1);

CREATE VIEW _listed_edges AS SELECT study, model, task, circuit, unnest(edges) AS edge FROM _circuits;

-- The edges of each circuit that have a score. A node circuit's others, which may be millions, are not spelled out.
CREATE VIEW _scored_edges AS
WITH scored AS MATERIALIZED (
    SELECT study, model, task, circuit, lower(name) AS edge, score
    FROM (SELECT study, unnest(scored, recursive := true) FROM _stored_latest)
    JOIN _stored_attributions USING (attributions) WHERE contains(name, '->')
), staged AS MATERIALIZED (FROM _staged_nodes)
FROM scored SEMI JOIN _listed_edges USING (study, model, task, circuit, edge)
UNION ALL
SELECT study, model, task, circuit, edge, score
FROM (SELECT *, _source_of(edge) AS source, _target_of(edge) AS target FROM scored WHERE NOT contains(edge, '@'))
SEMI JOIN (SELECT * RENAME (node AS source) FROM staged) USING (study, model, task, circuit, source)
SEMI JOIN (SELECT * RENAME (node AS target) FROM staged) USING (study, model, task, circuit, target);

CREATE VIEW edges AS
WITH staged AS MATERIALIZED (FROM _staged_nodes), listed AS (
    FROM _listed_edges
    UNION ALL
    SELECT study, model, task, circuit, s.node || '->' || r.node || unnest(r.inputs)
    FROM staged s JOIN staged r USING (study, model, task, circuit) WHERE s.stage < r.reach
)
SELECT study, model, task, circuit, edge, _source_of(edge) AS source, _target_of(edge) AS target,
    nullif(regexp_extract(edge, '<(.)>', 1), '') AS input, score, nullif(split_part(edge, '@', 2), '') AS position
FROM listed LEFT JOIN _scored_edges USING (study, model, task, circuit, edge)
JOIN (SELECT study, model, task, circuit, ordinal FROM _circuits) USING (study, model, task, circuit)
ORDER BY study, ordinal, abs(score) DESC, edge;

CREATE VIEW alerts AS
SELECT run_id, study, unnest(alerts, recursive := true) FROM _stored_runs ORDER BY started_at;

-- A mask's mean loss in the steps up to `step`, among those that opened from `smallest` to `largest` gates.
CREATE VIEW training AS
SELECT study, model, task, circuit, intervention, objective, point[1]::INTEGER AS step,
    point[2]::INTEGER AS smallest, point[3]::INTEGER AS largest, point[4] AS loss
FROM (
    SELECT *, tags['objective'] AS objective, unnest(tags['points']::DOUBLE[][]) AS point
    FROM _wanted WHERE role = 'training'
)
ORDER BY study, ordinal, smallest, step;
