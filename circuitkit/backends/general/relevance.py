"""The backward pass of relevance patching, as hooks that leave every value as it is."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from circuitkit.backends.general.components import ModelContext, child, measured_norm
from circuitkit.backends.general.hooks import Change
from circuitkit.engine.norms import normalize


def relevance_rules(bridge: Any, context: ModelContext) -> Iterator[Change]:
    """The `context` holds its divisors."""
    yield from _of_norm(bridge.ln_final, context)
    for block in bridge.blocks:
        norms = [child(block, name) for name in ("ln1", "ln2", "ln1_post", "ln2_post")]
        for norm in filter(None, (*norms, child(block.attn, "q_norm"), child(block.attn, "k_norm"))):
            yield from _of_norm(norm, context)
        yield from _of_mlp(block.mlp)


def _of_norm(module: Any, context: ModelContext) -> list[Change]:
    norm, seen = measured_norm(module, context), list[Tensor]()
    return [(module.hook_in, _noting(seen)), (module.hook_out, lambda out: normalize(seen.pop(), norm))]


def _of_mlp(module: Any) -> list[Change]:
    """A neuron is taken for a constant times its input. In a gated MLP, its two inputs get half each."""
    inputs, seen = list(filter(None, (child(module, name) for name in ("gate", "in")))), list[Tensor]()

    def linearised(neurons: Tensor) -> Tensor:
        own = [seen.pop().view_as(neurons) for _ in inputs]
        changes = [(x - x.detach()) / x.detach().where(x != 0, 1) for x in own]
        return neurons.detach() * (1 + sum(changes) / len(changes))

    return [*((part.hook_out, _noting(seen)) for part in inputs), (module.out.hook_in, linearised)]


def _noting(seen: list[Tensor]) -> Any:
    def note(value: Tensor) -> Tensor:
        seen.append(value)
        return value

    return note
