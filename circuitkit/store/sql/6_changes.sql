-- What changed between two runs of a study. Both must be among the shown runs.

-- A score's tags hash each of its inputs. A run of format 1 has none, so what it does record is compared.
CREATE MACRO _differs(a, b, cause, otherwise) AS if(coalesce(a[cause] <> b[cause], otherwise), cause, NULL);

-- The tag `defaults` names those that decide a score and were once otherwise. A run from that time lacks it.
CREATE MACRO _changed_defaults(a, b) AS CASE WHEN (a['defaults'] IS NULL) <> (b['defaults'] IS NULL)
    THEN 'changed default of ' || nullif(coalesce(a['defaults'], b['defaults']), '') END;

-- Where each run has one model, or one task, the two are paired whatever their names.
-- The interval is for a difference of two ratios on the same examples, by the delta method.
CREATE MACRO _diff(run_a, run_b, _of := '_scores') AS TABLE
WITH own AS MATERIALIZED (
    SELECT s.* EXCLUDE (nodes, edges), r.versions->>'engine' AS engine,
        [[m.revision, m.dtype, m.prepend_bos::VARCHAR] FOR m IN r.models IF m.model = s.model] AS weights
    FROM query_table(_of) s JOIN _stored_latest r USING (run_id) WHERE role = 'circuit'
), grids AS (
    SELECT max(n_models) > 1 AS models, max(n_tasks) > 1 AS tasks
    FROM (SELECT count(DISTINCT model) AS n_models, count(DISTINCT task) AS n_tasks FROM own GROUP BY run_id)
), placed AS (
    SELECT own.*, [if(models, model, ''), if(tasks, task, ''), circuit, intervention] AS place FROM own, grids
), changed AS MATERIALIZED (
    SELECT coalesce(b.model, a.model) AS model, coalesce(b.task, a.task) AS task,
        coalesce(b.circuit, a.circuit) AS circuit, coalesce(b.intervention, a.intervention) AS intervention,
        CASE WHEN a.key IS NULL THEN 'added' WHEN b.key IS NULL THEN 'removed' ELSE 'changed' END AS kind,
        CASE a.status WHEN 'degenerate' THEN NULL WHEN 'unpaired' THEN a.change ELSE a.faithfulness END AS before,
        CASE b.status WHEN 'degenerate' THEN NULL WHEN 'unpaired' THEN b.change ELSE b.faithfulness END AS after,
        if(coalesce(b.status, a.status) = 'unpaired', 'change in the metric', NULL) AS detail,
        _differs(a.tags, b.tags, 'prompts', a.prompts <> b.prompts) AS other_prompts,
        coalesce(nullif(concat_ws(', ',
            _changed_defaults(a.tags, b.tags),
            _differs(a.tags, b.tags, 'model', a.weights <> b.weights),
            _differs(a.tags, b.tags, 'template', false),
            coalesce(other_prompts, if(a.tags['circuit'] = b.tags['circuit']
                AND a.tags['positions'] <> b.tags['positions'], 'prompts', NULL)),
            _differs(a.tags, b.tags, 'metric', a.metric <> b.metric),
            _differs(a.tags, b.tags, 'circuit', (a.n_nodes, a.n_edges) <> (b.n_nodes, b.n_edges)),
            coalesce(_differs(a.tags, b.tags, 'mean', a.mean_set <> b.mean_set),
                if(other_prompts IS NULL AND a.tags['groups'] <> b.tags['groups'], 'mean', NULL)),
            if(a.degenerate_below <> b.degenerate_below, 'degenerate_below', NULL),
            if(a.engine <> b.engine, 'engine', NULL)), ''),
            _differs(a.tags, b.tags, 'tokens', false)) AS cause,
        isfinite(a.ci_low) AND isfinite(b.ci_low) AND other_prompts IS NULL AND a.n_examples = b.n_examples AS paired,
        a.key AS key_a, b.key AS key_b, a.y_clean - a.y_corrupt AS gap_a, b.y_clean - b.y_corrupt AS gap_b,
        a.n_examples, b.prompts, coalesce(b.ordinal, a.ordinal) AS ordinal
    FROM (FROM placed WHERE run_id = run_a) a FULL JOIN (FROM placed WHERE run_id = run_b) b USING (place)
    WHERE a.key IS NULL OR b.key IS NULL OR a.status <> b.status OR abs(a.faithfulness - b.faithfulness) > 1e-12
        OR (b.status = 'unpaired' AND abs(a.change - b.change) > 1e-12)
), valued AS MATERIALIZED (
    FROM _stored_results SEMI JOIN _blocks USING (key, block, file)
    WHERE key IN (SELECT unnest([key_a, key_b]) FROM changed WHERE paired)
), residuals AS (
    SELECT c.model, c.task, c.circuit, c.intervention, c.n_examples, count(*) AS n_copies, sum(
        (b.y_circuit - b.y_corrupt - after * (b.y_clean - b.y_corrupt)) / gap_b
        - (a.y_circuit - a.y_corrupt - before * (a.y_clean - a.y_corrupt)) / gap_a) AS residual
    FROM changed c JOIN valued a ON a.key = key_a JOIN valued b ON b.key = key_b AND b.example = a.example
    LEFT JOIN _copies copy ON copy.prompts = c.prompts AND copy.example = b.example
    WHERE paired
    GROUP BY c.model, c.task, c.circuit, c.intervention, c.n_examples, coalesce(first_copy, b.example), b.y_clean, b.y_corrupt
), reaches AS (
    SELECT model, task, circuit, intervention,
        _t975(count(*) - 1) * sqrt(count(*)) * stddev_samp(residual) / sum(n_copies) AS reach
    FROM residuals GROUP BY ALL HAVING sum(n_copies) = any_value(n_examples)
)
SELECT model, task, circuit, intervention, kind, before, after, after - before AS change,
    change - reach AS ci_low, change + reach AS ci_high, if(kind = 'changed', cause, NULL) AS cause, detail
FROM changed LEFT JOIN reaches USING (model, task, circuit, intervention)
ORDER BY kind = 'removed', ordinal;
