"""What a circuit keeps of the attribution graph that it was read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from circuitkit.circuits.names import placed_name
from circuitkit.errors import InputError


@dataclass(frozen=True)
class Traced:
    prompt: str
    n_tokens: int  # with any BOS
    counts: Mapping[str, int]  # of the file's nodes, by kind
    supernodes: Mapping[str, list[str]]  # the nodes of each, at their positions
    answer: str | None = None  # the token that the graph explains
    activation: float | None = None  # the median of its features'
    start: int = 1  # how many of its first tokens the circuit's positions leave out, as a BOS
    # These are not written out again, since they may name the author's own folders.
    scan: str = field(default="", compare=False)  # the name of its model or of its transcoders
    scan_is_model: bool = field(default=False, compare=False)  # if False, it may be either
    doubts: tuple[str, ...] = field(default=(), compare=False)  # that a run warns of

    def as_data(self) -> dict[str, Any]:
        names = ("prompt", "n_tokens", "counts", "supernodes", "answer", "activation", "start")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_data(cls, data: Any) -> "Traced":
        try:
            return cls(
                str(data["prompt"]),
                int(data["n_tokens"]),
                {str(kind): int(n) for kind, n in data["counts"].items()},
                {str(name): list(map(placed_name, nodes)) for name, nodes in data["supernodes"].items()},
                data["answer"] and str(data["answer"]),
                data["activation"] and float(data["activation"]),
                int(data["start"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise InputError("`traced` is not as circuitkit wrote it. Restore it, or remove it.") from None
