"""Cutting the results that a store lacks into jobs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from circuitkit.circuits.needed import FEWEST_OVER_MLPS, positions_of_heads
from circuitkit.circuits.positions import Position
from circuitkit.circuits.sites import Site
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.steps import texts
from circuitkit.steps.ablate import Ablate
from circuitkit.steps.missing import MissingResults, Round, is_whole, stored_baselines
from circuitkit.steps.reuse import EarlierRows, ReusableResult
from circuitkit.steps.run import Run
from circuitkit.study.wanted import Candidate

# A job is large enough to make orchestration cheap, and small enough to compile and hold at once.
MAX_CIRCUITS, MAX_NODES, MAX_BLOCKS = 1000, 16_000, 16
# A parent's trials are a job of their own, which must pay for its replacement run.
FEWEST_TRIALS = 32


class JobGroup(NamedTuple):
    """What the results of one job have in common."""

    blocks: tuple[int, ...]  # that they lack
    inputs: tuple[int, ...]  # the earlier inputs on which some of their values are stored
    positions: frozenset[Position]  # which decide the rows that those serve
    parent: Candidate | None  # if they run as its trials
    are_sites: bool
    are_fine: bool
    are_over_mlps: bool  # whether they are heads at a few positions, which have a pass of their own


def jobs(run: Run, missing: Round) -> Iterator[Ablate]:
    """Circuits stay in order, since neighbours share work. Those whose inputs failed are left out."""
    for lacking in missing.lacking:
        setting, name = lacking.setting, lacking.intervention
        context, blocks = run.context(missing.model, setting.task), setting.blocks(name)
        if not lacking.results:
            yield Ablate(context, name, "", 0, circuits={}, blocks={}, baselines={}, means=None, reuse=[])
            continue
        baselines = stored_baselines(run, setting)
        means = setting.keys.means_file(setting.positional) if INTERVENTIONS[name].means else None
        if not baselines or (means and not run.has("cache/means", means)):
            continue
        constants = {
            r.key: setting.keys.constants_file(r.circuit, name)
            for r in lacking.results
            if INTERVENTIONS[name].trained
        }
        if not all(run.has("cache/means", file) for file in constants.values()):
            continue
        earlier = EarlierRows(run.folder, missing.stored or run.stored, setting)
        for likeness, alike in _by_likeness(run, lacking, earlier).items():
            for chosen, share in _shares(likeness.blocks, alike, run.n_workers):
                circuits = {sourced.result.key: sourced.result.circuit for sourced in share}
                rows = [example.row for number in chosen for example in blocks[number]]
                yield Ablate(
                    context,
                    name,
                    key=digest([*circuits], chosen),
                    size=len(circuits) * len(rows),
                    circuits=circuits,
                    blocks={number: blocks[number] for number in chosen},
                    baselines={row: (baselines[row]["y_clean"], baselines[row]["y_corrupt"]) for row in rows},
                    means=means,
                    reuse=list(earlier.reuse(share)),
                    parent=likeness.parent.circuit if likeness.parent else None,
                    constants={key: constants[key] for key in circuits if constants},
                    mean_set=setting.means.prompts if setting.means and means and likeness.are_fine else [],
                    texts={x.result.key: [*one.files] for x in share for one in texts.of_result(x.result)},
                    own_texts=[file for one in texts.of_baselines(setting)[:1] for file in one.files],
                )


def _by_likeness(
    run: Run, lacking: MissingResults, earlier: EarlierRows
) -> dict[JobGroup, list[ReusableResult]]:
    n_blocks = len(lacking.setting.blocks(lacking.intervention))
    n_trials = Counter(result.candidate for result in lacking.results if result.variant.trial)
    over_mlps = {result.key for result in lacking.results if positions_of_heads(result.circuit)}
    groups = defaultdict(list)
    for result in lacking.results:
        if is_whole(result, run.stored) or not texts.are_stored(run, texts.of_result(result)):
            continue  # only its texts were lacking, or they have failed
        sources, candidate = earlier.sources(result), result.candidate
        is_trial = (
            result.variant.trial
            and n_trials[candidate] >= FEWEST_TRIALS
            and not (candidate.circuit.places or candidate.circuit.is_fine)
        )
        likeness = JobGroup(
            blocks=run.stored.lacking(result.key, n_blocks),
            inputs=tuple(source.inputs for source in sources),
            positions=result.circuit.anchors if sources else frozenset(),
            parent=candidate if is_trial and not INTERVENTIONS[lacking.intervention].is_splice else None,
            are_sites=isinstance(result.circuit, Site),
            are_fine=result.circuit.is_fine,
            are_over_mlps=len(over_mlps) >= FEWEST_OVER_MLPS and result.key in over_mlps,
        )
        groups[likeness].append(ReusableResult(result, sources))
    return groups


def _shares(
    blocks: tuple[int, ...], alike: list[ReusableResult], n_workers: int
) -> Iterator[tuple[tuple[int, ...], list[ReusableResult]]]:
    """Cut the results into shares of about equal cost.

    Examples are split first, since each share of circuits prepares them again.
    """
    blocks_a_job = min(MAX_BLOCKS, math.ceil(len(blocks) / n_workers))
    workers_a_block = math.ceil(n_workers / math.ceil(len(blocks) / blocks_a_job))
    costs = [max(sourced.result.circuit.n_nodes, MAX_NODES / MAX_CIRCUITS) for sourced in alike]
    total = sum(costs)
    n_shares = math.ceil(total / MAX_NODES / workers_a_block) * workers_a_block
    shares = defaultdict(list)
    for sourced, cost, end in zip(alike, costs, accumulate(costs), strict=True):
        middle = end - cost / 2
        shares[int(middle / total * n_shares)].append(sourced)
    for start in range(0, len(blocks), blocks_a_job):
        for share in shares.values():
            yield blocks[start : start + blocks_a_job], share


def text_jobs(run: Run, missing: Round) -> Iterator[texts.Generate]:
    for lacking in missing.lacking:
        yield from texts.circuit_jobs(run, *lacking)
