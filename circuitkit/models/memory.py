"""The memory that a model will need, worked out before it loads."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from circuitkit.circuits.units import Dictionary
from circuitkit.engine import memory
from circuitkit.engine.memory import Sizes
from circuitkit.errors import InputError
from circuitkit.files import MB
from circuitkit.machine import memory_limit
from circuitkit.models.card import Card
from circuitkit.models.placement import Placement
from circuitkit.models.transcoder_files import is_transcoders
from circuitkit.models.transcoders import ENCODERS_HELD

LIBRARIES, PACKED_BELOW = 600 * MB, 384 * MB
LOADING = 400 * MB  # what passes through main memory on its way to a GPU, or through the probe
BYTES_A_SCORE = 24  # 4 in the array, and the rest while it is written to the store as text


class MemoryNeeds(NamedTuple):
    weights: int
    budget: int  # for activations
    one_prompt: int  # of the longest prompt, or of the positional means: no batch goes below it
    scores: int = 0  # discovery's, with the copies that are made to sort and store them

    @property
    def activations(self) -> int:
        return max(self.budget, self.one_prompt)

    def main_memory(self, on_gpu: bool) -> int:
        return (
            LIBRARIES
            + max(self.scores, LOADING if on_gpu else self.activations)
            + (0 if on_gpu else self.weights)
        )

    def __str__(self) -> str:
        total = self.main_memory(on_gpu=False)
        work = "activations" if self.activations >= self.scores else "discovery's scores"
        return (
            f"{self.weights // MB:,} MB of weights, {max(self.activations, self.scores) // MB:,} MB of "
            f"{work} and {LIBRARIES // MB:,} MB of libraries, {total // MB:,} MB in all"
        )


def needs(
    card: Card,
    dtype: str,
    memory_mb: int | None,
    length: int,
    slots: int,
    gradients: bool,
    placement: Placement | None = None,
) -> MemoryNeeds:
    """Estimate the memory for prompts of up to `length` tokens, and a table of means with so many `slots`."""
    size, shape, counts = 4 if dtype == "float32" else 2, card.shape, card.sizes
    mlp_bytes = size * counts["mlps"]
    packed = mlp_bytes if mlp_bytes < PACKED_BELOW else 0
    weights = size * counts["matrices"] + max(size, counts["saved_bytes"]) * counts["others"] + packed
    if placement:
        weights = placement.n_bytes[placement.main]
    d_head, d_mlp = counts["head_width"] // shape.n_heads, memory.widest_mlp(card.d_mlp, card.d_model)
    sizes = Sizes(shape, card.d_model, d_head, d_mlp, card.tokens.vocab)
    floats = memory.gradient_floats(sizes, length) if gradients else memory.least_floats(sizes)
    one_prompt = max(memory.example_bytes(sizes, length, floats), memory.means_bytes(sizes, slots))
    return MemoryNeeds(
        weights, memory_mb * MB if memory_mb else memory.cpu_budget(min(mlp_bytes, weights)), one_prompt
    )


def with_tables(
    need: MemoryNeeds, card: Card, n_scores: int, dictionaries: Iterable[Dictionary]
) -> MemoryNeeds:
    """Add the largest array of scores, and the dictionaries, with two float32 vectors a feature.

    Of a set of transcoders, only one layer and the encoders that are held take memory.
    """
    whole, by_set = 0, defaultdict(list)
    for one in {one.identity: one for one in dictionaries}.values():
        if is_transcoders(one):
            by_set[one.whole_set].append(4 * one.width * card.d_model)
        else:
            whole += 8 * one.width * card.d_model
    of_sets = sum(min(sum(encoders), ENCODERS_HELD) + 2 * max(encoders) for encoders in by_set.values())
    return need._replace(weights=need.weights + whole + of_sets, scores=BYTES_A_SCORE * n_scores)


def room_to_hold(device: Any, taken: int, main_memory: int | None) -> int:
    """Return bytes for batches that are kept between calls: half of what the weights have not `taken`, and at
    most a quarter of all.

    `main_memory` is this process's share, where it has only a share.

    It does not go by what is free, so that the batches are the same each time.
    """
    if device.type == "cuda":
        import torch

        total = int(torch.cuda.get_device_properties(device).total_memory)
    else:
        total = min(memory_limit(), main_memory or memory_limit())
        taken += LIBRARIES
    return max(0, min(total // 4, (total - taken) // 2))


def check_fits(label: str, need: MemoryNeeds, device: str | None) -> None:
    """Check against all the memory that may be had: what other programs hold now, they may give back."""
    from circuitkit.models.load import resolve_device

    chosen = resolve_device(device)
    if chosen.type == "cuda":
        import torch

        have = torch.cuda.get_device_properties(chosen).total_memory
        if need.weights + need.one_prompt > have:
            raise _too_large(label, need, str(chosen), have)
    check_main_memory(label, need, chosen.type == "cuda", n_workers=1)


def check_main_memory(label: str, need: MemoryNeeds, on_gpus: bool, n_workers: int) -> None:
    """Check that so many processes fit on this machine, each with its own copy of the model."""
    share = memory_limit() // n_workers
    if need.main_memory(on_gpus) > share:
        raise _too_large(label, need, "cpu" if n_workers == 1 else f"each of {n_workers} workers", share)


def _too_large(label: str, need: MemoryNeeds, holder: str, have: int) -> InputError:
    return InputError(
        f"{label} needs about {need}, and {holder} has {have // MB:,} MB. Use `dtype: bfloat16`, "
        "`device_map: auto`, a lower `memory_mb`, fewer workers or more memory."
    )
