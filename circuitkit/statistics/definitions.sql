-- F, its interval, status, band and verdict are defined here and nowhere else.

-- The 97.5% point of Student's t: tabulated, then by the Cornish-Fisher series (error under 1e-5).
CREATE MACRO _t975(df) AS CASE
    WHEN df < 1 THEN NULL
    WHEN df <= 10 THEN [12.706204736, 4.302652730, 3.182446305, 2.776445105, 2.570581836, 2.446911851,
                        2.364624252, 2.306004135, 2.262157163, 2.228138852][df::BIGINT]::DOUBLE
    ELSE 1.959963985 + (2.372271230 + (2.822498616 + (2.555849680 + 1.589534053 / df) / df) / df) / df
END;

-- Fieller's interval for sum(a) / sum(b), as [low, high], from the sums over m independent pairs (a, b).
-- It has every r for which a t test accepts that a - r b has mean 0, so its ends are a quadratic's roots.
-- Where the mean of b cannot be told from 0, no finite interval has the coverage, and the ends are infinite.
CREATE MACRO _fieller(m, t, a, b, aa, ab, bb) AS [
    if(q.lead > 0,
        [q.ratio + (side * sqrt(q.tilt * q.tilt + q.lead * q.spread) - q.tilt) / q.lead FOR side IN [-1, 1]],
        ['-inf'::DOUBLE, 'inf'::DOUBLE])
    FOR q IN [{
        ratio: a / b,
        lead: CASE WHEN m > 1 AND b <> 0 THEN b * b * (m - 1) / (m * t * t) - greatest(bb - b * b / m, 0) END,
        tilt: ab - a / b * bb,
        spread: greatest(aa - 2 * a / b * ab + pow(a / b, 2) * bb, 0)
    }]
][1];

-- Identical rows are one example with a weight. So sums of products are over the n_distinct examples, each
-- of which has the total of its copies, while n counts rows.

-- A task with no corrupt prompts has no gap to compare with `degenerate_below`, which is then NULL.
-- Its stored y_corrupt repeats y_clean.
CREATE MACRO _is_unpaired(degenerate_below) AS degenerate_below IS NULL;

-- Adds sum(a) / sum(b) and its 95% interval to rows of n, n_distinct, a, b, aa, ab and bb.
CREATE MACRO _with_ratio(sums) AS TABLE
WITH terms AS (
    SELECT *, NOT isfinite(aa + bb) AS broken, abs(b / n) < coalesce(degenerate_below, 0) OR b = 0 AS degenerate,
        _t975(n_distinct - 1) AS t_point
    FROM query_table(sums)
), bounded AS (
    SELECT *, CASE WHEN broken THEN NULL WHEN degenerate THEN ['-inf'::DOUBLE, 'inf'::DOUBLE]
        ELSE _fieller(n_distinct, t_point, a, b, aa, ab, bb) END AS ends
    FROM terms
)
SELECT * EXCLUDE (ends), CASE WHEN broken THEN NULL WHEN degenerate THEN 0.0 ELSE a / b END AS ratio,
    ends[1] AS ci_low, ends[2] AS ci_high
FROM bounded;

-- Scores from sums with a = y_circuit - y_corrupt, b = y_clean - y_corrupt, and w an example's number of rows.
-- The change is the ratio of d = y_circuit - y_clean to w. With no copies, its interval is the paired t interval.
-- `band_of_f` goes by F alone: `_judged` withholds it from a circuit that does no better than nothing.
CREATE MACRO _scored(sums) AS TABLE
WITH with_status AS (
    SELECT *,
        CASE WHEN broken THEN 'error' WHEN _is_unpaired(degenerate_below) THEN 'unpaired'
             WHEN degenerate THEN 'degenerate' WHEN isinf(ci_low) THEN 'noisy'
             WHEN (b < 0) <> lower_is_better THEN 'inverted' ELSE 'ok' END AS status,
        (intervention <> 'denoising')::INTEGER AS from_clean,
        a - from_clean * b AS d, aa - from_clean * (2 * ab - bb) AS dd, aw - from_clean * bw AS dw
    FROM _with_ratio(sums)
), with_change AS (
    SELECT *, CASE WHEN NOT broken THEN _fieller(n_distinct, t_point, d, n::DOUBLE, dd, dw, ww) END AS change_ends
    FROM with_status
)
SELECT * EXCLUDE (n, a, b, d, aa, ab, bb, dd, aw, bw, dw, ww, clean_sum, corrupt_sum, circuit_sum, ratio, broken,
        degenerate, t_point, from_clean, change_ends, n_both_correct, n_unlike_clean, n_unlike_corrupt, n_wrong, ci_low,
        ci_high),
    if(_is_unpaired(degenerate_below), NULL, ci_low) AS ci_low,
    if(_is_unpaired(degenerate_below), NULL, ci_high) AS ci_high,
    n::BIGINT AS n_examples,
    CASE WHEN isfinite(clean_sum) THEN clean_sum / n END AS y_clean,
    CASE WHEN isfinite(corrupt_sum) AND NOT _is_unpaired(degenerate_below) THEN corrupt_sum / n END AS y_corrupt,
    CASE WHEN isfinite(circuit_sum) THEN circuit_sum / n END AS y_circuit,
    if(_is_unpaired(degenerate_below), NULL, ratio) AS faithfulness,
    CASE WHEN NOT broken THEN d / n END AS change, change_ends[1] AS change_low, change_ends[2] AS change_high,
    CASE WHEN NOT broken AND _is_positive_if_correct(metric)
         THEN if(from_clean = 1, n_unlike_clean, n_unlike_corrupt)::BIGINT END AS n_flipped,
    CASE WHEN NOT broken AND _is_positive_if_correct(metric) AND intervention = 'noising'
         THEN n_wrong / n END AS interchange_accuracy,
    CASE WHEN status = 'ok' AND NOT _is_splice(intervention) THEN
        CASE WHEN ratio >= _strong() THEN 'strong' WHEN ratio >= _moderate() THEN 'moderate' ELSE 'low' END
    END AS band_of_f,
    CASE WHEN status = 'ok' THEN NULL
         WHEN status = 'error' THEN 'a value is not finite'
         WHEN status = 'unpaired' THEN 'the task has no corrupt prompts'
         WHEN status = 'inverted' THEN 'the corrupt prompts score better than the clean ones'
         WHEN status = 'noisy' AND n_distinct = 1
            THEN 'one pair gives no interval' || if(n > 1, ', however often it is repeated', '')
         WHEN _is_positive_if_correct(metric) AND n_both_correct >= 0.75 * n
            THEN 'the clean and corrupt prompts share an answer'
         WHEN status = 'degenerate' THEN 'the clean and corrupt prompts score the same'
         ELSE 'the clean and corrupt prompts differ by no more than noise'
    END AS why_not_ok,
    CASE WHEN NOT (broken OR lower_is_better) AND abs(clean_sum / n) > degenerate_below
         THEN circuit_sum / clean_sum END AS recovered
FROM with_change;

-- The same from rows of first_copy, y_clean, y_corrupt and y_circuit, grouped by their other columns.
CREATE MACRO _scored_by(examples) AS TABLE
WITH distinct_examples AS (
    SELECT * EXCLUDE (y_circuit), count(*) AS w, avg(y_circuit) AS y_circuit FROM query_table(examples) GROUP BY ALL
), totals AS (
    SELECT *, w * (y_circuit - y_corrupt) AS total_a, w * (y_clean - y_corrupt) AS total_b FROM distinct_examples
), example_sums AS (
    SELECT * EXCLUDE (first_copy, y_clean, y_corrupt, y_circuit, w, total_a, total_b),
        sum(w)::BIGINT AS n, count(*) AS n_distinct,
        sum(w * y_clean) AS clean_sum, sum(w * y_corrupt) AS corrupt_sum, sum(w * y_circuit) AS circuit_sum,
        sum(total_a) AS a, sum(total_b) AS b, sum(total_a * total_a) AS aa, sum(total_a * total_b) AS ab,
        sum(total_b * total_b) AS bb, sum(total_a * w) AS aw, sum(total_b * w) AS bw, sum(w * w)::DOUBLE AS ww,
        sum(w * (y_clean > 0 AND y_corrupt > 0)::INTEGER) AS n_both_correct,
        sum(w * ((y_circuit > 0) <> (y_clean > 0))::INTEGER) AS n_unlike_clean,
        sum(w * ((y_circuit > 0) <> (y_corrupt > 0))::INTEGER) AS n_unlike_corrupt,
        sum(w * (y_circuit <= 0)::INTEGER) AS n_wrong
    FROM totals GROUP BY ALL
)
FROM _scored('example_sums');

-- Paired differences in F, from rows with first_copy, y_first, y_second and the baselines of one example.
-- With no corrupt prompts there is no F, and the difference is in the metric's own units.
CREATE MACRO _differences(pairs) AS TABLE
WITH distinct_pairs AS (
    SELECT * EXCLUDE (y_first, y_second), count(*) AS w, sum(y_first - y_corrupt) AS first_total,
        sum(y_second - y_corrupt) AS second_total, sum(y_first - y_second) AS total_a,
        sum(if(_is_unpaired(degenerate_below), 1, y_clean - y_corrupt)) AS total_b
    FROM query_table(pairs) GROUP BY ALL
), sums AS (
    SELECT * EXCLUDE (first_copy, y_clean, y_corrupt, w, first_total, second_total, total_a, total_b),
        sum(w)::BIGINT AS n, count(*) AS n_distinct, sum(first_total) AS first_sum, sum(second_total) AS second_sum,
        sum(total_a) AS a, sum(total_b) AS b, sum(total_a * total_a) AS aa, sum(total_a * total_b) AS ab,
        sum(total_b * total_b) AS bb
    FROM distinct_pairs GROUP BY ALL
)
SELECT *,
    CASE WHEN broken OR _is_unpaired(degenerate_below) THEN NULL WHEN degenerate THEN 0.0
        ELSE first_sum / b END AS first_score,
    CASE WHEN broken OR _is_unpaired(degenerate_below) THEN NULL WHEN degenerate THEN 0.0
        ELSE second_sum / b END AS second_score
FROM _with_ratio('sums');

-- Paired differences between two Fs that have their own baselines, as on two models. Each row has one example's
-- y_circuit - y_corrupt (`kept`) and y_clean - y_corrupt (`gap`) on both sides. The interval is by the delta method,
-- and is unbounded if either gap cannot be told from 0.
CREATE MACRO _ratio_differences(pairs) AS TABLE
WITH distinct_pairs AS (
    SELECT * EXCLUDE (kept_a, kept_b), count(*) AS w, sum(gap_a) AS total_a, sum(gap_b) AS total_b,
        sum(kept_a) AS top_a, sum(kept_b) AS top_b
    FROM query_table(pairs) GROUP BY ALL
), gathered AS (
    SELECT * EXCLUDE (first_copy, gap_a, gap_b, w, total_a, total_b, top_a, top_b), sum(w)::BIGINT AS n, count(*) AS m,
        sum(total_a) AS a, sum(total_b) AS b, sum(total_a * total_a) AS aa, sum(total_b * total_b) AS bb,
        sum(top_a) / a AS f_a, sum(top_b) / b AS f_b, list([top_a, total_a, top_b, total_b]) AS terms
    FROM distinct_pairs GROUP BY ALL
), reaches AS (
    SELECT *, _t975(m - 1) AS t, isfinite(f_a + f_b) AND least(abs(a), abs(b)) / n >= degenerate_below AS has_both,
        m > 1 AND a * a * (m - 1) > t * t * (m * aa - a * a) AND b * b * (m - 1) > t * t * (m * bb - b * b) AS is_bounded,
        list_sum([pow((x[1] - f_a * x[2]) / a - (x[3] - f_b * x[4]) / b, 2) FOR x IN terms]) AS squares,
        CASE WHEN has_both AND is_bounded THEN t * sqrt(squares * m / (m - 1)) ELSE 'inf'::DOUBLE END AS reach
    FROM gathered
)
SELECT * EXCLUDE (terms), if(has_both, f_a, NULL) AS first_score, if(has_both, f_b, NULL) AS second_score,
    first_score - second_score AS difference, difference - reach AS ci_low, difference + reach AS ci_high
FROM reaches;

CREATE MACRO _has_f(status) AS status NOT IN ('error', 'degenerate', 'unpaired');

-- F on a scale where the empty circuit is 0.
CREATE MACRO _above(y_circuit, y_empty, y_clean, status, degenerate_below) AS
CASE WHEN _has_f(status) AND abs(y_clean - y_empty) > degenerate_below
     THEN (y_circuit - y_empty) / (y_clean - y_empty) END;

-- A floor is what a circuit must beat for its band to praise it: the empty circuit, or its background alone.
-- It must be nearer the model by a margin, which is a tenth of the way there and at least 0.02 of F.
-- `low` and `high` are the ends of the paired interval of its F less the floor's. This is NULL if it is.
CREATE MACRO _floor_margin(floor_score) AS greatest(0.02, 0.1 * abs(1 - floor_score));

CREATE MACRO _why_not_above(floor_name, floor_score, low, high) AS CASE
    WHEN if(floor_score > 1, -low, high) <= -_floor_margin(floor_score) THEN 'it does worse than ' || floor_name
    WHEN if(floor_score > 1, -high, low) < _floor_margin(floor_score) THEN 'it cannot be told from ' || floor_name
END;

-- Adds band, why_no_band and uncertain to scores that have `why_not_above_floor`, where a floor was run.
-- Under patching the empty circuit needs no run: its F is 0 on every example.
CREATE MACRO _judged(scored) AS TABLE
SELECT *,
    CASE WHEN status <> 'ok' THEN why_not_ok
         WHEN _is_splice(intervention) THEN 'bands are for a circuit that is kept, and ' || intervention || ' changes it'
         WHEN band_of_f = 'low' THEN NULL
         ELSE coalesce(if(intervention = 'patching', _why_not_above('the empty circuit', 0, ci_low, ci_high), NULL),
            why_not_above_floor)
    END AS why_no_band,
    CASE WHEN why_no_band IS NULL THEN band_of_f END AS band,
    CASE WHEN band IS NOT NULL
         THEN (ci_low < _strong() AND ci_high >= _strong()) OR (ci_low < _moderate() AND ci_high >= _moderate())
    END AS uncertain
FROM query_table(scored);

CREATE MACRO _verdict(patching_band, ablation_band, highest_ci_low) AS CASE
    WHEN patching_band IS NULL OR ablation_band IS NULL THEN NULL
    WHEN patching_band <> 'strong' THEN if(ablation_band = 'strong', 'fragile under patching', 'poor')
    WHEN ablation_band <> 'strong' THEN 'fragile under ablation'
    ELSE if(highest_ci_low > _overshoots(), 'overshoots', 'faithful')
END;
