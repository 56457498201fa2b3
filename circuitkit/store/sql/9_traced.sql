-- What is measured of a circuit that was read from an attribution graph.

CREATE VIEW _own_examples AS
SELECT DISTINCT study, model, task, circuit, tags['own_examples']::INTEGER[] AS own_examples
FROM _wanted WHERE role = 'circuit' AND tags['own_examples'] IS NOT NULL;

-- Its score on the graph's own prompt, and on all the others.
CREATE VIEW beyond_prompt AS
WITH by_side AS (
    SELECT study, model, task, circuit, intervention, ordinal, metric, lower_is_better, degenerate_below,
        list_contains(own_examples, example) AS is_own, first_copy, y_clean, y_corrupt, y_circuit
    FROM _values JOIN _own_examples USING (study, model, task, circuit) WHERE role = 'circuit'
)
SELECT study, model, task, circuit, intervention, is_own, n_examples, n_distinct, faithfulness, ci_low, ci_high,
    status, change, change_low, change_high
FROM _scored_by('by_side')
ORDER BY study, ordinal, is_own DESC;

-- The whole model, with only one supernode replaced or steered.
CREATE VIEW supernodes AS
SELECT study, model, task, circuit, intervention, variant AS supernode, tags['members']::JSON::VARCHAR[] AS nodes,
    n_examples, y_clean, y_circuit, change, change_low, change_high, faithfulness, ci_low, ci_high, status
FROM _scores WHERE role = 'supernode'
ORDER BY study, ordinal;

-- The whole model, with only one node replaced. `own_change` is on the graph's own prompt.
CREATE VIEW influences AS
SELECT study, model, task, circuit, intervention, variant AS node, any_value(tags['score'])::DOUBLE AS score,
    avg(y_circuit - if(intervention = 'denoising', y_corrupt, y_clean)) AS change,
    avg(y_circuit - if(intervention = 'denoising', y_corrupt, y_clean))
        FILTER (list_contains(own_examples, example)) AS own_change,
    any_value(tags['n_scored'])::INTEGER AS n_scored
FROM _values JOIN _own_examples USING (study, model, task, circuit) WHERE role = 'influence'
GROUP BY ALL ORDER BY study, min(ordinal);

-- Spearman's correlation of the scores with the sizes of those changes. Tied values share their mean rank.
-- The interval is by Fisher's transformation, with the variance of Fieller, Hartley and Pearson 1957.
CREATE VIEW influence_correlations AS
WITH sizes AS (
    SELECT * EXCLUDE (change, own_change), unnest([true, false]) AS is_own,
        unnest([abs(own_change), abs(change)]) AS size
    FROM influences
), ranks AS (
    SELECT *,
        rank() OVER (one ORDER BY score) - rank() OVER (one ORDER BY score DESC) AS by_score,
        rank() OVER (one ORDER BY size) - rank() OVER (one ORDER BY size DESC) AS by_size
    FROM sizes WHERE isfinite(size)
    WINDOW one AS (PARTITION BY study, model, task, circuit, intervention, is_own)
), correlated AS (
    SELECT study, model, task, circuit, intervention, is_own, count(*) AS n_nodes, any_value(n_scored) AS n_scored,
        nullif(corr(by_score, by_size), 'nan'::DOUBLE) AS correlation
    FROM ranks GROUP BY ALL
), reaching AS (
    SELECT *, CASE WHEN n_nodes > 3 THEN tanh(1.959963985 * sqrt(1.06 / (n_nodes - 3))) END AS reach FROM correlated
)
SELECT * EXCLUDE (reach), (correlation - reach) / (1 - correlation * reach) AS ci_low,
    (correlation + reach) / (1 + correlation * reach) AS ci_high
FROM reaching ORDER BY study, model, task, circuit, is_own DESC;
