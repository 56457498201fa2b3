"""Controls: the empty circuit, the full one, and random circuits of the same size."""

from collections.abc import Iterator

from circuitkit.analyses.analysis import Analysis, Subject, Variant
from circuitkit.circuits.circuit import empty, full

NO_GAIN = 0.05  # random circuits that raise F by less have done nothing


def _derive(subject: Subject) -> Iterator[Variant]:
    yield Variant("control", "empty", empty(subject.circuit.shape))
    yield Variant("control", "full", full(subject.circuit.shape))
    for number in range(subject.n_random):
        yield Variant("control", f"random-{number}", subject.claim.control(subject.rng(number)))


_SQL = f"""
-- The p-value counts the circuit among the random ones, so it is never below 1 / (n_random + 1).
-- Under noising, a circuit does well by lowering F. A knockout or steering does well by changing the metric
-- much, either way. So does any splice with no F, and a kept circuit with no F by changing it little.
CREATE VIEW controls AS
WITH scored AS MATERIALIZED (FROM _scores),
expected AS (
    SELECT study, model, task, circuit, intervention, count(*) AS n_controls
    FROM _wanted WHERE role IN ('control', 'background') GROUP BY ALL
), gathered AS (
    SELECT study, model, task, circuit, intervention, own.ordinal, own.faithfulness, own.status,
        own.change, own.status = 'unpaired' OR (_is_splice(intervention)
            AND (intervention NOT IN ('noising', 'denoising') OR own.status NOT IN ('ok', 'inverted')))
            AS by_change,
        avg(c.change) FILTER (c.variant LIKE 'random-%') AS random_change,
        max(c.faithfulness) FILTER (c.variant = 'empty') AS empty_score,
        max(c.faithfulness) FILTER (c.variant = 'full') AS full_score,
        max(c.faithfulness) FILTER (c.role = 'background') AS background_score,
        coalesce(list(c.faithfulness ORDER BY c.ordinal) FILTER (c.variant LIKE 'random-%'), [])
            AS random_scores,
        count(*) FILTER (c.variant LIKE 'random-%' AND CASE
            WHEN by_change AND _is_splice(intervention) THEN abs(c.change) >= abs(own.change)
            WHEN by_change THEN abs(c.change) <= abs(own.change)
            WHEN intervention = 'noising' THEN c.faithfulness <= own.faithfulness
            ELSE c.faithfulness >= own.faithfulness END) AS n_as_good,
        count(c.change) AS n_scored
    FROM (FROM scored WHERE role = 'circuit') own
    JOIN (FROM scored WHERE role IN ('control', 'background')) c
        USING (study, model, task, circuit, intervention)
    GROUP BY ALL HAVING bool_or(c.role = 'control')
)
SELECT study, model, task, circuit, intervention, faithfulness, empty_score, full_score,
    len(random_scores) AS n_random, list_avg(random_scores) AS random_mean,
    list_min(random_scores) AS random_min, list_max(random_scores) AS random_max,
    CASE WHEN (_has_f(status) OR (by_change AND status <> 'error')) AND n_random > 0 AND n_scored = n_controls
         THEN (1 + n_as_good) / (1 + n_random) END AS p_value,
    random_scores, background_score,
    if(intervention = 'noising', -1, 1) * (random_mean - coalesce(background_score, empty_score)) < {NO_GAIN}
        AND NOT by_change AS at_empty,
    by_change, change, random_change
FROM gathered JOIN expected USING (study, model, task, circuit, intervention)
ORDER BY study, ordinal;
"""
_FINDINGS = "UNPIVOT controls ON p_value, random_mean INTO NAME detail VALUE score"

CONTROLS = Analysis("controls", 1, _derive, _SQL, findings=_FINDINGS)
