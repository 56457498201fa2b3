"""Stability: whether discovery finds the same circuit on disjoint folds of its prompts."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy

from circuitkit.audit import intervals
from circuitkit.audit.outcomes import LEVEL, NOT_APPLICABLE, Decision, Estimate, Finding
from circuitkit.audit.subject import Audited, AuditTest, Rounds
from circuitkit.audit.values import Values
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.engine import Floats


def _run(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    yield []  # it needs no other circuit
    graphs, n_examples = subject.folds
    kept = [_names(graph) for graph in graphs]
    if len(graphs) < 2:
        why = (
            "It was found on one example."
            if graphs
            else "The study did not select it from scores that it found."
        )
        return [Finding(None, NOT_APPLICABLE, why)]
    if not any(kept):
        return [Finding(None, NOT_APPLICABLE, "Every fold gave the empty circuit.")]

    def in_examples(decision: Decision) -> Decision:
        """Restate what a decision needs in examples, from a number of folds of this size."""
        n_folds = decision.n_needed
        return decision._replace(n_needed=n_folds and math.ceil(n_folds * n_examples / len(graphs)))

    possible = (
        subject.graph.ranked() if isinstance(subject.graph.scores, ScoreTable) else subject.claim.possible
    )
    density = fmean(map(len, kept)) / len(possible)
    jaccard, chance = _jaccard(kept), density / (2 - density)
    note = (
        f"Over {len(graphs)} folds of {n_examples:,} examples, its circuits have a mean Jaccard index of "
        f"{jaccard.value:.2f}, where chance gives {chance:.2f}. Their scores have a Spearman correlation of "
        f"{(spearman := _spearman(graphs)):z.2f}."
    )
    decision = in_examples(jaccard.above((1 + chance) / 2)) if chance < 1 else NOT_APPLICABLE
    findings = [Finding(None, decision, note, jaccard, statistic=spearman, reference=chance)]
    counts, ours = Counter(name for names in kept for name in names), _names(subject.graph)
    names = sorted({*counts, *ours}, key=lambda name: (-counts[name], name))
    for name in names:
        share = intervals.share(counts[name], len(graphs), LEVEL / len(names))
        note = f"The share of folds that keep it. It is {'' if name in ours else 'not '}in the circuit."
        findings.append(Finding(name, in_examples(share.above(0.5)), note, share))
    return findings


def _names(graph: Graph) -> set[str]:
    return set(graph.edges if graph.edges is not None else graph.nodes or ())


def _jaccard(kept: Sequence[set[str]]) -> Estimate:
    """Return the mean over pairs, with the jackknife's interval: it leaves out each fold in turn."""
    n = len(kept)
    indices = {
        (a, b): len(kept[a] & kept[b]) / len(kept[a] | kept[b]) if kept[a] | kept[b] else 1.0
        for a, b in combinations(range(n), 2)
    }
    if n == 2:
        return intervals.around(indices[0, 1], math.inf, n)
    left_out = [fmean(index for pair, index in indices.items() if fold not in pair) for fold in range(n)]
    error = math.sqrt((n - 1) * float(numpy.var(left_out)))
    return intervals.around(fmean(indices.values()), intervals.t_point(n - 1, LEVEL) * error, n)


def _spearman(graphs: Sequence[Graph]) -> float:
    with numpy.errstate(invalid="ignore"):  # scores that are all equal have no correlation
        return fmean(float(numpy.corrcoef(a, b)[0, 1]) for a, b in combinations(map(_ranks, graphs), 2))


def _ranks(graph: Graph) -> Floats:
    """Equal scores share their mean rank."""
    scores = graph.scores.array if isinstance(graph.scores, ScoreTable) else list(graph.scores.values())
    _, where, counts = numpy.unique(scores, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[where]


STABILITY = AuditTest(
    "stability",
    7,
    "Is it found again on other prompts?",
    "is found again on other prompts",
    "the mean Jaccard index",
    _run,
    lambda _: [],
    needs=("folds",),
)
