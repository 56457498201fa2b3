"""Checking a `discover` entry that finds a direction, and gathering the prompts that it is found on."""

from collections.abc import Sequence

from circuitkit.circuits.positions import Position, parse_place
from circuitkit.errors import InputError
from circuitkit.metrics.spec import Reads
from circuitkit.models.fitting import width_of_site
from circuitkit.prompts.encode import Encoder
from circuitkit.study.models import Model
from circuitkit.study.other_prompts import like, read_prompts
from circuitkit.study.positions import TaskPositions
from circuitkit.study.preparing import aligned
from circuitkit.study.request import Request
from circuitkit.study.schema import CircuitEntry
from circuitkit.study.tasks import Task
from circuitkit.training import DirectionSearch


def plan_search(
    request: Request, entry: CircuitEntry, model: Model, task: Task, encoder: Encoder, rows: Sequence[int]
) -> DirectionSearch:
    options, examples, name = entry.own_options, encoder.examples(rows), f"`{entry.discover}`"
    site = options["site"] and f"{options['site'][0]}{int(options['site'][1:])}"
    position, rank = parse_place(options["position"].casefold() or "end"), options.get("rank", 1)
    if not isinstance(position, Position):
        raise InputError(f"{name} reads one token, and `{position}` is a range. Give one position.")
    if site and rank > (width := width_of_site(site, model.card)):
        raise InputError(f"`{site}` has only {width:,} dimensions. Lower `rank`.")
    TaskPositions(encoder, examples, ()).check({position})
    if entry.against:
        reader = like(encoder, *read_prompts(request, entry.against, task))
        others = reader.examples(range(len(reader.table.rows)))
        TaskPositions(reader, others, ()).check({position})
    else:
        task.require_pairs(f"without `against`, {name}" if "against" in options else name)
        examples, others = aligned(examples, encoder, "discovery"), None
    if "steps" in options and not all(example.incorrect for example in examples):
        raise InputError(
            f"{name} learns to turn each answer into the row's `incorrect` one, and the metric "
            f"`{task.metric.name}` reads none. Use a task with both answers."
        )
    has_answers = task.metric.reads is Reads.ANSWER and bool(task.metric.needs or task.metric.source)
    return DirectionSearch(
        examples,
        others,
        site or None,
        position,
        is_placed=bool(options["position"]),
        rank=rank,
        n_steps=options.get("steps", 0),
        seed=request.study.seed,
        is_judged_by_metric=has_answers and not site,
    )
