"""The jobs that would supply what the store lacks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

from circuitkit.circuits.circuit import Circuit
from circuitkit.files import digest
from circuitkit.planning.discovery import Discovery
from circuitkit.planning.results import Wanted
from circuitkit.planning.setting import Setting
from circuitkit.stages.jobs import Baselines, Context, Job, MeanActivations, Scores, Search, Target
from circuitkit.store.results import Blocks

# A job is large enough to make orchestration cheap, and small enough to compile and hold at once.
MAX_CIRCUITS, MAX_NODES, MAX_BLOCKS = 1000, 16_000, 16
BASELINE_BLOCKS = 8


def lacking(result: Wanted, stored: Blocks) -> tuple[int, ...]:
    """The blocks of a result that are not stored."""
    have = stored.get(result.key, ())
    return tuple(n for n in range(len(result.candidate.setting.blocks(result.intervention))) if n not in have)


def finding_jobs(context: Context, found: Discovery) -> list[Job]:
    """The search, and then the jobs that need its scores."""
    entry, examples = found.entry, found.examples
    assert entry.discover
    return [
        Search(context, found.key, examples, entry.discover, found.steps, entry.finds_nodes),
        *(Target(context, found.target_key(f), examples, found.key, f, entry.greedy) for f in entry.target),
    ]


def baseline_jobs(context: Context, setting: Setting) -> list[Baselines]:
    blocks = setting.blocks("zero")
    starts = range(0, len(blocks), BASELINE_BLOCKS)
    return [
        Baselines(context, digest(setting.key, n), [*chain(*blocks[n : n + BASELINE_BLOCKS])]) for n in starts
    ]


def means_job(context: Context, setting: Setting) -> MeanActivations:
    assert setting.means
    return MeanActivations(context, setting.means_key, setting.means.prompts)


def scoring_jobs(
    context: Context, results: Sequence[Wanted], stored: Blocks, min_jobs: int
) -> Iterator[Scores]:
    """For results of one setting and intervention. Circuits stay in order: neighbours share work."""
    setting, intervention = results[0].candidate.setting, results[0].intervention
    blocks = setting.blocks(intervention)
    baselines = [job.key for job in baseline_jobs(context, setting)]
    means = setting.means_key if intervention.startswith("mean") else None
    by_blocks: dict[tuple[int, ...], dict[str, Circuit]] = defaultdict(dict)
    for result in results:
        by_blocks[lacking(result, stored)][result.key] = result.variant.circuit
    for numbers, circuits in by_blocks.items():
        # Workers split the examples first: splitting the circuits makes each repeat the replacement run.
        step = min(MAX_BLOCKS, math.ceil(len(numbers) / min_jobs))
        for start in range(0, len(numbers), step):
            chosen = numbers[start : start + step]
            examples = [example for number in chosen for example in blocks[number]]
            ends = accumulate(len(blocks[number]) for number in chosen)
            spans = {n: range(end - len(blocks[n]), end) for n, end in zip(chosen, ends, strict=True)}
            for part in _split(circuits, math.ceil(min_jobs / math.ceil(len(numbers) / step))):
                yield Scores(context, "", examples, intervention, part, spans, baselines, means)


def _split(circuits: dict[str, Circuit], min_parts: int) -> list[dict[str, Circuit]]:
    """Runs of about equal cost."""
    costs = [max(circuit.n_nodes, MAX_NODES / MAX_CIRCUITS) for circuit in circuits.values()]
    total = sum(costs)
    n_parts = math.ceil(total / MAX_NODES / min_parts) * min_parts
    parts: dict[int, dict[str, Circuit]] = defaultdict(dict)
    for (key, circuit), cost, end in zip(circuits.items(), costs, accumulate(costs), strict=True):
        parts[int((end - cost / 2) / total * n_parts)][key] = circuit
    return list(parts.values())
