"""Completeness (Wang et al. 2022): taking the same nodes from the circuit and the model costs the same."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from circuitkit.analyses.analysis import Variant
from circuitkit.audit.outcomes import (
    LEVEL,
    NONE_FOUND,
    NOT_APPLICABLE,
    PASSED,
    Estimate,
    Finding,
    all_of,
)
from circuitkit.audit.subject import Audited, AuditTest, Cost, Rounds, together
from circuitkit.audit.values import Values
from circuitkit.facts import Facts

LARGEST_GAP = 0.1  # in F
N_SUBSETS, N_STEPS, N_TRIED = 8, 10, 10


@dataclass(frozen=True)
class RemovedNames(Facts):
    nodes: str


class RemovedNodes(NamedTuple):
    """Some nodes, and the values without them."""

    nodes: list[int]
    circuit: Values
    model: Values

    def gap(self, level: float = LEVEL) -> Estimate:
        return self.circuit.gain_over(self.model.circuit, level).size()


def groups_of(subject: Audited) -> dict[str, list[int]]:
    """Return the claimed nodes of each of the circuit's `groups`."""
    claim = subject.claim
    numbered = {name: sorted(map(claim.node, nodes)) for name, nodes in subject.graph.groups.items()}
    return {name: [node for node in nodes if node in claim.places] for name, nodes in numbered.items()}


def _run(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    named = groups_of(subject)
    trials = _trials(subject, named)
    removals = dict(zip(trials, (yield from together(list(trials.values()))), strict=True))
    level = LEVEL / len(removals)
    rows = [_finding(subject, name, removal, level, name not in named) for name, removal in removals.items()]
    gaps = [removal.gap(level) for removal in removals.values()]
    largest = rows[gaps.index(max(gaps))]
    decision = all_of([row.decision for row in rows])
    note = f'The largest gap is at "{largest.detail}": {largest.note}'
    if decision == NONE_FOUND:
        note += f" None of {len(rows)} sets can have a gap over {max(gap.high for gap in gaps):.2f}."
        note += " Other sets were not measured."
    absent = (name for name, group in named.items() if not group)
    return [
        replace(largest, detail=None, decision=decision, note=note),
        *rows,
        *(Finding(name, NOT_APPLICABLE, "The circuit claims none of this group's nodes.") for name in absent),
    ]


def _trials(subject: Audited, named: dict[str, list[int]]) -> dict[str, Rounds[RemovedNodes]]:
    """Return the sets of nodes to remove, by name. A group keeps its name, also where that is one of ours."""
    nodes, ours = list(subject.claim.places), {"nothing removed": _remove(subject, "nothing removed", [])}
    for number in range(N_SUBSETS if nodes else 0):
        name, rng = f"random-{number}", subject.rng(f"subset {number}")
        ours[name] = _remove(subject, name, [node for node in nodes if rng.random() < 0.5])
    for number in range(subject.n_greedy_runs if nodes and subject.n_examples > 1 else 0):
        ours[f"greedy-{number}"] = _greedy(subject, f"greedy-{number}")
    groups = {name: _remove(subject, name, group) for name, group in named.items() if group}
    return groups | {name: trial for name, trial in ours.items() if name not in named}


def _pair(
    subject: Audited, name: str, nodes: Collection[int], n_examples: int | None = None
) -> list[Variant]:
    claim, role = subject.claim, "completeness search" if n_examples else "completeness"
    circuit, model = claim.without_nodes(nodes), claim.model_without_nodes(nodes)
    return [
        Variant(role, name, circuit, RemovedNames(_listed(subject, nodes)), n_examples=n_examples),
        Variant(role, f"model without {name}", model, n_examples=n_examples),
    ]


def _remove(subject: Audited, name: str, nodes: list[int]) -> Rounds[RemovedNodes]:
    circuit, model = yield _pair(subject, name, nodes)
    return RemovedNodes(nodes, circuit, model)


def _greedy(subject: Audited, name: str) -> Rounds[RemovedNodes]:
    """Each step adds the best of some sampled nodes, if the gap grows.

    It searches on some examples and is measured on the others, so that what it has fitted does not count.
    """
    rng, n_examples = subject.rng(name), _n_searched(subject)
    best = RemovedNodes([], *(yield _pair(subject, f"{name} start", [], n_examples)))
    for step in range(N_STEPS):
        left = [node for node in subject.claim.places if node not in best.nodes]
        tried = [sorted([*best.nodes, node]) for node in sorted(rng.sample(left, min(N_TRIED, len(left))))]
        pairs = [_pair(subject, f"{name} step {step}, try {n}", x, n_examples) for n, x in enumerate(tried)]
        values = yield [circuit for circuit, _ in pairs] + [model for _, model in pairs]
        removals = map(RemovedNodes, tried, values[: len(tried)], values[len(tried) :])
        before, best = best, max([best, *removals], key=_mean_difference)
        if best is before and len(left) <= N_TRIED:  # the next step would try the same
            break
    found = yield from _remove(subject, name, best.nodes)
    others = set(found.circuit.rows) - set(best.circuit.rows)
    return RemovedNodes(found.nodes, found.circuit.on(others), found.model.on(others))


def _mean_difference(removal: RemovedNodes) -> float:
    return abs(removal.circuit.mean(removal.circuit.circuit - removal.model.circuit))


def _n_searched(subject: Audited) -> int:
    return min(subject.n_search_examples, subject.n_examples // 2)


def _finding(subject: Audited, name: str, removal: RemovedNodes, level: float, list_nodes: bool) -> Finding:
    circuit, model, gap = removal.circuit, removal.model, removal.gap(level)
    note = (
        f"F is {circuit.faithfulness().value:z.2f} for the circuit and {model.faithfulness().value:z.2f} for "
        f"the model, a gap of {_mean_difference(removal):.3g} in the metric."
    )
    if list_nodes and removal.nodes:
        note += f" Removed: {_listed(subject, removal.nodes)}."
    decision = gap.below(LARGEST_GAP)
    return Finding(
        name,
        NONE_FOUND if decision == PASSED else decision,
        note,
        gap,
        statistic=circuit.mean(circuit.circuit),
        reference=model.mean(model.circuit),
    )


def _listed(subject: Audited, nodes: Collection[int]) -> str:
    return " ".join(subject.claim.node_name(node) for node in nodes)


def _costs(subject: Audited) -> list[Cost]:
    n_sets = len(subject.graph.groups) + 1 + N_SUBSETS + subject.n_greedy_runs
    a_step = 2 * min(N_TRIED, len(subject.claim.places)) * subject.n_greedy_runs
    return [
        Cost(2, 2 * n_sets),
        Cost(a_step, N_STEPS * a_step + 2 * subject.n_greedy_runs, _n_searched(subject)),
    ]


COMPLETENESS = AuditTest(
    "completeness",
    2,
    "Does it hold all that the model uses?",
    "is complete",
    "the largest gap in F between the circuit and the model",
    _run,
    _costs,
)
