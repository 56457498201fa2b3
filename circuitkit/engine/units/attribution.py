"""Attribution for units: (clean - corrupt value) times the metric's gradient along the unit's direction."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from circuitkit.circuits.positions import Where
from circuitkit.engine import dense, memory
from circuitkit.engine.batches import map_batches
from circuitkit.engine.edits import Edit, Hook, Live
from circuitkit.engine.metric import Metric, reader
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.coders import Coder
from circuitkit.engine.units.cross_layer import Ahead
from circuitkit.interventions import PATCHING
from circuitkit.prompts.example import Example


def unit_scores(
    model: Network,
    examples: Sequence[Example],
    metric: Metric,
    points: Sequence[float],
    coders: Sequence[Coder],
    places: Sequence[Where],
    budget: int | None = None,
) -> Tensor:
    """Return [unit, place], summed over the examples. A dictionary's error comes before its features."""
    total = torch.zeros(sum(len(coder.site.numbers) for coder in coders), len(places), dtype=torch.float64)
    floats = memory.gated_floats(model.sizes, max(len(example.clean) for example in examples))
    floats += 5 * max(coder.n_values for coder in coders)
    work = partial(_batch_scores, model, metric, points, coders, places)
    for _, part in map_batches(model, examples, work, floats, budget):
        total += part
    return total


@torch.no_grad()
def _batch_scores(
    model: Network,
    metric: Metric,
    points: Sequence[float],
    coders: Sequence[Coder],
    places: Sequence[Where],
    examples: list[Example],
) -> Tensor:
    layout = Replacer(PATCHING.name).lay_out(examples, model)
    live, patched = slice(layout.n_live), Replacer(PATCHING.name).run(model, layout)
    read, clean = reader(model, metric, examples), model.embed(layout.clean)
    gradients = [torch.zeros((), device=model.device)] * len(coders)
    for point in sorted(points):  # the clean run comes last, if it is among them
        with torch.enable_grad():
            embedded, seen = torch.lerp(patched.embedded, clean, point).requires_grad_(), dict[Coder, Live]()
            edits = [Edit(x.site.layer, x.parts.writes, partial(dense.noted, seen, x)) for x in coders]
            run = list(dense.forward(model, embedded, layout, edits))
            values = [seen.pop(coder).value for coder in coders]
            found = torch.autograd.grad(read(run[-1].out[layout.last]).sum(), values)
        gradients = [total + part / len(points) for total, part in zip(gradients, found, strict=True)]

    run = run if max(points) == 1 else list(dense.forward(model, clean, layout))
    corrupt, marks, scores = list(patched.layers), layout.marks(places).to(model.dtype), []
    at_sites, ahead = dict[Coder, Tensor](), Ahead()
    for coder, gradient in zip(coders, gradients, strict=True):
        gradient = (gradient.transpose(0, 1).flatten(1) if coder.parts.writes is Hook.Z else gradient)[live]
        covered = coder.covered(layout)
        at_sites[coder] = gradient if covered is None else gradient * covered[live]
    for coder, gradient in at_sites.items():
        (ours, our_value), (theirs, their_value) = (
            coder.seen_in(x[coder.site.layer], live) for x in (run, corrupt)
        )
        changes = coder.units(ours) - coder.units(theirs)
        written_to = [own for other, own in at_sites.items() if coder.site.writes_to(other.site)]
        effects = coder.effects(changes, torch.cat(written_to, dim=1))
        if coder.site.dictionary:
            error_change = our_value - their_value - coder.decoded(changes, None, ahead)
            scores.append((error_change * gradient).sum(1, keepdim=True).T @ marks)
        scores.append(effects.T @ marks)
    return torch.cat(scores).cpu()
