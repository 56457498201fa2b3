-- From files to runs and their results. Names that start with _ may change between releases.

CREATE VIEW runs AS
SELECT run_id, study, started_at,
    CASE WHEN status = 'running' AND (epoch(now()) - epoch(heartbeat) > 120
                                      OR list_contains(getvariable('died')::VARCHAR[], run_id))
         THEN 'killed' ELSE status END AS status,
    computed, cached, versions, device, finished_at, derived_computed, derived_cached,
    models, resolved, warnings, error, host
FROM _stored_runs
ORDER BY started_at;

-- Each study's latest finished run; or, after SET VARIABLE run_id = '...', that run.
CREATE VIEW _latest AS
SELECT * FROM _stored_runs
WHERE coalesce(run_id = getvariable('run_id'), status IN ('finished', 'partial'))
QUALIFY row_number() OVER (PARTITION BY study ORDER BY started_at DESC, run_id) = 1;

CREATE VIEW _wanted AS
SELECT r.run_id, r.study, m.* EXCLUDE (manifest, file, n_examples), m.n_examples AS n_wanted
FROM _latest r JOIN _stored_manifests m USING (manifest);

-- Two runs at once may store the same block of examples. The earliest file counts.
CREATE VIEW _blocks AS
SELECT key, block, file, count(*) AS n,
    sum(y_clean) AS clean_sum, sum(y_corrupt) AS corrupt_sum, sum(y_circuit) AS circuit_sum,
    sum((y_circuit - y_corrupt) * (y_circuit - y_corrupt)) AS aa,
    sum((y_circuit - y_corrupt) * (y_clean - y_corrupt)) AS ab,
    sum((y_clean - y_corrupt) * (y_clean - y_corrupt)) AS bb
FROM _stored_results
GROUP BY key, block, file
QUALIFY file = min(file) OVER (PARTITION BY key, block);

-- Summed in block order, so that the same rows give the same last digit in every query.
CREATE VIEW _sums AS
SELECT key, n, clean_sum, corrupt_sum, circuit_sum, aa, ab, bb,
    circuit_sum - corrupt_sum AS a, clean_sum - corrupt_sum AS b
FROM (
    SELECT key, sum(n)::BIGINT AS n, sum(COLUMNS('_sum$|^[ab]{2}$') ORDER BY block)
    FROM _blocks GROUP BY key
);

-- A result with blocks missing is no result: `failures` lists it.
CREATE VIEW _complete AS
SELECT * FROM _wanted JOIN _sums USING (key) WHERE n = n_wanted;

CREATE VIEW _scores AS
SELECT * FROM _scored('_complete');

CREATE VIEW _values AS
WITH first_copies AS (
    SELECT key, block, file, sum(n) OVER (PARTITION BY key) AS n_stored FROM _blocks
)
SELECT w.*, r.example, r.y_clean, r.y_corrupt, r.y_circuit
FROM _wanted w
JOIN first_copies f ON f.key = w.key AND f.n_stored = w.n_wanted
JOIN _stored_results r ON r.key = f.key AND r.block = f.block AND r.file = f.file;
