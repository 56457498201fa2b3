-- The rules by which releases up to store format 3 judged an audit. They do not change. See audits.py.

CREATE MACRO _earlier_tests() AS ['necessity', 'completeness', 'minimality', 'equivalence', 'independence',
    'baselines', 'stability', 'robustness', 'generalization'];

WITH scored AS MATERIALIZED (SELECT * EXCLUDE (nodes, edges), _has_f(status) AS has_f FROM _scores),
valued AS MATERIALIZED (
    SELECT study, model, task, circuit, intervention, role, variant, ordinal, degenerate_below, example, y_clean, y_corrupt,
        y_circuit FROM _values
    WHERE role = 'circuit' OR role IN _earlier_tests()
), listed AS MATERIALIZED (SELECT study, model, task, circuit, intervention, role, variant, ordinal, key,
    tags FROM _wanted WHERE role IN _earlier_tests()),
facts AS (FROM listed WHERE key IS NULL),
own AS (FROM scored WHERE role = 'circuit'),
asked AS (
    SELECT study, model, task, circuit, intervention, role AS test,
        count(*) FILTER (l.key IS NOT NULL AND coalesce(s.status, 'error') = 'error') AS n_unscored
    FROM listed l LEFT JOIN scored s USING (study, model, task, circuit, intervention, role, ordinal) GROUP BY ALL
), tested AS (
    SELECT study, model, task, circuit, intervention, role AS test, variant AS detail, NULL::DOUBLE AS score, NULL::DOUBLE AS ci_low,
        NULL::DOUBLE AS ci_high, NULL::DOUBLE AS p_value, NULL::BOOLEAN AS passed, tags['why'] AS note,
            ordinal,
        true AS exempt
    FROM facts WHERE tags['why'] IS NOT NULL
    UNION ALL BY NAME SELECT 'necessity' AS test, * FROM (
WITH drawn AS (
    SELECT study, model, task, circuit, intervention, c.faithfulness AS score, c.ci_low, c.ci_high, count(*) AS n,
        avg(r.faithfulness) AS usual,
        (1 + count(*) FILTER (r.faithfulness <= c.faithfulness)) / (1 + count(*)) AS p_value
    FROM (FROM scored WHERE role = 'necessity' AND variant = 'complement') c
    JOIN (FROM scored WHERE role = 'necessity' AND variant <> 'complement') r USING (study, model, task, circuit, intervention) GROUP BY ALL
)
SELECT study, model, task, circuit, intervention, score, ci_low, ci_high, p_value, p_value <= 0.05 AS passed,
    format('Without it the model has F = {:.2f}; '
        || 'without {} random circuits of its size, {:.2f} on average.',
        score, n, usual) AS note
FROM drawn
)
UNION ALL BY NAME SELECT 'completeness' AS test, * FROM (
WITH group_pairs AS (
    SELECT study, model, task, circuit, intervention, c.variant, c.ordinal, c.degenerate_below, c.y_circuit AS y_first,
        example AS first_copy,
        m.y_circuit AS y_second,
        c.y_clean, c.y_corrupt
    FROM (FROM valued WHERE role = 'completeness') c
    JOIN (SELECT * REPLACE (variant[15:] AS variant) FROM valued
          WHERE role = 'completeness' AND starts_with(variant, 'model without '))
        m USING (study, model, task, circuit, intervention, variant, example)
), gaps AS (
    SELECT study, model, task, circuit, intervention, variant AS detail, ordinal, abs(ratio) AS score, score < 0.1 AS passed,
        greatest(0, d.ci_low, -d.ci_high) AS ci_low, greatest(d.ci_high, -d.ci_low) AS ci_high,
        format('F is {:.2f} for the circuit and {:.2f} for the model, a gap of {:.3g} in the metric.',
            first_score, second_score, abs(a / n))
        || if(variant LIKE 'random-%', ' Removed: ' || tags['nodes'] || '.', '') AS note
    FROM _differences('group_pairs') d JOIN listed USING (study, model, task, circuit, intervention, variant, ordinal)
)
FROM gaps UNION ALL
SELECT * REPLACE (NULL AS detail, format('The largest gap is at "{}": {}', detail, note) AS note) FROM
    gaps
QUALIFY row_number() OVER (PARTITION BY study, model, task, circuit, intervention ORDER BY score DESC, ordinal) = 1
)
UNION ALL BY NAME SELECT 'minimality' AS test, * FROM (
WITH removal_pairs AS (
    SELECT study, model, task, circuit, intervention, k.variant, k.ordinal, k.degenerate_below, k.y_circuit AS y_first,
        example AS first_copy,
        c.y_circuit AS y_second,
        c.y_clean, c.y_corrupt
    FROM (FROM valued WHERE role = 'minimality') k
    JOIN (FROM valued WHERE role = 'circuit') c USING (study, model, task, circuit, intervention, example)
), removals AS (SELECT *, abs(ratio) < 0.01 AS idle FROM _differences('removal_pairs'))
SELECT study, model, task, circuit, intervention, avg(idle::INTEGER) AS score, score = 0 AS passed,
    format('{} of its {} {} can each go with F changing by under 0.01.', count(*) FILTER (idle),
        count(*), if(bool_or(contains(variant, '->')), 'edges', 'nodes')) AS note
FROM removals GROUP BY study, model, task, circuit, intervention
UNION ALL BY NAME
SELECT study, model, task, circuit, intervention, variant AS detail, ordinal, ratio AS score, ci_low, ci_high, false AS passed,
    'The change in F without it.' AS note
FROM removals WHERE idle
)
UNION ALL BY NAME SELECT 'equivalence' AS test, * FROM (
WITH counted AS (
    SELECT study, model, task, circuit, intervention, count(*) AS total,
        count(*) FILTER (abs(v.y_circuit - v.y_clean) > 1e-05 * abs(own.y_clean - own.y_corrupt)) AS n,
        count(*) FILTER (v.y_circuit - v.y_clean > 1e-05 * abs(own.y_clean - own.y_corrupt)) AS k
    FROM (FROM valued WHERE role = 'circuit') v JOIN own USING (study, model, task, circuit, intervention)
    SEMI JOIN (FROM facts WHERE role = 'equivalence') USING (study, model, task, circuit, intervention) GROUP BY ALL
), tests AS (
    SELECT *, k / nullif(n, 0) AS score, 1.959963985 AS z,
        z * sqrt(k * (1 - score) + z * z / 4) AS reach,
        least(1, list_sum([
            exp(lgamma(n + 1) - lgamma(j + 1) - lgamma(n - j + 1) + j * ln(0.5 + 0.1) + (n - j) *
            ln(0.5 - 0.1))
            FOR j IN range(n + 1) IF abs(2 * j - n) >= abs(2 * k - n)])) AS p_value
    FROM counted
)
SELECT study, model, task, circuit, intervention, score, (k + z * z / 2 - reach) / (n + z * z) AS ci_low,
    (k + z * z / 2 + reach) / (n + z * z) AS ci_high, p_value, p_value > 0.05 AS passed,
    if(n = 0, 'It equals the model on every example.',
        format('Its value is above the model''s on {} of {} examples', k, n)
        || if(n < total, format(', leaving out {} ties.', total - n), '.')) AS note
FROM tests
)
UNION ALL BY NAME SELECT 'independence' AS test, * FROM (
WITH sides AS (
    SELECT study, model, task, circuit, intervention, count(*) AS n, list(y_circuit ORDER BY example) AS xs,
        list(y_clean ORDER BY example) AS ys,
        avg(y_circuit) AS x_mean, avg(y_clean) AS y_mean, sqrt(var_pop(y_circuit) * n) AS x_size,
        sqrt(var_pop(y_clean) * n) AS y_size,
        least(x_size, y_size) <= 1e-5 * sqrt(n) * abs(avg(y_clean - y_corrupt)) AS flat
    FROM valued WHERE role = 'independence' AND isfinite(y_circuit + y_clean) GROUP BY study, model, task, circuit, intervention
), units AS (
    SELECT study, model, task, circuit, intervention, n, [(x - x_mean) / x_size FOR x IN xs] AS x, [(y - y_mean) / y_size FOR y IN ys] AS y
    FROM sides WHERE NOT flat
), orders AS (
    SELECT n, list(i ORDER BY md5_number(draw || ' ' || i)) AS shuffled
    FROM (SELECT n, unnest(range(1, n + 1)) AS i FROM (SELECT DISTINCT n FROM units)),
        range(999) t(draw)
    GROUP BY n, draw
), tests AS (
    SELECT study, model, task, circuit, intervention, any_value(list_dot_product(x, y)) AS score,
        (1 + count(*) FILTER (abs(list_dot_product(list_select(x, shuffled), y)) >= abs(list_dot_product(x,
        y)) - 1e-12))
        / (1 + count(*)) AS p_value
    FROM units JOIN orders USING (n) GROUP BY study, model, task, circuit, intervention
)
SELECT study, model, task, circuit, intervention, score, p_value, p_value > 0.05 AS passed,
    format('Across examples, the model without it has a correlation of {:.2f} with the whole model.',
        score) AS note
FROM tests
UNION ALL BY NAME
SELECT study, model, task, circuit, intervention, true AS exempt, 'One side has the same value on every example, so nothing can track.' AS
    note
FROM sides WHERE flat
)
UNION ALL BY NAME SELECT 'baselines' AS test, * FROM (
WITH others AS (
    SELECT study, model, task, circuit, intervention, example, if(variant = 'weight norms', variant, '') AS other, avg(y_circuit) AS y_second
    FROM valued WHERE role = 'baselines' GROUP BY ALL
), baseline_pairs AS (
    SELECT study, model, task, circuit, intervention, other, degenerate_below, y_circuit AS y_first, y_second, y_clean, y_corrupt,
        example AS first_copy
    FROM others JOIN (FROM valued WHERE role = 'circuit') USING (study, model, task, circuit, intervention, example)
), ranks AS (
    SELECT study, model, task, circuit, intervention, '' AS other, count(*) AS n_random,
        (1 + count(*) FILTER (r.faithfulness >= own.faithfulness)) / (1 + count(*)) AS p_value
    FROM own JOIN (FROM scored WHERE role = 'baselines' AND variant LIKE 'random-%') r USING (study, model, task, circuit, intervention)
        GROUP BY ALL
)
SELECT study, model, task, circuit, intervention, nullif(other, '') AS detail, ratio AS score, ci_low, ci_high, p_value,
    coalesce(p_value <= 0.05, ci_low > 0) AS passed,
    format('It has F = {:.2f}, against {:.2f} for {}.', first_score, second_score,
        coalesce(n_random || ' random circuits of its size', 'the circuit of largest weight norms')) AS note
FROM _differences('baseline_pairs') LEFT JOIN ranks USING (study, model, task, circuit, intervention, other)
)
UNION ALL BY NAME SELECT 'stability' AS test, * FROM (
SELECT study, model, task, circuit, intervention, variant AS detail, ordinal, tags['score']::DOUBLE AS score,
    score >= 0.5 AS passed,
    if(variant IS NULL,
        format('Over {} resamples its circuits have a mean Jaccard index of {:.2f}, '
            || 'and its scores a Spearman correlation of {:.2f}.', tags['n'], score,
            tags['spearman']::DOUBLE),
        'The share of resamples that keep it. It is ' || if(tags['kept']::BOOLEAN, '', 'not ') ||
        'in the circuit.'
    ) AS note
FROM facts WHERE role = 'stability' AND tags['why'] IS NULL
)
UNION ALL BY NAME (
WITH shares AS (
    SELECT study, model, task, circuit, intervention, o.role AS test, o.variant AS detail, o.ordinal, NOT o.has_f OR NULL AS exempt,
        own.ci_low > 0 AND o.has_f AND isfinite(o.ci_low) AS clear,
        if(own.ci_low > 0 AND o.has_f, o.faithfulness / own.faithfulness, NULL) AS score,
        if(clear, sqrt(pow(o.ci_high - o.ci_low, 2) + pow(score * (own.ci_high - own.ci_low), 2))
            / (2 * own.faithfulness), NULL) AS reach,
        if(clear, score >= _strong(), NULL) AS passed,
        CASE WHEN NOT o.has_f THEN format('On {} the status is {}.', o.variant, o.status)
            ELSE format('F is {:.2f} on {}, against {:.2f} here.', o.faithfulness, o.variant, own.faithfulness)
            || CASE WHEN isinf(o.ci_low) THEN ' Those prompts do not show the behaviour.'
                    WHEN NOT clear THEN ' That cannot be told from 0, so there is no ratio.' ELSE '' END END AS note
    FROM own JOIN (FROM scored WHERE role IN ('robustness', 'generalization')) o USING (study, model, task, circuit, intervention)
), by_task AS (SELECT * EXCLUDE (reach, clear), score - reach AS ci_low, score + reach AS ci_high FROM shares)
FROM by_task
UNION ALL BY NAME (
    SELECT * REPLACE (NULL AS detail) FROM by_task
    QUALIFY row_number() OVER (
        PARTITION BY study, model, task, circuit, intervention, test ORDER BY passed IS NULL, score NULLS LAST, ordinal) = 1)
UNION ALL BY NAME
SELECT study, model, task, circuit, intervention, test, true AS exempt,
    format('No task under the study key `{}` could score this circuit.', test) AS note
FROM (SELECT *, role AS test FROM facts WHERE role IN ('robustness', 'generalization') AND variant IS NULL)
ANTI JOIN by_task USING (study, model, task, circuit, intervention, test)
)
), judged AS (
    SELECT t.*, own.ordinal AS place, isinf(own.ci_low) AS unbounded FROM tested t
    JOIN asked USING (study, model, task, circuit, intervention, test) JOIN own USING (study, model, task, circuit, intervention) WHERE own.has_f AND n_unscored
        = 0
    UNION ALL BY NAME
    SELECT study, model, task, circuit, intervention, test, true AS exempt, own.ordinal AS place, CASE
        WHEN own.status = 'degenerate' THEN 'The baselines are degenerate, so there is no F to test.'
        ELSE 'Some of its values are missing or not finite; see `failures`.' END AS note
    FROM asked LEFT JOIN own USING (study, model, task, circuit, intervention) WHERE own.has_f IS NOT TRUE OR n_unscored > 0
)
SELECT model, task, circuit, intervention, test, detail, score, if(isinf(ci_high), '-inf', ci_low) AS ci_low, ci_high, p_value,
    CASE WHEN exempt THEN 'not applicable' WHEN unbounded OR passed IS NULL THEN 'inconclusive'
         WHEN passed THEN 'pass' ELSE 'fail' END AS outcome,
    if(unbounded AND exempt IS NULL, 'These prompts do not show the behaviour. ', '') || note AS note
FROM judged
ORDER BY place, list_position(_earlier_tests(), test), detail IS NOT NULL, ordinal, detail;
