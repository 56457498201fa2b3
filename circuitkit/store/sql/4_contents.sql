-- What the model predicts, what discovery scored, and what each circuit is made of.

CREATE VIEW predictions AS
SELECT study, model, task, example, clean, correct, top_tokens[1] AS top_token, answer_rank, top_tokens,
    top_probabilities, y_clean, y_corrupt, metric
FROM _settings JOIN _stored_predictions USING (predictions) JOIN _stored_prompts USING (prompts, example)
QUALIFY row_number() OVER (PARTITION BY study, model, task, example ORDER BY predictions) = 1
ORDER BY study, model, task, example;

CREATE VIEW performance AS
SELECT study, model, task, metric, count(*) AS n_examples, avg(y_clean) AS y_clean, avg(y_corrupt) AS y_corrupt,
    avg((answer_rank = 1)::INTEGER) AS top_1, median(answer_rank) AS median_rank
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
SELECT DISTINCT study, model, n_layers, n_heads, d_model, parallel, mlps FROM _settings;

-- A node circuit has every edge from one of its nodes to a later one. A layer's heads are one stage, its MLP the next.
CREATE VIEW edges AS
WITH own AS MATERIALIZED (FROM _circuits),
staged AS (
    SELECT DISTINCT run_id, study, model, task, circuit, ordinal, node, parallel,
        CASE node WHEN 'input' THEN -1 WHEN 'logits' THEN 2 * n_layers
            ELSE 2 * regexp_extract(node, '[0-9]+')::INTEGER + starts_with(node, 'm')::INTEGER END AS stage
    FROM (
        SELECT *, unnest([split_part(name, '@', 1) FOR name IN nodes IF NOT regexp_matches(name, '^[\w-]+\.[nfe]')] || ['input', 'logits']) AS node
        FROM own JOIN _shapes USING (study, model) WHERE kind = 'nodes'
    )
), listed AS (
    SELECT run_id, study, model, task, circuit, ordinal, unnest(edges) AS edge FROM own
    UNION ALL
    SELECT run_id, study, model, task, circuit, ordinal,
        s.node || '->' || r.node || unnest(if(starts_with(r.node, 'a'), ['<q>', '<k>', '<v>'], ['']))
    FROM staged s JOIN staged r USING (run_id, study, model, task, circuit, ordinal)
    WHERE s.stage < r.stage - (r.parallel AND starts_with(r.node, 'm'))::INTEGER
), named AS (SELECT run_id, unnest(scored, recursive := true) FROM _stored_latest)
SELECT study, model, task, circuit, edge, split_part(edge, '->', 1) AS source,
    regexp_extract(edge, '->([^<@]+)', 1) AS target,
    nullif(regexp_extract(edge, '<(.)>', 1), '') AS input, score, nullif(split_part(edge, '@', 2), '') AS position
FROM listed l LEFT JOIN named n USING (run_id, model, task, circuit)
LEFT JOIN _stored_attributions a ON a.attributions = n.attributions AND lower(a.name) = l.edge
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
