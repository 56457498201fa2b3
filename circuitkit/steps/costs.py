"""What a study's analyses and audit will cost, worked out with no weights."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy

from circuitkit.audit.sequential import FIRST_LOOK, LOOK
from circuitkit.audit.subject import Cost
from circuitkit.circuits.derived import random_edges
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.score_table import scores_in
from circuitkit.models.fitting import width_of_site
from circuitkit.steps.audit import Audit, audits_of
from circuitkit.steps.graphs import is_done
from circuitkit.steps.missing import RequestedResults, is_whole
from circuitkit.steps.run import Run
from circuitkit.study.discovery import Discovery
from circuitkit.study.wanted import Candidate, fit, wanted_results

ASSUMED = {"edges": 200, "nodes": 20}  # for a circuit whose size only discovery will tell


@dataclass
class Workload:
    """This runs from the fewest results to the most, since a test stops drawing once its outcome is
    settled.
    """

    n_cached: int = 0
    fewest: int = 0
    most: int = 0
    fewest_runs: int = 0  # of a circuit on a prompt
    most_runs: int = 0

    def add(self, cost: Cost, n_examples: int) -> None:
        n_examples = min(n_examples, cost.n_examples or n_examples)
        self.fewest, self.most = self.fewest + cost.fewest, self.most + cost.most
        self.fewest_runs += cost.fewest * (min(n_examples, FIRST_LOOK) if cost.stops_early else n_examples)
        self.most_runs += cost.most * n_examples


def work_by_role(run: Run, requested: RequestedResults) -> dict[str, Workload]:
    """`wants` has gone through the rounds that are cached. A result that two roles share counts once."""
    undone = [found for found in run.plan.discoveries_on(requested.model) if not is_done(run, found)]
    stand_ins = [candidate for discovery in undone for candidate in _stand_ins(run, discovery)]
    guessed = [result for candidate in stand_ins for result in wanted_results(run.study, candidate)]
    going = [audit for audit in requested.audits if audit.asked]
    estimated = {result.key for audit in going for result in audit.wanted}
    work, counted = defaultdict[str, Workload](Workload), set[str]()
    for result in [*requested.wanted, *guessed]:
        if not result.key or result.key in counted or result.variant.role == LOOK:
            continue
        counted.add(result.key)
        of_role = work[result.variant.role.split()[0]]  # a test's references count for it
        if is_whole(result, run.stored):
            of_role.n_cached += 1
            if result.key in estimated:  # a test's costs are for all of it
                of_role.add(Cost(-1, -1), result.setting.n_examples(result.intervention))
        elif result.key not in estimated:
            of_role.add(Cost(1, 1), result.setting.n_examples(result.intervention))
    _add_audits(work, [*going, *audits_of(run, stand_ins)])
    for of_role in work.values():
        of_role.fewest, of_role.fewest_runs = max(of_role.fewest, 0), max(of_role.fewest_runs, 0)
    return work


def _add_audits(work: dict[str, Workload], audits: Sequence[Audit]) -> None:
    for audit in (audit for audit in audits if audit.asked):
        of_test = work[audit.test.name]
        for cost in audit.test.costs(audit.subject):
            of_test.add(cost, audit.subject.n_examples)


def _stand_ins(run: Run, discovery: Discovery) -> Iterator[Candidate]:
    """Yield a random circuit for each that it will select, of that size."""
    assert discovery.scored_on
    catalog, entry, rng = discovery.catalog, discovery.entry, random.Random(0)
    if search := discovery.direction:
        site = search.site or "r0"
        rows = numpy.eye(search.rank, width_of_site(site, discovery.model.card))
        yield fit(discovery.scored_on, discovery.name, Graph(search.names_at(site), directions=rows))
        return
    shape, kind = catalog.shape, "nodes" if entry.finds_nodes else "edges"
    scores = scores_in(catalog, numpy.random.default_rng(0).random(len(catalog), numpy.float32))
    scored = entry.with_background(Graph(scores=scores, shape=shape, dictionaries=discovery.dictionaries))
    scored = discovery.model.fitted(scored)
    if not entry.picks:
        yield fit(discovery.scored_on, discovery.name, scored, curves=True)
    for name, (by, amount) in zip(discovery.names, entry.picks, strict=False):
        sizes = {"sparsity": round((1 - amount) * len(catalog)), kind: int(amount)}
        size = min(sizes.get(by, ASSUMED[kind]), len(scored.ranked()))
        if entry.finds_nodes:
            graph = scored.top_n(size)
        else:  # the best of random scores would mostly be pruned away
            graph = replace(scored, edges=random_edges(shape, min(size, shape.n_edges), rng).edge_names())
        yield fit(discovery.scored_on, name, graph)
