"""The donors of resample ablation."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from circuitkit.prompts.example import Example


def with_donors(
    examples: Iterable[Example], prompts: Sequence[Example], draws: int, seed: int
) -> list[Example]:
    """Give each example up to `draws` other prompts of its group and length.

    Their order in a file plays no part.
    """
    pools = defaultdict(list)
    for group, tokens in sorted({(prompt.group, prompt.clean) for prompt in prompts}):
        pools[group, len(tokens)].append(tokens)

    def donors(example: Example) -> tuple[tuple[int, ...], ...]:
        pool, rng = pools[example.group, len(example.clean)], random.Random(f"{seed} {example.clean}")
        drawn = rng.sample(pool, min(draws + 1, len(pool)))  # one more, in case it draws itself
        return tuple(tokens for tokens in drawn if tokens != example.clean)[:draws]

    return [replace(example, donors=donors(example)) for example in examples]
