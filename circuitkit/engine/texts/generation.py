"""Decoding in batches, with a key-value cache. The intervention stays on at each new token."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.engine import dense
from circuitkit.engine.answers import continued
from circuitkit.engine.batches import stream_batches
from circuitkit.engine.layout import NextTokens, indices
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.engine.network import Network
from circuitkit.engine.past import Past
from circuitkit.engine.texts.one_pass import WholeModel
from circuitkit.engine.units.splitter import Splitter
from circuitkit.errors import InputError, cause_of
from circuitkit.prompts.decoding import Decoding
from circuitkit.prompts.example import Example

CACHE_TOLERANCE = 5e-3  # of the median token's last stream, in float32


class Prompt(NamedTuple):
    example: Example
    seed: int  # for sampling


@torch.inference_mode()
def generate(
    one: WholeModel, prompts: Sequence[Prompt], decoding: Decoding, stops: Collection[int]
) -> list[list[int]]:
    """Return each prompt's new tokens, up to the first of `stops`, which is left out."""

    def of_batch(numbers: list[int]) -> Iterator[tuple[int, list[int]]]:
        yield from zip(numbers, _decode(one, [prompts[n] for n in numbers], decoding, stops), strict=True)

    _check_cache(one.model)
    examples, floats = [prompt.example for prompt in prompts], one.floats_a_row + one.remembered_floats
    found = dict(stream_batches(one.model, examples, of_batch, floats, one.budget, decoding.max_new_tokens))
    return [found[number] for number in range(len(prompts))]


def _decode(
    one: WholeModel, prompts: list[Prompt], decoding: Decoding, stops: Collection[int]
) -> list[list[int]]:
    model, examples = one.model, [prompt.example for prompt in prompts]
    generators = [torch.Generator().manual_seed(prompt.seed) for prompt in prompts]
    lengths = {len(side) for example in examples for side in (example.clean, example.corrupt)}
    n_positions, new = max(lengths) + decoding.max_new_tokens, [list[int]() for _ in examples]
    ends: dict[int, int] = {}  # for each prompt that has stopped, its number of tokens
    layout = one.lay_out(examples, Past(n_positions))
    for n_new in range(1, decoding.max_new_tokens + 1):
        tokens = _chosen(model.logits(one.final_stream(layout)[layout.last]), decoding, generators)
        for number, token in enumerate(tokens.tolist()):
            new[number].append(token)
            if token in stops:
                ends.setdefault(number, n_new - 1)
        if len(ends) == len(examples):
            break
        if any(model.is_long(n + n_new) != model.is_long(n + n_new - 1) for n in lengths):
            # Every earlier token now has other rotary tables, so the cache is of no use.
            longer = [continued(example, tuple(own)) for example, own in zip(examples, new, strict=True)]
            layout = one.lay_out(longer, Past(n_positions))
        else:
            layout = NextTokens(layout, tokens)
    return [own[: ends.get(number)] for number, own in enumerate(new)]


def _chosen(logits: Tensor, decoding: Decoding, generators: Sequence[torch.Generator]) -> Tensor:
    """Map [example, vocab] to [example]. The largest logit after Gumbel noise is a sample of the softmax."""
    if decoding.temperature:
        waits = torch.stack([torch.empty(logits.shape[1]).exponential_(generator=x) for x in generators])
        logits = logits - decoding.temperature * waits.clamp(min=1e-30).log().to(logits.device)
    best = logits.max(1)
    if not best.values.isfinite().all():
        raise InputError("the logits are not finite, so no token can be chosen. Use a lower strength.")
    return best.indices


def _check_cache(model: Network) -> None:
    """Refuse a model whose own cache, on prompts of two lengths, does not give what it gives without one."""
    if model.is_cache_sound:
        return
    texts, n_new = [(1, 2, 3, 4, 5, 6), (7, 8, 9, 10)], 2
    one, errors = WholeModel(Splitter(model, {})), []
    try:
        with exact_matmuls():
            layout = one.lay_out([Example(x[:-n_new], x[:-n_new]) for x in texts], Past(len(texts[0])))
            for left in range(n_new, -1, -1):
                cached = one.final_stream(layout)[layout.last]
                plain = dense.last_stream(model, [text[: len(text) - left] for text in texts])
                errors.append((cached - plain).norm(dim=1) / plain.norm(dim=1))
                layout = NextTokens(layout, indices([text[-left] for text in texts], model.device))
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, KeyError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        why = f"its layers cannot be run apart with a cache ({cause_of(error)[:200]})"
    else:
        model.is_cache_sound = bool(torch.stack(errors)[1:].mean(0).max() <= CACHE_TOLERANCE)
        why = "its own cache changes its values when prompts are padded to one length"
    if not model.is_cache_sound:
        raise InputError(f"this model cannot generate here: {why}. Score its answers instead.")
