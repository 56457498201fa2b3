"""A direction as the difference of two lists' mean activations, and the choice of its layer."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy
import torch
from torch import Tensor

from circuitkit.circuits.graph import Graph
from circuitkit.circuits.positions import Position
from circuitkit.engine import Floats, dense
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.means import compute_means
from circuitkit.engine.metric import Metric, Reading
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.units.sites import value_in
from circuitkit.errors import InputError
from circuitkit.interventions import NOISING
from circuitkit.interventions.steering import steering_name
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.training import DirectionSearch

EARLY_SHARE = 0.8  # of the layers. Later ones mostly hold the next token itself.
N_TRIED = 16  # examples, on which the layers are compared


@torch.inference_mode()
def mean_difference(session: Session, search: DirectionSearch, lower_is_better: bool) -> tuple[str, Tensor]:
    """Return the site, and the first list's mean there less the second's."""
    n_early = max(1, int(EARLY_SHARE * len(session.model.layers)))
    sites = [search.site] if search.site else [f"r{layer}" for layer in range(n_early)]
    others = search.others or [example.swapped() for example in search.examples]
    ours, theirs = (_means(session, some, sites, search.position) for some in (search.examples, others))
    found = {site: ours[site] - theirs[site] for site in sites}
    found = {site: row for site, row in found.items() if row.norm() > 1e-5 * ours[site].norm()}
    if not found:
        raise InputError(
            f"the two lists have the same mean at `{search.position}`, so there is no direction. If each "
            "pair is also there with its sides swapped, keep one of the two."
        )
    best = (
        search.site or min(zip(_left(session, search, others, found, lower_is_better), found, strict=True))[1]
    )
    advance(1)
    return best, found[best]


def _means(
    session: Session, examples: Sequence[Example], sites: Sequence[str], position: Position
) -> dict[str, Tensor]:
    model = session.model

    def sums(batch: list[Example]) -> Tensor:
        layout, found = Layout(batch, model.device), []
        rows = layout.grid.gather(1, indices([[example.index(position)] for example in batch], model.device))[
            :, 0
        ]
        for layer, run in zip(range(int(sites[-1][1:]) + 1), dense.clean_run(model, layout), strict=False):
            found += [
                value_in(model, x, run, rows).cpu().double().sum(0) for x in sites if int(x[1:]) == layer
            ]
        return torch.stack(found)

    total = torch.stack([part for _, part in map_batches(model, examples, sums, 0, session.budget)]).sum(0)
    return dict(zip(sites, total / len(examples), strict=True))


def _left(
    session: Session,
    search: DirectionSearch,
    others: Sequence[Example],
    found: dict[str, Tensor],
    lower_is_better: bool,
) -> Floats:
    """Say for each site how much of the behaviour is left when its direction is taken away."""
    model, rng = session.model, random.Random(search.seed)
    examples = rng.sample(search.examples, min(N_TRIED, len(search.examples)))
    graphs = (Graph(search.names_at(site), directions=row) for site, row in found.items())
    circuits = [graph.fit(model.shape, model.d_model, as_listed=True) for graph in graphs]
    if not search.is_judged_by_metric:
        session, lower_is_better = replace(session, metric=_unlikeness(session, others)), False
    how = Replacer(NOISING.name)
    if search.others or not search.is_judged_by_metric:
        how = Replacer(steering_name(-1), compute_means(model, examples, session.budget))
    values = session.score(examples, circuits, how).mean(1)
    return numpy.nan_to_num(-values if lower_is_better else values, nan=numpy.inf)


def _unlikeness(session: Session, others: Sequence[Example]) -> Metric:
    """Return a metric of how unlike the other prompts' a next token is: its KL from their mean one."""
    model = session.model

    def predicted(batch: list[Example]) -> Tensor:
        return model.logits(dense.last_stream(model, [x.clean for x in batch])).softmax(-1).sum(0)

    usual = torch.stack([part for _, part in map_batches(model, others, predicted, 0, session.budget)]).sum(0)
    log_usual = (usual / len(others)).clamp(min=1e-30).log()
    return lambda batch: Reading(
        lambda logits: (logits.softmax(-1) * (logits.log_softmax(-1) - log_usual)).sum(-1)
    )
