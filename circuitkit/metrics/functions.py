"""The built-in metrics. To add one, write it here under the name that `spec.BUILT_IN` gives it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from circuitkit.engine import dense, ops
from circuitkit.engine.layout import indices
from circuitkit.engine.weights import Weights
from circuitkit.prompts.example import Example

Read = Callable[[Tensor], Tensor]  # [..., example, d_model] -> [..., example]


def _answers(weights: Weights, lists: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Token ids [example, answer], and which of them are not padding."""
    width = max(1, *map(len, lists))
    padded = indices([[*ids, *[-1] * (width - len(ids))] for ids in lists], weights.device)
    return padded.clamp(min=0), padded >= 0


def _answer_logits(weights: Weights, lists: Sequence[Sequence[int]]) -> tuple[Read, Tensor]:
    """Unembed only the answers' rows."""
    ids, real = _answers(weights, lists)
    rows, bias = weights.unembedding.weight[ids].to(weights.dtype), weights.unembedding.bias

    def logits(normed: Tensor) -> Tensor:
        raw = (rows * normed[..., None, :]).sum(-1)
        return ops.soft_cap(raw if bias is None else raw + bias[ids], weights.soft_cap)

    return logits, real


def _compare(weights: Weights, examples: Sequence[Example], pool: Callable[[Tensor, Tensor], Tensor]) -> Read:
    correct, real_correct = _answer_logits(weights, [example.correct for example in examples])
    incorrect, real_incorrect = _answer_logits(weights, [example.incorrect for example in examples])

    def read(stream: Tensor) -> Tensor:
        normed = ops.normalize(stream, weights.final_norm)
        return pool(correct(normed), real_correct) - pool(incorrect(normed), real_incorrect)

    return read


def logit_diff(weights: Weights, examples: Sequence[Example]) -> Read:
    return _compare(weights, examples, lambda logits, real: (logits * real).sum(-1) / real.sum(-1))


def accuracy(weights: Weights, examples: Sequence[Example]) -> Read:
    margin = _compare(weights, examples, lambda logits, real: logits.where(real, -torch.inf).amax(-1))

    def read(stream: Tensor) -> Tensor:
        value = margin(stream)
        return (value > 0).to(value.dtype).where(value.isfinite(), torch.nan)

    return read


def _summed(weights: Weights, examples: Sequence[Example], squash: Callable[[Tensor, int], Tensor]) -> Read:
    correct, real_correct = _answers(weights, [sorted(set(example.correct)) for example in examples])
    incorrect, real_incorrect = _answers(weights, [sorted(set(example.incorrect)) for example in examples])

    def read(stream: Tensor) -> Tensor:
        p = squash(ops.logits(weights, stream), -1)
        first, second = (p.gather(-1, ids.expand(*p.shape[:-1], -1)) for ids in (correct, incorrect))
        return (first * real_correct).sum(-1) - (second * real_incorrect).sum(-1)

    return read


def prob_diff(weights: Weights, examples: Sequence[Example]) -> Read:
    return _summed(weights, examples, torch.softmax)


def answer_logprob_diff(weights: Weights, examples: Sequence[Example]) -> Read:
    """For one token of each answer. `engine.answers` adds up an answer's tokens."""
    return _summed(weights, examples, torch.log_softmax)


answer_logprob = answer_logprob_diff  # its examples have no incorrect answer
greater_than = prob_diff  # its answers are the years above the row's year, and the others


def clean_logits(weights: Weights, examples: Sequence[Example]) -> Tensor:
    return ops.logits(weights, dense.last_stream(weights, [example.clean for example in examples]))


def kl(weights: Weights, examples: Sequence[Example]) -> Read:
    log_clean = clean_logits(weights, examples).log_softmax(-1)
    clean = log_clean.exp()

    def read(stream: Tensor) -> Tensor:
        log_p = ops.logits(weights, stream).log_softmax(-1)
        gap = log_clean - log_p if log_p.requires_grad else torch.sub(log_clean, log_p, out=log_p)
        return gap.mul_(clean).sum(-1)

    return read
