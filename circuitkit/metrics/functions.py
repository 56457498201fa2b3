"""The built-in metrics. To add one, write it here under the name that `spec.BUILT_IN` gives it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from circuitkit.engine.layout import indices
from circuitkit.engine.metric import MetricBatch, Reading


def _answers(lists: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return token ids [example, answer], and which of them are not padding."""
    width = max(1, *map(len, lists))
    padded = indices([[*ids, *[-1] * (width - len(ids))] for ids in lists], device)
    return padded.clamp(min=0), padded >= 0


def _compare(batch: MetricBatch, pool: Callable[[Tensor, Tensor], Tensor]) -> Reading:
    """Ask only for the answers' logits, which spares the fast back end from unembedding the others."""
    correct, real_correct = _answers([example.correct for example in batch.examples], batch.device)
    incorrect, real_incorrect = _answers([example.incorrect for example in batch.examples], batch.device)

    def value(logits: Tensor) -> Tensor:
        first, second = logits.split([correct.shape[1], incorrect.shape[1]], dim=-1)
        return pool(first, real_correct) - pool(second, real_incorrect)

    return Reading(value, torch.cat([correct, incorrect], dim=1))


def logit_diff(batch: MetricBatch) -> Reading:
    return _compare(batch, lambda logits, real: (logits * real).sum(-1) / real.sum(-1))


def accuracy(batch: MetricBatch) -> Reading:
    margin = _compare(batch, lambda logits, real: logits.where(real, -torch.inf).amax(-1))

    def value(logits: Tensor) -> Tensor:
        lead = margin.value(logits)
        return (lead > 0).to(lead.dtype).where(lead.isfinite(), torch.nan)

    return Reading(value, margin.tokens)


def _summed(batch: MetricBatch, squash: Callable[[Tensor, int], Tensor]) -> Reading:
    correct, real_correct = _answers([sorted(set(e.correct)) for e in batch.examples], batch.device)
    incorrect, real_incorrect = _answers([sorted(set(e.incorrect)) for e in batch.examples], batch.device)

    def value(logits: Tensor) -> Tensor:
        p = squash(logits, -1)
        first, second = (p.gather(-1, ids.expand(*p.shape[:-1], -1)) for ids in (correct, incorrect))
        return (first * real_correct).sum(-1) - (second * real_incorrect).sum(-1)

    return Reading(value)


def prob_diff(batch: MetricBatch) -> Reading:
    return _summed(batch, torch.softmax)


def answer_logprob_diff(batch: MetricBatch) -> Reading:
    """Score one token of each answer. `engine.answers` adds up an answer's tokens."""
    return _summed(batch, torch.log_softmax)


answer_logprob = answer_logprob_diff  # its examples have no incorrect answer
greater_than = prob_diff  # its answers are the years above the row's year, and the others


def kl(batch: MetricBatch) -> Reading:
    log_clean = batch.clean_logits().log_softmax(-1)
    clean = log_clean.exp()

    def value(logits: Tensor) -> Tensor:
        log_p = logits.log_softmax(-1)
        gap = log_clean - log_p if log_p.requires_grad else torch.sub(log_clean, log_p, out=log_p)
        return gap.mul_(clean).sum(-1)

    return Reading(value)
