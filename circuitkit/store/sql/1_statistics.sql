-- F, its interval, status, band and verdict are defined here and nowhere else.

-- The 97.5% point of Student's t: tabulated, then by the Cornish-Fisher series (error under 1e-5).
CREATE MACRO _t975(df) AS CASE
    WHEN df < 1 THEN NULL
    WHEN df <= 10 THEN [12.706204736, 4.302652730, 3.182446305, 2.776445105, 2.570581836, 2.446911851,
                        2.364624252, 2.306004135, 2.262157163, 2.228138852][df::BIGINT]::DOUBLE
    ELSE 1.959963985 + (2.372271230 + (2.822498616 + (2.555849680 + 1.589534053 / df) / df) / df) / df
END;

-- Adds mean(a) / mean(b) and Fieller's 95% interval to rows of paired sums: n, a, b, aa, ab, bb.
-- Where mean(b) cannot be told from 0, no finite interval has 95% coverage, and the bounds are infinite.
CREATE MACRO _with_ratio(sums) AS TABLE
WITH terms AS (
    SELECT *,
        NOT isfinite(aa + bb) AS broken,
        abs(b / n) < degenerate_below OR b = 0 AS degenerate,
        CASE WHEN broken THEN NULL WHEN degenerate THEN 0.0 ELSE a / b END AS ratio,
        pow(_t975(n - 1), 2) / (n * (n - 1.0)) AS scale
    FROM query_table(sums)
), quadratic AS (
    SELECT *,
        pow(b / n, 2) - scale * (bb - b * b / n) AS lead,
        scale * (ab - ratio * bb) AS tilt,
        scale * greatest(aa - 2 * ratio * ab + ratio * ratio * bb, 0) AS spread
    FROM terms
), roots AS (
    SELECT *, CASE WHEN lead > 0 AND NOT degenerate AND NOT broken
                   THEN sqrt(tilt * tilt + lead * spread) / lead END AS reach
    FROM quadratic
)
SELECT * EXCLUDE (scale, lead, tilt, spread, reach),
    CASE WHEN NOT broken THEN coalesce(ratio - tilt / lead - reach, '-inf'::DOUBLE) END AS ci_low,
    CASE WHEN NOT broken THEN coalesce(ratio - tilt / lead + reach, 'inf'::DOUBLE) END AS ci_high
FROM roots;

-- Scores from sums with a = y_circuit - y_corrupt and b = y_clean - y_corrupt, and those of the three y.
CREATE MACRO _scored(sums) AS TABLE
SELECT * EXCLUDE (n, a, b, aa, ab, bb, clean_sum, corrupt_sum, circuit_sum, ratio, broken, degenerate),
    n::BIGINT AS n_examples,
    CASE WHEN isfinite(clean_sum) THEN clean_sum / n END AS y_clean,
    CASE WHEN isfinite(corrupt_sum) THEN corrupt_sum / n END AS y_corrupt,
    CASE WHEN isfinite(circuit_sum) THEN circuit_sum / n END AS y_circuit,
    ratio AS faithfulness,
    CASE WHEN broken THEN 'error' WHEN degenerate THEN 'degenerate'
         WHEN (b < 0) <> lower_is_better THEN 'inverted' ELSE 'ok' END AS status,
    CASE WHEN broken OR degenerate THEN NULL
         WHEN ratio >= _strong() THEN 'strong' WHEN ratio >= _moderate() THEN 'moderate' ELSE 'low' END AS band,
    CASE WHEN NOT (broken OR lower_is_better) AND abs(clean_sum / n) > degenerate_below
         THEN circuit_sum / clean_sum END AS recovered,
    CASE WHEN NOT (broken OR degenerate) THEN ci_low < _strong() AND ci_high >= _strong() END AS uncertain
FROM _with_ratio(sums);

-- The same from rows of y_clean, y_corrupt and y_circuit, grouped by their other columns.
CREATE MACRO _scored_by(examples) AS TABLE
WITH example_sums AS (
    SELECT * EXCLUDE (y_clean, y_corrupt, y_circuit), count(*) AS n,
        sum(y_clean) AS clean_sum, sum(y_corrupt) AS corrupt_sum, sum(y_circuit) AS circuit_sum,
        sum(y_circuit - y_corrupt) AS a, sum(y_clean - y_corrupt) AS b, sum(pow(y_circuit - y_corrupt, 2)) AS aa,
        sum((y_circuit - y_corrupt) * (y_clean - y_corrupt)) AS ab, sum(pow(y_clean - y_corrupt, 2)) AS bb
    FROM query_table(examples) GROUP BY ALL
)
FROM _scored('example_sums');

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

-- F on a scale where the empty circuit is 0.
CREATE MACRO _above(y_circuit, y_empty, y_clean, status, degenerate_below) AS
CASE WHEN status IN ('ok', 'inverted') AND abs(y_clean - y_empty) > degenerate_below
     THEN (y_circuit - y_empty) / (y_clean - y_empty) END;

CREATE MACRO _verdict(patching_band, ablation_band) AS CASE
    WHEN patching_band IS NULL OR ablation_band IS NULL THEN NULL
    WHEN patching_band = 'strong' THEN if(ablation_band = 'strong', 'faithful', 'fragile under ablation')
    ELSE if(ablation_band = 'strong', 'fragile under patching', 'poor')
END;
