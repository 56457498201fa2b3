-- From files to runs and their results. Names that start with _ may change between releases.
-- _stored_latest has the runs that the views show, and _stored_results and _stored_manifests their files.

CREATE VIEW runs AS
SELECT run_id, study, started_at,
    if(status = 'running' AND epoch(now()) - epoch(heartbeat) > 120, 'killed', status) AS status,
    computed, cached, versions, device, finished_at, derived_computed, derived_cached,
    models, resolved, warnings, error, host, examples_computed, values_computed, values_cached, coalesce(command, 'run') AS command, backend
FROM _stored_runs
ORDER BY started_at;

-- Manifests with their pointers followed. Format 1 has `position` for `ordinal`, and a column for a tag.
CREATE MACRO _listed(files) AS TABLE
WITH written AS (
    SELECT * EXCLUDE (position, share, file, content) REPLACE (
        coalesce(ordinal, position) AS ordinal, coalesce(tags, MAP {'share': share::VARCHAR}) AS tags)
    FROM query_table(files)
), pointers AS (
    SELECT manifest, source, ordinal - start AS shift, unnest(range(start, start + span)) AS target
    FROM written WHERE source IS NOT NULL
)
SELECT * EXCLUDE (source, start, span) FROM (
    FROM written WHERE source IS NULL
    UNION ALL
    SELECT w.* REPLACE (p.manifest AS manifest, (w.ordinal + p.shift)::INTEGER AS ordinal)
    FROM pointers p JOIN written w ON w.manifest = p.source AND w.ordinal = p.target
);

-- A row with no key states a fact in its tags, and has no values.
CREATE VIEW _wanted AS
SELECT r.run_id, r.study, m.* EXCLUDE (manifest, n_examples), m.n_examples AS n_wanted
FROM _stored_latest r JOIN _listed('_stored_manifests') m USING (manifest);

-- Two runs at once may store the same block of examples. The earliest file counts.
CREATE MACRO _blocks_of(results) AS TABLE
SELECT key, block, file, count(*) AS n,
    sum(y_clean) AS clean_sum, sum(y_corrupt) AS corrupt_sum, sum(y_circuit) AS circuit_sum,
    sum((y_circuit - y_corrupt) * (y_circuit - y_corrupt)) AS aa,
    sum((y_circuit - y_corrupt) * (y_clean - y_corrupt)) AS ab,
    sum((y_clean - y_corrupt) * (y_clean - y_corrupt)) AS bb,
    count_if(y_clean > 0 AND y_corrupt > 0) AS n_both_correct,
    count_if((y_circuit > 0) <> (y_clean > 0)) AS n_unlike_clean,
    count_if((y_circuit > 0) <> (y_corrupt > 0)) AS n_unlike_corrupt,
    count_if(y_circuit <= 0) AS n_wrong
FROM query_table(results)
GROUP BY key, block, file
QUALIFY file = min(file) OVER (PARTITION BY key, block);

-- Summed in block order, so that the same rows give the same last digit in every query.
CREATE MACRO _sums_of(blocks) AS TABLE
SELECT *, circuit_sum - corrupt_sum AS a, clean_sum - corrupt_sum AS b
FROM (
    SELECT key, sum(COLUMNS('^n$|^n_'))::BIGINT, sum(COLUMNS('_sum$|^[ab]{2}$') ORDER BY block)
    FROM query_table(blocks) GROUP BY key
);

-- The values of the results that `keyed` names, each block once.
CREATE MACRO _values_of(keyed, results) AS TABLE
WITH named AS NOT MATERIALIZED (FROM query_table(results) SEMI JOIN query_table(keyed) USING (key))
FROM named SEMI JOIN (SELECT key, block, min(file) AS file FROM named GROUP BY ALL) USING (key, block, file);

-- The rows whose prompts and answers another row has too. Those with equal baselines are one example.
CREATE MACRO _copies_of(wanted, _of := '_stored_repeating') AS TABLE
SELECT prompts, example, min(example) OVER same AS first_copy
FROM query_table(_of) SEMI JOIN query_table(wanted) USING (prompts)
WINDOW same AS (PARTITION BY prompts, trim(clean), trim(corrupt), trim(correct), trim(incorrect))
QUALIFY count(*) OVER same > 1;

-- Each wanted result with its sums. One with blocks missing is no result: `failures` lists it.
-- Only where rows are repeated do the sums of products have to be taken again, from the values.
CREATE MACRO _complete_of(wanted, sums, results) AS TABLE
WITH copies AS MATERIALIZED (FROM _copies_of(wanted)),
repeating AS MATERIALIZED (SELECT DISTINCT key, prompts FROM query_table(wanted) SEMI JOIN copies USING (prompts)),
totals AS (
    SELECT key, prompts, min(example) AS example, count(*)::DOUBLE AS w, sum(y_circuit - y_corrupt) AS a,
        sum(y_clean - y_corrupt) AS b
    FROM _values_of('repeating', results) JOIN repeating USING (key) LEFT JOIN copies USING (prompts, example)
    GROUP BY key, prompts, coalesce(first_copy, example), y_clean, y_corrupt
), again AS (
    SELECT key, prompts, count(*) AS n_distinct, sum(a * a ORDER BY example) AS aa, sum(a * b ORDER BY example) AS ab,
        sum(b * b ORDER BY example) AS bb, sum(a * w ORDER BY example) AS aw, sum(b * w ORDER BY example) AS bw,
        sum(w * w) AS ww
    FROM totals GROUP BY ALL
)
SELECT m.*, s.* EXCLUDE (key) REPLACE (coalesce(g.aa, s.aa) AS aa, coalesce(g.ab, s.ab) AS ab, coalesce(g.bb, s.bb) AS bb),
    coalesce(g.n_distinct, s.n) AS n_distinct, coalesce(g.aw, s.a) AS aw, coalesce(g.bw, s.b) AS bw,
    coalesce(g.ww, s.n) AS ww
FROM query_table(wanted) m JOIN query_table(sums) s ON s.key = m.key AND s.n = m.n_wanted
LEFT JOIN again g ON g.key = m.key AND g.prompts = m.prompts;

CREATE VIEW _blocks AS FROM _blocks_of('_stored_results');

CREATE VIEW _sums AS FROM _sums_of('_blocks');

CREATE VIEW _copies AS FROM _copies_of('_wanted');

CREATE VIEW _complete AS FROM _complete_of('_wanted', '_sums', '_stored_results');

CREATE VIEW _scores AS FROM _scored('_complete');

CREATE VIEW _values AS
WITH first_blocks AS (
    SELECT key, block, file, sum(n) OVER (PARTITION BY key) AS n_stored FROM _blocks
)
SELECT w.*, r.example, coalesce(c.first_copy, r.example) AS first_copy, r.y_clean, r.y_corrupt, r.y_circuit
FROM _wanted w
JOIN first_blocks f ON f.key = w.key AND f.n_stored = w.n_wanted
JOIN _stored_results r ON r.key = f.key AND r.block = f.block AND r.file = f.file
LEFT JOIN _copies c ON c.prompts = w.prompts AND c.example = r.example;

CREATE VIEW _every_block AS FROM _blocks_of('_stored_all_results');

CREATE VIEW _every_sum AS FROM _sums_of('_every_block');

CREATE VIEW _ever_wanted AS
SELECT r.run_id, r.study, m.* EXCLUDE (manifest, n_examples), m.n_examples AS n_wanted
FROM _stored_runs r JOIN _listed('_stored_all_manifests') m USING (manifest)
WHERE r.status IN ('finished', 'partial') AND m.role IN ('circuit', 'empty', 'background');

CREATE VIEW _every_result AS FROM _complete_of('_ever_wanted', '_every_sum', '_stored_all_results');

CREATE VIEW _every_score AS FROM _scored('_every_result');
