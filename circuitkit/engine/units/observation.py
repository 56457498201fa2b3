"""What units do on the clean prompts, and how much of its site each dictionary explains."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.positions import Where
from circuitkit.circuits.units import Unit, UnitSite
from circuitkit.engine import dense
from circuitkit.engine.batches import map_batches
from circuitkit.engine.edits import Hook
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.units.coders import Coder
from circuitkit.engine.units.cross_layer import Ahead
from circuitkit.engine.units.splitter import Splitter
from circuitkit.prompts.example import Example

N_TOKENS, N_WORDS = 5, 8


class Peak(NamedTuple):
    """A unit's largest value on one kind of token."""

    value: float
    token: int
    row: int  # of the example
    place: int  # into its `clean`


class UnitFacts(NamedTuple):
    peaks: list[Peak]  # by their size
    promoted: list[int]  # tokens


class Fit(NamedTuple):
    """This says how well a dictionary fits the tokens after BOS, leaving out any that it was not trained
    on.
    """

    explained: float | None  # the share of the variance; None if there is none
    n_active: float  # features, on average


class _Seen(NamedTuple):
    """This is what one site gives on a batch's tokens."""

    sums: Tensor  # [4]: of the squared errors, the squared values, the active features and the tokens
    value_sum: Tensor  # [out]
    units: Tensor  # [token, unit]


@torch.no_grad()
def observe_units(
    splitter: Splitter, examples: Sequence[Example], units: Sequence[Unit], budget: int | None
) -> tuple[dict[Unit, UnitFacts], dict[UnitSite, Fit]]:
    numbers = {
        site: [unit.number for unit in units if unit.site == site]
        for site in splitter.coders
        if not site.is_mixture
    }
    tokens, by_site = list[tuple[int, int, int]](), defaultdict(list)
    work = partial(_batch, splitter, numbers)
    for batch, seen in map_batches(splitter.model, examples, work, splitter.floats_a_row, budget):
        some = [examples[number] for number in batch]
        tokens += [(e.clean[i], e.row, i) for e in some for i in range(e.start, len(e.clean))]
        for site, own in seen.items():
            by_site[site].append(own)

    facts, fits = {}, {}
    for site, parts in by_site.items():
        errors, squares, active, count = torch.stack([part.sums for part in parts]).sum(0).tolist()
        if site.dictionary and count:
            spread = squares - float(torch.stack([x.value_sum for x in parts]).sum(0).square().sum()) / count
            fits[site] = Fit(1 - errors / spread if spread > 1e-9 * squares else None, active / count)
        elif site.dictionary:
            fits[site] = Fit(None, 0)
        for number, values in zip(numbers[site], torch.cat([part.units for part in parts]).T, strict=True):
            peaks = _peaks(values, tokens)
            sign = -1 if peaks and peaks[0].value < 0 else 1
            facts[Unit(site, number)] = UnitFacts(peaks, _promoted(splitter.coders[site], number, sign))
    return facts, fits


def _batch(
    splitter: Splitter, numbers: dict[UnitSite, list[int]], batch: list[Example]
) -> dict[UnitSite, _Seen]:
    model, layout, seen = splitter.model, Layout(batch, splitter.model.device), {}
    ahead = Ahead()
    rows = torch.cat([own[e.start : len(e.clean)] for e, own in zip(batch, layout.grid, strict=True)])
    for layer, run in enumerate(dense.clean_run(model, layout)):
        for site, coder in splitter.coders.items():
            if site.layer != layer or site not in numbers:
                continue
            read, value = coder.seen_in(run)
            covered = coder.covered(layout)
            counted = value.new_ones(len(rows), 1) if covered is None else covered[rows].to(value.dtype)
            units, value = coder.units(read)[rows] * counted, coder.centred(value[rows]) * counted
            decoded = coder.decoded(units, None, ahead)
            error = coder.centred(value - decoded - coder.parts.bias * counted).cpu().double()
            value, counts = value.cpu().double(), (units.count_nonzero().cpu(), counted.sum().cpu())
            sums = torch.stack([error.square().sum(), value.square().sum(), *counts])
            seen[site] = _Seen(sums, value.sum(0), units[:, indices(numbers[site], model.device)].cpu())
    return seen


def _peaks(values: Tensor, tokens: Sequence[tuple[int, int, int]]) -> list[Peak]:
    peaks: dict[int, Peak] = {}
    for place in values.abs().argsort(descending=True, stable=True).tolist():
        if len(peaks) == N_TOKENS or not values[place]:
            break
        peaks.setdefault(tokens[place][0], Peak(float(values[place]), *tokens[place]))
    return list(peaks.values())


def _promoted(coder: Coder, number: int, sign: int) -> list[int]:
    """Return the tokens whose logits its direction raises most, straight through the last norm."""
    model, attention, mlp = coder.model, coder.layer.attention, coder.layer.mlp
    direction = sign * coder.parts.directions(indices([number], model.device))[0].to(model.dtype)
    if coder.site.cross_layer_set:
        direction = direction.unflatten(0, (-1, model.d_model)).sum(0)
    if coder.parts.writes is Hook.Z:
        direction = attention.with_gain(direction @ attention.w_out.flatten(0, 1).to(model.dtype))
    elif coder.parts.writes is Hook.MLP_RAW and mlp.post_norm:
        direction = direction * mlp.post_norm.weight
    if (norm := model.final_norm).active:
        direction = (direction - direction.mean() * norm.centre) * norm.weight
    logits = model.unembedding.weight @ direction.to(model.unembedding.weight.dtype)
    return logits.topk(min(N_WORDS, len(logits))).indices.tolist()


@torch.no_grad()
def active_features(
    splitter: Splitter, examples: Sequence[Example], places: Sequence[tuple[UnitSite, Where]]
) -> list[list[int]]:
    """Return for each site and set of positions the features that are not 0 there on some clean prompt."""
    model, found = splitter.model, [set[int]() for _ in places]

    def work(batch: list[Example]) -> None:
        layout = Layout(batch, model.device)
        for layer, run in enumerate(dense.clean_run(model, layout)):
            for site in {site for site, _ in places if site.layer == layer}:
                coder = splitter.coders[site]
                fires, covered = coder.units(coder.seen_in(run)[0]) != 0, coder.covered(layout)
                fires = fires if covered is None else fires & covered
                for numbers, (other, where) in zip(found, places, strict=True):
                    if other == site:
                        numbers.update(fires[layout.rows(where).numbers].any(0).nonzero()[:, 0].tolist())

    list(map_batches(model, examples, work, splitter.floats_a_row, splitter.budget))
    return list(map(sorted, found))
