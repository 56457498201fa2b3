-- A run stores each finding of its audit as a row of its manifest. See `AuditRow` in audit/outcomes.py.

CREATE VIEW audit AS
SELECT study, model, task, circuit, intervention, role AS test, variant AS detail,
    tags['score']::DOUBLE AS score, tags['ci_low']::DOUBLE AS ci_low, tags['ci_high']::DOUBLE AS ci_high,
    tags['p_value']::DOUBLE AS p_value, tags['outcome'] AS outcome, tags['note'] AS note,
    tags['statistic']::DOUBLE AS statistic, tags['reference']::DOUBLE AS reference,
    tags['n_draws']::INTEGER AS n_draws, tags['n_wins']::INTEGER AS n_wins,
    tags['n_needed']::INTEGER AS n_needed, tags['needs'] AS needs,
    coalesce(tags['earlier_rules']::BOOLEAN, false) AS earlier_rules
FROM _wanted WHERE tags['outcome'] IS NOT NULL
ORDER BY study, ordinal;
