"""The prompts that `optimal` trains its constants on: some that the setting does not score."""

from collections.abc import Sequence
from itertools import islice

from circuitkit.circuits.positions import Place
from circuitkit.errors import InputError
from circuitkit.interventions.optimal import MOST_PROMPTS
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.study.means import prompts_of_file
from circuitkit.study.models import Model
from circuitkit.study.request import Request
from circuitkit.study.tasks import Task, Warn

FEW_PROMPTS = 32


def unscored_prompts(
    request: Request, model: Model, task: Task, encoder: Encoder, scored: Sequence[Example], warn: Warn
) -> list[Example]:
    """Return the prompts of `mean.path`, or else the task's other rows.

    A built-in task has as many as it takes.
    """
    if path := request.study.mean.path:
        others = iter(prompts_of_file(request, path, task, encoder, scored, warn)[0])
    else:
        if isinstance(task.prompts, str):
            encoder = task.encoder(model, len(scored) + MOST_PROMPTS, request.study.seed, warn)
        others = (example for row in range(len(encoder.table.rows)) for example in encoder.examples([row]))
    taken = {example.clean for example in scored}
    prompts = [
        Example(other.clean, other.clean, start=other.start, positions=other.positions)
        for other in islice((other for other in others if other.clean not in taken), MOST_PROMPTS)
    ]
    source, fix = path or encoder.table.source, "Lower `n_examples`, or give other prompts as `mean.path`."
    if not prompts:
        raise InputError(f"{source}: optimal trains on prompts that are not scored, and all are. {fix}")
    if len(prompts) < FEW_PROMPTS:
        warn(
            f"{source}: optimal has only {len(prompts)} unscored prompts to train on, and may overfit. {fix}"
        )
    return prompts


def check_position(prompts: Sequence[Example], position: Place) -> None:
    for prompt in prompts:
        if not prompt.has(position):
            raise InputError(
                f"optimal trains on prompts that are not scored, and some lack the position `{position}`. "
                "Give it in every row of the task, or of `mean.path` if that is set."
            )
