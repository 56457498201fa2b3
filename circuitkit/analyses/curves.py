"""Curves: a scored graph at ten sizes, and the two areas of the MIB benchmark (Mueller et al. 2025)."""

from collections.abc import Iterator
from dataclasses import dataclass

from circuitkit.analyses.analysis import Analysis, Subject, Variant
from circuitkit.circuits.background import numbered
from circuitkit.circuits.circuit import empty
from circuitkit.circuits.score_table import Ranked
from circuitkit.circuits.units import UnitSpace, grouped
from circuitkit.facts import Facts

THOUSANDTHS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


@dataclass(frozen=True)
class CurvePoint(Facts):
    share: float  # of the scored parts, that the circuit is selected from


def _derive(subject: Subject) -> Iterator[Variant]:
    graph, shape, background = subject.graph, subject.circuit.shape, subject.claim.background
    if not graph.scores:
        return
    yield Variant("curve", "empty", empty(shape))
    for ranking in ("signed", "absolute"):
        ranked = graph.ranked(absolute=ranking == "absolute")
        for share in THOUSANDTHS:
            size = len(ranked) * share // 1000
            if isinstance(ranked, Ranked):
                point = ranked.table.catalog.circuit(ranked.best(size), background)
            elif graph.scores_edges:
                point = background.beside_named_edges(ranked[:size])
            else:
                nodes, units = numbered(background.space or UnitSpace(shape), ranked[:size])
                point = background.beside_nodes(nodes, grouped(units))
            yield Variant("curve", ranking, point, CurvePoint(share / 1000), size)


_SQL = """
-- `normalized` is F on the scale of the MIB benchmark, where the empty circuit is 0.
CREATE VIEW curves AS
WITH points AS MATERIALIZED (FROM _scores WHERE role = 'curve')
SELECT study, model, task, circuit, intervention, p.variant AS ranking, p.tags['share']::DOUBLE AS share,
    p.n_edges_listed AS n_selected, p.n_nodes, p.n_edges, p.faithfulness, p.ci_low, p.ci_high,
    _above(p.y_circuit, e.y_circuit, p.y_clean, p.status, p.degenerate_below) AS normalized, p.status
FROM (FROM points WHERE variant <> 'empty') p
JOIN (FROM points WHERE variant = 'empty') e USING (study, model, task, circuit, intervention)
ORDER BY study, p.ordinal;

-- Trapezoids over the ten shares, on a linear axis, and on a logarithmic one that is also 1 wide.
-- An area with a point missing is NULL.
CREATE VIEW areas AS
WITH heights AS (
    SELECT *, if(ranking = 'signed', normalized, abs(1 - normalized)) AS height FROM curves
), strips AS (
    SELECT *, (share - lag(share) OVER curve) * (height + lag(height) OVER curve) / 2 AS area,
        log10(share / lag(share) OVER curve) / 3 * (height + lag(height) OVER curve) / 2 AS log_area
    FROM heights
    WINDOW curve AS (PARTITION BY study, model, task, circuit, intervention, ranking ORDER BY share)
)
SELECT study, model, task, circuit, intervention,
    if(count(area) FILTER (ranking = 'signed') = 9, sum(area) FILTER (ranking = 'signed'), NULL) AS cpr,
    if(count(area) FILTER (ranking = 'absolute') = 9, sum(area) FILTER (ranking = 'absolute'), NULL) AS cmd,
    if(cpr IS NULL, NULL, sum(log_area) FILTER (ranking = 'signed')) AS log_cpr,
    if(cmd IS NULL, NULL, sum(log_area) FILTER (ranking = 'absolute')) AS log_cmd,
    min(status) AS status
FROM strips GROUP BY ALL ORDER BY ALL;
"""
_FINDINGS = "UNPIVOT areas ON cpr, cmd INTO NAME detail VALUE score"

CURVES = Analysis("curves", 4, _derive, _SQL, on_scores=True, findings=_FINDINGS)
