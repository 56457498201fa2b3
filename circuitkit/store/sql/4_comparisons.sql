-- One circuit against another.

-- Values can be paired only if the same means replaced the rest. Format 1 does not name its means.
CREATE VIEW _circuit_pairs AS
WITH own AS (
    SELECT *, if(mean_set IS NULL, '', coalesce(tags['mean'], prompts)) AS means FROM _values WHERE role = 'circuit'
)
SELECT study, model, task, intervention, a.circuit AS circuit_a, b.circuit AS circuit_b, a.degenerate_below,
    a.means = b.means AS alike, a.y_circuit AS y_first, b.y_circuit AS y_second, a.y_clean, a.y_corrupt
FROM own a JOIN own b USING (study, model, task, intervention, example)
WHERE a.circuit <> b.circuit;

-- Every ordered pair, over the examples that both were scored on. Filter it: pairs grow as the square.
CREATE VIEW comparisons AS
SELECT study, model, task, intervention, circuit_a, circuit_b, n AS n_examples,
    if(alike, first_score, NULL) AS faithfulness_a, if(alike, second_score, NULL) AS faithfulness_b,
    if(alike, ratio, NULL) AS difference, if(alike, ci_low, NULL) AS ci_low, if(alike, ci_high, NULL) AS ci_high,
    if(alike, NULL, 'their means are over other prompts; `held_out: true` scores all circuits alike') AS note
FROM _differences('_circuit_pairs');

CREATE MACRO compare(first_circuit, second_circuit) AS TABLE
SELECT * FROM comparisons WHERE circuit_a = first_circuit AND circuit_b = second_circuit ORDER BY ALL;
