-- What gives a score its meaning: controls, knockouts, comparisons and curves.

-- The score of every control, knockout and curve point.
CREATE VIEW variants AS
SELECT study, model, task, circuit, intervention, role, variant, share, n_nodes, n_edges, n_examples,
    y_circuit, faithfulness, ci_low, ci_high, status
FROM _scores WHERE role <> 'circuit'
ORDER BY study, position;

-- The p-value counts the circuit among the random ones, so it is never below 1 / (n_random + 1).
CREATE VIEW controls AS
WITH scored AS MATERIALIZED (FROM _scores),
expected AS (
    SELECT study, model, task, circuit, intervention, count(*) AS n_controls
    FROM _wanted WHERE role = 'control' GROUP BY ALL
), gathered AS (
    SELECT study, model, task, circuit, intervention, own.position, own.faithfulness, own.status,
        max(c.faithfulness) FILTER (c.variant = 'empty') AS empty_score,
        max(c.faithfulness) FILTER (c.variant = 'full') AS full_score,
        coalesce(list(c.faithfulness ORDER BY c.position) FILTER (c.variant LIKE 'random-%'), []) AS random_scores,
        count(*) FILTER (c.variant LIKE 'random-%' AND c.faithfulness >= own.faithfulness) AS n_as_good,
        count(c.faithfulness) AS n_scored
    FROM (FROM scored WHERE role = 'circuit') own
    JOIN (FROM scored WHERE role = 'control') c USING (study, model, task, circuit, intervention)
    GROUP BY ALL
)
SELECT study, model, task, circuit, intervention, faithfulness, empty_score, full_score,
    len(random_scores) AS n_random, list_avg(random_scores) AS random_mean,
    list_min(random_scores) AS random_min, list_max(random_scores) AS random_max,
    CASE WHEN status IN ('ok', 'inverted') AND n_random > 0 AND n_scored = n_controls
         THEN (1 + n_as_good) / (1 + n_random) END AS p_value,
    random_scores
FROM gathered JOIN expected USING (study, model, task, circuit, intervention)
ORDER BY study, position;

-- Paired differences in F, from rows with y_first, y_second and the baselines of one example.
CREATE MACRO _differences(pairs) AS TABLE
WITH sums AS (
    SELECT * EXCLUDE (y_first, y_second, y_clean, y_corrupt), count(*) AS n,
        sum(y_first - y_corrupt) AS first_sum, sum(y_second - y_corrupt) AS second_sum,
        sum(y_first - y_second) AS a, sum(y_clean - y_corrupt) AS b, sum(pow(y_first - y_second, 2)) AS aa,
        sum((y_first - y_second) * (y_clean - y_corrupt)) AS ab, sum(pow(y_clean - y_corrupt, 2)) AS bb
    FROM query_table(pairs) GROUP BY ALL
)
SELECT *,
    CASE WHEN broken THEN NULL WHEN degenerate THEN 0.0 ELSE first_sum / b END AS first_score,
    CASE WHEN broken THEN NULL WHEN degenerate THEN 0.0 ELSE second_sum / b END AS second_score
FROM _with_ratio('sums');

CREATE VIEW _knockout_pairs AS
SELECT study, model, task, circuit, intervention, k.position, k.variant, k.degenerate_below,
    k.y_circuit AS y_first, own.y_circuit AS y_second, own.y_clean, own.y_corrupt
FROM (FROM _values WHERE role = 'knockout') k
JOIN (FROM _values WHERE role = 'circuit') own USING (study, model, task, circuit, intervention, example);

CREATE VIEW knockouts AS
SELECT study, model, task, circuit, intervention, variant AS node, n AS n_examples,
    second_score AS circuit_score, first_score AS faithfulness, ratio AS change, ci_low, ci_high
FROM _differences('_knockout_pairs')
ORDER BY study, position;

CREATE VIEW _circuit_pairs AS
SELECT study, model, task, intervention, a.circuit AS circuit_a, b.circuit AS circuit_b, a.degenerate_below,
    a.y_circuit AS y_first, b.y_circuit AS y_second, a.y_clean, a.y_corrupt
FROM (FROM _values WHERE role = 'circuit') a
JOIN (FROM _values WHERE role = 'circuit') b USING (study, model, task, intervention, example)
WHERE a.circuit <> b.circuit;

-- Every ordered pair, over the examples that both were scored on. Filter it: pairs grow as the square.
CREATE VIEW comparisons AS
SELECT study, model, task, intervention, circuit_a, circuit_b, n AS n_examples,
    first_score AS faithfulness_a, second_score AS faithfulness_b, ratio AS difference, ci_low, ci_high
FROM _differences('_circuit_pairs');

CREATE MACRO compare(first_circuit, second_circuit) AS TABLE
SELECT * FROM comparisons WHERE circuit_a = first_circuit AND circuit_b = second_circuit ORDER BY ALL;

-- `normalized` is F on the scale of the MIB benchmark, where the empty circuit is 0.
CREATE VIEW curves AS
WITH points AS MATERIALIZED (FROM _scores WHERE role = 'curve')
SELECT study, model, task, circuit, intervention, p.variant AS ranking, p.share,
    p.n_edges_listed AS n_selected, p.n_nodes, p.n_edges, p.faithfulness, p.ci_low, p.ci_high,
    CASE WHEN p.status IN ('ok', 'inverted') AND abs(p.y_clean - e.y_circuit) > p.degenerate_below
         THEN (p.y_circuit - e.y_circuit) / (p.y_clean - e.y_circuit) END AS normalized
FROM (FROM points WHERE variant <> 'empty') p
JOIN (FROM points WHERE variant = 'empty') e USING (study, model, task, circuit, intervention)
ORDER BY study, p.position;

-- Trapezoids over the ten shares, on a linear axis. An area with a point missing is NULL.
CREATE VIEW areas AS
WITH heights AS (
    SELECT *, if(ranking = 'signed', normalized, abs(1 - normalized)) AS height FROM curves
), strips AS (
    SELECT *, (share - lag(share) OVER curve) * (height + lag(height) OVER curve) / 2 AS area
    FROM heights
    WINDOW curve AS (PARTITION BY study, model, task, circuit, intervention, ranking ORDER BY share)
)
SELECT study, model, task, circuit, intervention,
    if(count(area) FILTER (ranking = 'signed') = 9, sum(area) FILTER (ranking = 'signed'), NULL) AS cpr,
    if(count(area) FILTER (ranking = 'absolute') = 9, sum(area) FILTER (ranking = 'absolute'), NULL) AS cmd
FROM strips GROUP BY ALL ORDER BY ALL;
