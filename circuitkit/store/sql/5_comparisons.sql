-- One circuit against another.

-- Values can be paired only if the same means replaced the rest. Format 1 does not name its means.
CREATE VIEW _circuit_pairs AS
WITH own AS (
    SELECT *, if(mean_set IS NULL, '', coalesce(tags['mean'], prompts)) AS means FROM _values WHERE role = 'circuit'
)
SELECT study, model, task, intervention, a.circuit AS circuit_a, b.circuit AS circuit_b, a.degenerate_below,
    a.means = b.means AS alike, a.first_copy, a.y_circuit AS y_first, b.y_circuit AS y_second, a.y_clean, a.y_corrupt
FROM own a JOIN own b USING (study, model, task, intervention, example)
WHERE a.circuit <> b.circuit;

-- One circuit on each ordered pair of models, over the examples whose text is the same for both.
CREATE VIEW _model_comparisons AS
WITH several AS (SELECT study FROM _stored_latest WHERE len(models) > 1),
own AS MATERIALIZED (
    SELECT study, model, task, circuit, intervention, example, first_copy, degenerate_below, y_clean, y_corrupt,
        y_circuit, [clean, corrupt, correct, incorrect] AS texts
    FROM (FROM _values SEMI JOIN several USING (study) WHERE role = 'circuit')
    JOIN _stored_prompts USING (prompts, example)
), model_pairs AS (
    SELECT study, task, circuit, intervention, a.model AS model_a, b.model AS model_b, a.degenerate_below, a.first_copy,
        a.y_circuit - a.y_corrupt AS kept_a, a.y_clean - a.y_corrupt AS gap_a,
        b.y_circuit - b.y_corrupt AS kept_b, b.y_clean - b.y_corrupt AS gap_b
    FROM own a JOIN own b USING (study, task, circuit, intervention, example, texts) WHERE a.model <> b.model
), listed AS MATERIALIZED (
    SELECT study, model, task, circuit, intervention, ordinal FROM _wanted SEMI JOIN several USING (study)
    WHERE role = 'circuit'
), every_pair AS (
    SELECT study, task, circuit, intervention, a.model AS model_a, b.model AS model_b, a.ordinal AS place
    FROM listed a JOIN listed b USING (study, task, circuit, intervention) WHERE a.model <> b.model
)
SELECT study, model_a AS model, task, intervention, circuit AS circuit_a, circuit AS circuit_b,
    coalesce(n, 0) AS n_examples, first_score AS faithfulness_a, second_score AS faithfulness_b, difference, ci_low, ci_high,
    CASE WHEN n IS NULL THEN 'the two models were scored on no prompt in common'
         WHEN difference IS NULL THEN 'one of the two models has no F' END AS note,
    model_a, model_b, place
FROM every_pair LEFT JOIN _ratio_differences('model_pairs') USING (study, task, circuit, intervention, model_a, model_b);

-- Every ordered pair of circuits on one model, over the examples that both were scored on; and then each circuit
-- across models. Filter it: pairs grow as the square.
CREATE VIEW comparisons AS
SELECT study, model, task, intervention, circuit_a, circuit_b, n AS n_examples,
    if(alike, first_score, NULL) AS faithfulness_a, if(alike, second_score, NULL) AS faithfulness_b,
    if(alike, ratio, NULL) AS difference, if(alike, ci_low, NULL) AS ci_low, if(alike, ci_high, NULL) AS ci_high,
    if(alike, NULL, 'their means are over other prompts; `held_out: true` scores all circuits alike') AS note,
    model AS model_a, model AS model_b
FROM _differences('_circuit_pairs')
UNION ALL SELECT * EXCLUDE (place) FROM _model_comparisons;

CREATE MACRO compare(first_circuit, second_circuit, _of := 'comparisons') AS TABLE
SELECT * FROM query_table(_of) WHERE circuit_a = first_circuit AND circuit_b = second_circuit ORDER BY ALL;

-- Each edit against the circuit that it was made from, on the same rows.
CREATE VIEW edits AS
WITH own AS MATERIALIZED (FROM _values WHERE role = 'circuit'),
edit_pairs AS (
    SELECT study, model, task, intervention, e.circuit, e.ordinal, b.circuit AS base, e.degenerate_below, e.first_copy,
        e.y_circuit AS y_first, b.y_circuit AS y_second, e.y_clean, e.y_corrupt
    FROM own e JOIN own b USING (study, model, task, intervention, example) WHERE b.circuit = e.tags['base']
)
SELECT study, model, task, circuit, intervention, base, n AS n_examples, second_score AS base_score,
    first_score AS faithfulness, ratio AS difference, ci_low, ci_high
FROM _differences('edit_pairs') ORDER BY study, ordinal;

-- How much each ordered pair of circuits shares, beside the IoU of what two uniform draws of their sizes share.
CREATE MACRO _iou(shared, a, b) AS shared / nullif(a + b - shared, 0);

CREATE VIEW overlap AS
WITH listed AS MATERIALIZED (
    SELECT study, model, task, circuit, c.n_nodes, c.n_edges, ordinal,
        coalesce(tags['n_possible']::INTEGER, _shapes.all_nodes) AS all_nodes,
        list_distinct([split_part(node, '@', 1) FOR node IN nodes]) AS names,
        all_edges
    FROM _circuits c JOIN _shapes USING (study, model)
), kept AS MATERIALIZED (
    SELECT DISTINCT study, model, task, circuit, split_part(edge, '@', 1) AS edge, _source_of(edge) AS source,
        _target_of(edge) AS target
    FROM _listed_edges
), staged AS MATERIALIZED (FROM _staged_nodes),
-- Two node circuits share every edge among the nodes that they share. Those are counted by stage.
stages AS MATERIALIZED (
    SELECT study, model, task, a.circuit AS circuit_a, b.circuit AS circuit_b, a.stage, a.reach,
        count(*) AS n_sources, sum(len(a.inputs)) AS n_readers
    FROM staged a JOIN staged b USING (study, model, task, node) GROUP BY ALL
), edges_in_nodes AS MATERIALIZED (
    SELECT study, model, task, of_edges, circuit, count(*) AS n
    FROM (SELECT * RENAME (circuit AS of_edges) FROM kept)
    JOIN (SELECT * RENAME (node AS source) FROM staged) USING (study, model, task, source)
    SEMI JOIN (SELECT * RENAME (node AS target) FROM staged) USING (study, model, task, circuit, target)
    GROUP BY ALL
), shared AS (
    SELECT study, model, task, a.circuit AS circuit_a, b.circuit AS circuit_b, count(*) AS n
    FROM kept a JOIN kept b USING (study, model, task, edge) GROUP BY ALL
    UNION ALL FROM edges_in_nodes
    UNION ALL SELECT study, model, task, circuit, of_edges, n FROM edges_in_nodes
    UNION ALL SELECT study, model, task, circuit_a, circuit_b, sum(s.n_sources * r.n_readers)::BIGINT
    FROM stages s JOIN stages r USING (study, model, task, circuit_a, circuit_b) WHERE s.stage < r.reach GROUP BY ALL
), pairs AS (
    SELECT study, model, task, a.circuit AS circuit_a, b.circuit AS circuit_b, a.ordinal, b.ordinal AS second,
        _iou(len(list_intersect(a.names, b.names)), a.n_nodes, b.n_nodes) AS node_iou,
        _iou(a.n_nodes::DOUBLE * b.n_nodes / greatest(a.all_nodes, b.all_nodes), a.n_nodes, b.n_nodes) AS node_chance,
        _iou(a.n_edges::DOUBLE * b.n_edges / a.all_edges, a.n_edges, b.n_edges) AS edge_chance,
        a.n_edges AS a_edges, b.n_edges AS b_edges
    FROM listed a JOIN listed b USING (study, model, task) WHERE a.circuit <> b.circuit
)
SELECT study, model, task, circuit_a, circuit_b, node_iou, _iou(coalesce(n, 0), a_edges, b_edges) AS edge_iou,
    node_chance, edge_chance
FROM pairs LEFT JOIN shared USING (study, model, task, circuit_a, circuit_b)
ORDER BY study, ordinal, second;

-- Each mask's circuit against the one that it was to avoid, on the same rows. The counts are of its own kind.
CREATE VIEW alternatives AS
SELECT study, model, task, circuit, intervention, node AS avoided, n_examples, circuit_score AS faithfulness,
    c.faithfulness AS avoided_score, -change AS difference, -c.ci_high AS ci_low, -c.ci_low AS ci_high,
    tags['n_own']::INTEGER AS size, tags['n_avoided']::INTEGER AS avoided_size, tags['n_shared']::INTEGER AS n_shared,
    _iou(n_shared, size, avoided_size) AS iou
FROM _changes('avoided') c JOIN (FROM _wanted WHERE role = 'avoided') USING (study, model, task, circuit, intervention)
ORDER BY study, ordinal;
