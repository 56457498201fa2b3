"""Distributed alignment search: orthonormal directions, trained so that swapping them swaps the answer."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.positions import Where
from circuitkit.engine import dense, memory
from circuitkit.engine.answers import parts_of
from circuitkit.engine.batches import default_budget
from circuitkit.engine.components import Activations, DenseMlp
from circuitkit.engine.edits import Edit, Hook, Step
from circuitkit.engine.layout import Layout, RowSet
from circuitkit.engine.matmuls import Linear, exact_matmuls, linear
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.units.sites import value_in
from circuitkit.interventions import NOISING
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.training import DirectionSearch

EXAMPLES_A_STEP, RATE = 16, 5e-3  # Adam's, which falls to 0


class Swap(NamedTuple):
    """What a batch needs at every step, whatever the directions are."""

    layout: Layout
    where: Where
    rows: RowSet  # that the swap can reach
    own: list[Activations]  # the clean run, from the site's layer on
    difference: Tensor  # [selected, width]: the site's corrupt value less its clean one
    wanted: Tensor  # [example, vocab]: whether a token is an incorrect answer, which the swap should give


@exact_matmuls()
def learn_directions(session: Session, search: DirectionSearch, site: str) -> Tensor:
    """Return [rank, width]."""
    model, free = session.model, torch.empty(0)
    for step, swap in zip(range(search.n_steps), _swaps(session, search, site), strict=False):
        if not step:
            start = torch.randn(
                swap.difference.shape[1], search.rank, generator=torch.Generator().manual_seed(search.seed)
            )
            free = torch.linalg.qr(start).Q.to(swap.difference).contiguous().requires_grad_()
            optimizer = torch.optim.Adam([free], RATE)
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / search.n_steps)
        with torch.enable_grad():
            log_p = _swapped_logits(model, site, swap, torch.linalg.qr(free).Q).log_softmax(-1)
            loss = -log_p.where(swap.wanted, -torch.inf).logsumexp(-1).mean()
            [free.grad] = torch.autograd.grad(loss, free)
        optimizer.step()
        advance(1)
    return torch.linalg.qr(free.detach()).Q.T


def _swaps(session: Session, search: DirectionSearch, site: str) -> Iterator[Swap]:
    """Go through the batches again and again. As many as fit the budget are prepared only once."""
    model, rng = session.model, random.Random(search.seed)
    parts = [part for part in parts_of(search.examples)[0] if part.incorrect]
    rng.shuffle(parts)
    by_kind: dict[tuple[bool, bool], list[Example]] = {}
    for part in parts:
        by_kind.setdefault((model.is_long(len(part.clean)), model.is_long(len(part.corrupt))), []).append(
            part
        )
    batches = [
        some[i : i + EXAMPLES_A_STEP]
        for some in by_kind.values()
        for i in range(0, len(some), EXAMPLES_A_STEP)
    ]
    kept, room = dict[int, Swap](), session.budget or default_budget(model)
    while True:
        for number in rng.sample(range(len(batches)), len(batches)):
            if not (swap := kept.get(number)):
                swap = _prepared(model, batches[number], search, site)
                room -= (
                    len(swap.own)
                    * swap.layout.n_rows
                    * memory.layer_floats(model.sizes)
                    * model.dtype.itemsize
                )
                kept |= {number: swap} if room > 0 else {}
            yield swap


@torch.no_grad()
def _prepared(model: Network, examples: Sequence[Example], search: DirectionSearch, site: str) -> Swap:
    noising, layer, where = Replacer(NOISING.name), int(site[1:]), Where(frozenset([search.position]))
    layout = noising.lay_out(examples, model)
    rows, own = layout.rows_from(where), list(islice(dense.clean_run(model, layout), layer, None))
    other = next(islice(noising.run(model, layout).layers, layer, None))
    clean, corrupt = (value_in(model, site, run, rows.numbers) for run in (own[0], other))
    wanted = torch.zeros(len(examples), model.sizes.vocab, dtype=torch.bool)
    for number, example in enumerate(examples):
        wanted[number, list(example.incorrect)] = True
    return Swap(layout, where, rows, own, corrupt - clean, wanted.to(model.device))


def _swapped_logits(model: Network, site: str, swap: Swap, basis: Tensor) -> Tensor:
    """Return [example, vocab], with the site's part along `basis` [width, rank] from the corrupt run."""
    first, change = int(site[1:]), swap.difference @ basis @ basis.T
    if site.startswith("r"):
        hook, change = Hook.STREAM, change / model.scale(first + 1)
    elif site.startswith("a"):
        hook, change = Hook.Z, model.layers[first].attention.by_head(change)
    else:
        mlp = model.layers[first].mlp
        assert isinstance(mlp, DenseMlp)
        hook, change = Hook.MLP_RAW, linear(change, Linear(mlp.down.weight)).to(change.dtype)
    stream = swap.own[0].attention_in[swap.rows.at]
    for layer, own in enumerate(swap.own, first):
        edits = [Edit(layer, hook, lambda live: live.value + change, swap.where)] * (layer == first)
        stream = dense.through_layer(model, layer, stream, Step(swap.layout, swap.rows, edits, own))
    return model.logits(stream[torch.searchsorted(swap.rows.numbers, swap.layout.last.contiguous())])
