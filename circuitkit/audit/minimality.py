"""Minimality: whether every part is needed. Nodes are tested as by Wang et al., and edges as by Shi et al."""

from collections.abc import Sequence
from functools import partial
from statistics import quantiles

from circuitkit.analyses.analysis import Variant
from circuitkit.audit import contest, intervals
from circuitkit.audit.completeness import groups_of
from circuitkit.audit.contest import QUANTILE
from circuitkit.audit.outcomes import (
    FAILED,
    LEVEL,
    NOT_APPLICABLE,
    PASSED,
    Decision,
    Finding,
    Outcome,
    all_of,
    any_of,
    by_count,
)
from circuitkit.audit.subject import Audited, AuditTest, Cost, Rounds
from circuitkit.audit.values import Values
from circuitkit.circuits.circuit import of_edges
from circuitkit.circuits.claims import EdgeClaim
from circuitkit.circuits.derived import without_edge

IDLE_BELOW = 0.01  # in F
ROUNDING = 1e-5  # in F
N_NAMED = 5


def _run(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    claim = subject.claim
    if not claim.parts:
        return [Finding(None, NOT_APPLICABLE, "The circuit is empty, so there is nothing to remove.")]
    if isinstance(claim, EdgeClaim):
        rests, names = [without_edge(claim.circuit, *x) for x in claim.parts], [*map(claim.name, claim.parts)]
    else:
        tried = claim.leading(subject.graph.scores)
        rests, names = [claim.without_nodes([node]) for node in tried], [*map(claim.node_name, tried)]
    alone = yield [Variant("minimality", name, x, trial=True) for name, x in zip(names, rests, strict=True)]
    if isinstance(claim, EdgeClaim):
        rows = yield from _of_edges(subject, claim, own, alone)
    else:
        rows = yield from _of_nodes(subject, own, dict(zip(tried, alone, strict=True)))
    n_small = sum(abs(own.mean(values.circuit - own.circuit)) < IDLE_BELOW * own.gap for values in alone)
    idle = [str(row.detail) for row in rows if row.decision == FAILED]
    n_needed = sum(row.decision == PASSED for row in rows)
    decision, which = all_of([row.decision for row in rows]), ""
    if len(rows) < len(claim.parts):
        which = f"{'best-scored' if subject.graph.scores else 'first'} (of {len(claim.parts):,}) "
        decision = Decision(Outcome.INCONCLUSIVE) if decision == PASSED else decision
    note = (
        f"Of its {len(rows):,} {which}{claim.circuit.kind}, {n_needed:,} are needed and {len(idle):,} can go"
    )
    note += f" ({' '.join(idle[:N_NAMED])}{' ...' * (len(idle) > N_NAMED)})." if idle else "."
    if n_open := sum(row.decision.outcome is Outcome.INCONCLUSIVE for row in rows):
        note += f" {n_open:,} are undecided."
    note += f" Removed alone, {n_small:,} change F by under {IDLE_BELOW}."
    return [Finding(None, decision, note, n_small / len(rows)), *rows]


def _of_nodes(subject: Audited, own: Values, alone: dict[int, Values]) -> Rounds[list[Finding]]:
    """A node is needed if it changes F, alone or once the rest of its group is gone."""
    claim, level = subject.claim, LEVEL / (2 * len(alone))
    changes = {n: values.gain_over(own.circuit, level) for n, values in alone.items()}
    named = groups_of(subject).values()
    groups = {node: sorted({n for group in named if node in group for n in group}) for node in alone}
    # Nodes in no group that do nothing alone may be each other's backups.
    quiet = [n for n in alone if not groups[n] and changes[n].size().above(IDLE_BELOW) != PASSED]
    groups = {node: group for node, group in (groups | dict.fromkeys(quiet, quiet)).items() if len(group) > 1}
    variants = []
    for node, group in groups.items():
        name, others = claim.node_name(node), [other for other in group if other != node]
        variants.append(Variant("minimality reference", f"the group of {name}", claim.without_nodes(group)))
        variants.append(Variant("minimality reference", f"the group but {name}", claim.without_nodes(others)))
    values = yield variants
    in_group = {
        node: without.gain_over(only.circuit, level)
        for node, without, only in zip(groups, values[::2], values[1::2], strict=True)
    }
    rows = []
    for node, change in changes.items():
        note, last = f"Without it F changes by {change.value:+z.3f}", in_group.get(node, change)
        if node in groups:
            note += f", and by {last.value:+z.3f} once the rest of its group is gone"
        decision = any_of([estimate.size().above(IDLE_BELOW) for estimate in (change, last)])
        rows.append(Finding(claim.node_name(node), decision, f"{note}.", change, statistic=abs(last.value)))
    return rows


def _of_edges(
    subject: Audited, claim: EdgeClaim, own: Values, alone: Sequence[Values]
) -> Rounds[list[Finding]]:
    """An edge is needed if removing it moves the values more than removing one of a random added path."""
    variants = []
    for number in range(contest.most_draws(subject)):
        rng = subject.rng(f"path {number}")
        if path := claim.new_path(rng):
            larger = of_edges(claim.shape, [*claim.circuit.edge_list(), *path]).at(claim.circuit.edge_places)
            cut = without_edge(larger, *rng.choice([edge for edge in path if not claim.circuit.has(edge)]))
            variants.append(Variant("minimality reference", f"with path {number}", larger))
            variants.append(Variant("minimality reference", f"with path {number}, cut", cut))
    values = yield variants
    references = [cut.distance(larger.circuit) for larger, cut in zip(values[::2], values[1::2], strict=True)]
    if len(references) < 2:
        return [Finding(claim.name(edge), NOT_APPLICABLE, "No path can be added.") for edge in claim.parts]
    rows, level, bar = [], LEVEL / len(alone), quantiles(references, n=10, method="inclusive")[-1]
    for edge, rest in zip(claim.parts, alone, strict=True):
        distance = rest.distance(own.circuit)
        n_wins = sum(distance > max(reference, (ROUNDING * own.gap) ** 2) for reference in references)
        finding = Finding(
            claim.name(edge),
            by_count(partial(_settled, level), n_wins, len(references), "draws"),
            f"Removing it moves the values more than removing {n_wins} of {len(references)} added edges.",
            rest.gain_over(own.circuit, level),
            p_value=intervals.at_most(n_wins, len(references), QUANTILE),
            statistic=distance,
            reference=bar,
            n_draws=len(references),
            n_wins=n_wins,
        )
        rows.append(finding)
    return rows


def _settled(level: float, n_wins: int, n_draws: int) -> Decision | None:
    if intervals.at_most(n_wins, n_draws, QUANTILE) <= level:
        return FAILED
    return PASSED if intervals.at_least(n_wins, n_draws, QUANTILE) <= level else None


def _costs(subject: Audited) -> list[Cost]:
    n_parts = len(subject.claim.parts)
    if subject.circuit.kind == "edges":
        return [Cost(count := n_parts + 2 * contest.most_draws(subject), count)]
    n_parts = len(subject.claim.leading(subject.graph.scores))
    return [Cost(n_parts, 2 * n_parts + len(subject.graph.groups) + 1)]


MINIMALITY = AuditTest(
    "minimality",
    3,
    "Does it need all of its parts?",
    "is minimal",
    "the share of its parts that do nothing alone",
    _run,
    _costs,
)
