"""Knockouts: the circuit without each of its nodes, and the model without the circuit."""

from collections.abc import Iterator

from circuitkit.analyses.analysis import Analysis, Subject, Variant


def _derive(subject: Subject) -> Iterator[Variant]:
    claim = subject.claim
    for node in claim.leading(subject.graph.scores):
        yield Variant("knockout", claim.node_name(node), claim.without_nodes([node]), trial=True)
    yield Variant("knockout", "complement", claim.model_without(claim.parts))


_SQL = """
CREATE VIEW knockouts AS FROM _changes('knockout');

CREATE VIEW knockout_examples AS
SELECT study, model, task, circuit, intervention, variant AS node, example, y_clean,
    if(_is_unpaired(degenerate_below), NULL, y_corrupt) AS y_corrupt,
    y_second AS y_circuit, y_first AS y_knockout, y_first - y_second AS change
FROM _beside_own('knockout') ORDER BY study, ordinal, example;
"""
_FINDINGS = "SELECT *, node AS detail, change AS score FROM knockouts"

KNOCKOUTS = Analysis("knockouts", 2, _derive, _SQL, findings=_FINDINGS)
