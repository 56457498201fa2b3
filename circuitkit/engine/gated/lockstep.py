"""Running several circuits' passes a layer at a time, so that an offloaded layer is fetched once for all."""

import heapq
from collections.abc import Generator, Sequence

from torch import Tensor

# A pass yields each layer's number before it computes there. It returns what the logits read.
Pass = Generator[int, None, Tensor]


def in_lockstep(passes: Sequence[Pass]) -> list[Tensor]:
    """Finish the passes. The one that waits at the earliest layer always goes next."""
    waiting, streams = [(-1, number) for number in range(len(passes))], {}
    while waiting:
        _, number = heapq.heappop(waiting)
        try:
            heapq.heappush(waiting, (next(passes[number]), number))
        except StopIteration as end:
            streams[number] = end.value
    return [streams[number] for number in range(len(passes))]


def finished(one: Pass) -> Tensor:
    return in_lockstep([one])[0]
