"""Cutting examples into batches that fit a memory budget."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from circuitkit.engine import memory
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.engine.network import Network
from circuitkit.engine.warm import evict
from circuitkit.prompts.example import Example

log = logging.getLogger(__name__)
T = TypeVar("T")

# Larger batches are no faster, and would make memory grow with the number of examples.
MAX_TOKENS = {"cpu": 1024, "cuda": 16384}


def default_budget(model: Network) -> int:
    """Return bytes for activations."""
    if model.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(model.device)
        idle = torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(model.device)
        return (free + idle) // 2
    mlp_bytes = 3 * len(model.layers) * model.d_model * model.sizes.d_mlp * model.bytes_a_weight
    return memory.cpu_budget(min(mlp_bytes, model.n_bytes))


def max_tokens(model: Network) -> int:
    return MAX_TOKENS.get(model.device.type, 4096)


def map_batches(
    model: Network,
    examples: Sequence[Example],
    work: Callable[[list[Example]], T],
    floats_a_row: int = 0,
    budget: int | None = None,
) -> Iterator[tuple[list[int], T]]:
    """Yield each batch's example numbers, and `work(batch)`."""

    def work_on(numbers: list[int]) -> Iterator[tuple[list[int], T]]:
        yield numbers, work([examples[number] for number in numbers])

    return stream_batches(model, examples, work_on, floats_a_row, budget)


def stream_batches(
    model: Network,
    examples: Sequence[Example],
    work: Callable[[list[int]], Iterable[T]],
    floats_a_row: int,
    budget: int | None,
    n_new: int = 0,
) -> Iterator[T]:
    """Yield all that `work` yields, given each batch's example numbers.

    It holds `floats_a_row` for each token, and generates up to `n_new` more after each prompt.

    After an out-of-memory error, the batch is tried again with no warm batch in its way, and then at half the
    size, which stays.
    """
    room = budget or default_budget(model)
    lengths = [max(len(example.clean), len(example.corrupt)) + n_new for example in examples]

    def kind(prompt: tuple[int, ...]) -> tuple[bool, int]:
        """Prompts run together only if they become long at the same token."""
        is_long = model.is_long(len(prompt))
        return is_long, len(prompt) if is_long != model.is_long(len(prompt) + n_new) else 0

    kinds = [(kind(example.clean), kind(example.corrupt)) for example in examples]
    order = sorted(
        range(len(examples)), key=lambda i: (kinds[i], lengths[i], examples[i].group, examples[i].clean)
    )
    ends = {kinds[number]: place + 1 for place, number in enumerate(order)}  # of each kind's run

    def capacity(length: int) -> int:
        by_memory = room // memory.example_bytes(model.sizes, length, floats_a_row)
        return max(1, min(by_memory, max_tokens(model) // (1 if n_new else length)))

    n_done, limit = 0, len(order)
    while n_done < len(order):
        n_left = ends[kinds[order[n_done]]] - n_done
        size = min(n_left, limit, capacity(lengths[order[n_done]]))
        while size > capacity(lengths[order[n_done + size - 1]]):
            size -= 1
        n_batches = math.ceil(n_left / size)
        numbers = order[n_done : n_done + math.ceil(n_left / n_batches)]  # no small batch at the end
        try:
            with exact_matmuls():
                yield from work(numbers)
        except (RuntimeError, MemoryError) as error:
            if not _out_of_memory(error):
                raise
            if evict(shrink=True):
                log.warning("Out of memory; continuing with fewer batches kept between calls.")
                continue
            if len(numbers) == 1:
                raise
            limit = len(numbers) // 2
            log.warning("Out of memory with %d examples at a time; continuing with %d.", len(numbers), limit)
            continue
        n_done += len(numbers)


def _out_of_memory(error: BaseException) -> bool:
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in text for words in ("can't allocate memory", "out of memory", "bad_alloc")
    )
