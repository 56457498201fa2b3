"""The audit on claims whose truth is known, over many planted models. It prints the audit page's table."""

import argparse
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from benchmarks.measure import print_table
from benchmarks.planted import Planted, planted, prompts
from circuitkit.analyses.analysis import Variant
from circuitkit.audit import AUDIT
from circuitkit.audit.outcomes import Outcome
from circuitkit.audit.subject import Audited, OtherTask
from circuitkit.audit.values import Values
from circuitkit.circuits.claims import EdgeClaim, claim_of
from circuitkit.circuits.graph import Graph
from circuitkit.engine.heads import weight_norms
from circuitkit.engine.session import Session
from circuitkit.metrics.functions import logit_diff
from circuitkit.statistics import DEGENERATE_BELOW

N_EXAMPLES = 256
TESTS = [name for name in AUDIT if name not in ("stability", "generalization", "illusion")]
OTHER_TASKS = {"robustness": "reworded", "specificity": "unrelated"}
BEST = (Outcome.PASS, Outcome.NONE_FOUND)


class Case(NamedTuple):
    name: str
    model: Planted
    graph: Graph
    should_fail: list[str]


def cases(seed: int) -> Iterator[Case]:
    model, backed, rng = planted(seed), planted(seed, with_backup=True), random.Random(seed)
    shape = model.weights.shape
    idle = [name for name in shape.names(nodes=True) if name not in (*model.nodes, model.unrelated)]
    true_edges = claim_of(Graph(edges=model.edges).fit(shape, 0))
    assert isinstance(true_edges, EdgeClaim)
    walks = ([true_edges.name(edge) for edge in true_edges.new_path(rng)] for _ in count())
    idle_walks = (walk for walk in walks if not any(model.unrelated in edge for edge in walk))
    paths = [edge for walk in islice(idle_walks, 4) for edge in walk]
    yield Case("true", model, Graph(nodes=model.nodes), [])
    yield Case("true, as edges", model, Graph(edges=model.edges), [])
    yield Case("a head missing", model, Graph(nodes=model.nodes[:-1]), ["completeness", "equivalence"])
    yield Case("idle nodes added", model, Graph(nodes=model.nodes + rng.sample(idle, 3)), ["minimality"])
    yield Case("idle paths added", model, Graph(edges=model.edges + paths), ["minimality"])
    yield Case("with its backup", backed, Graph(nodes=[*backed.nodes, backed.backup]), [])
    yield Case("its backup left out", backed, Graph(nodes=backed.nodes), ["completeness"])
    yield Case("random", model, Graph(nodes=rng.sample(idle, 4)), TESTS)


class Scorer:
    """What a run's store does for the audit, in memory."""

    def __init__(self, model: Planted, seed: int) -> None:
        self.session = Session(model.weights, logit_diff)
        self.tasks = {task: prompts(task, N_EXAMPLES, seed) for task in ("main", *OTHER_TASKS.values())}
        self.baselines = {task: self.session.baselines(examples) for task, examples in self.tasks.items()}

    def __call__(self, variants: list[Variant]) -> list[Values]:
        alike, values = defaultdict(list), {}
        for number, variant in enumerate(variants):
            assert variant.circuit
            alike[variant.task or "main", variant.n_examples or N_EXAMPLES].append((number, variant.circuit))
        for (task, n), numbered in alike.items():
            clean, corrupt = self.baselines[task][:, :n]
            scored = self.session.score(self.tasks[task][:n], [circuit for _, circuit in numbered])
            for (number, _), row in zip(numbered, scored, strict=True):
                values[number] = Values.of(range(n), clean, corrupt, row)
        return [values[number] for number in range(len(variants))]


def outcomes(case: Case, seed: int) -> dict[str, Outcome]:
    scorer, found = Scorer(case.model, seed), {}
    claim, norms = claim_of(case.graph.fit(scorer.session.model.shape, 0)), weight_norms(scorer.session.model)
    for name in TESTS:
        others = {OTHER_TASKS[name]: OtherTask()} if name in OTHER_TASKS else {}
        subject = Audited(
            claim,
            case.graph,
            seed,
            0,
            N_EXAMPLES,
            "logit_diff",
            DEGENERATE_BELOW,
            other_tasks=others,
            norms=norms,
        )
        found[name] = AUDIT[name].findings(subject, scorer)[0].decision.outcome
    return found


def grade(case: Case, test: str, outcome: Outcome) -> str:
    if outcome is Outcome.INCONCLUSIVE:
        return "inconclusive"
    return "right" if outcome in ((Outcome.FAIL,) if test in case.should_fail else BEST) else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="default: 20")
    n_seeds, counts, cells = parser.parse_args().seeds, Counter[tuple[str, str, str]](), {}
    for seed in range(n_seeds):
        for case in cases(seed):
            for test, outcome in outcomes(case, seed).items():
                counts[case.name, test, grade(case, test, outcome)] += 1
    for case in cases(0):
        for test in TESTS:
            right, wrong = (counts[case.name, test, mark] for mark in ("right", "wrong"))
            truth = "fails" if test in case.should_fail else "holds"
            cells[case.name, test] = f"{truth} {right}" + f", **{wrong} wrong**" * bool(wrong)
    rows = ([case.name, *(cells[case.name, test] for test in TESTS)] for case in cases(0))
    print_table(f"The truth, and on how many of {n_seeds} models the audit says so", ["claim", *TESTS], rows)


if __name__ == "__main__":
    main()
