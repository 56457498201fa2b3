"""What the features of a cross-layer transcoder have written to the layers that are yet to run."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor


class Ahead:
    """A running sum for each transcoder. Its layers must come in order, each once."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, Tensor] = {}  # [row, layer, d_model], from the next layer on

    def arriving(self, transcoder: Hashable, written: Tensor | None) -> Tensor | None:
        """Add what a layer's features write [row, this layer and each later one, d_model].

        Return [row, d_model]: all that has been written to this layer. None stands for nothing.
        """
        earlier = self._sums.pop(transcoder, None)
        total = earlier if written is None else written if earlier is None else earlier + written
        if total is None:
            return None
        self._sums[transcoder] = total[:, 1:]
        return total[:, 0].clone()  # a view would keep the later layers in memory


@dataclass(frozen=True)
class PassAhead:
    """The sums that one circuit's pass carries from layer to layer."""

    listed: Ahead = field(default_factory=Ahead)  # of the changes to its listed features
    every: Ahead = field(default_factory=Ahead)  # of all live features, which an error leaves out
    constants: Ahead = field(default_factory=Ahead)  # of the constants that replace the features
