"""The backward pass of relevance patching, as hooks that leave every value as it is."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from circuitkit.backends.general.blocks import Stack
from circuitkit.backends.general.hooks import Change
from circuitkit.backends.general.measuring import Precision, measured_norm
from circuitkit.backends.general.modules import LayerModules
from circuitkit.engine.norms import normalize


def relevance_rules(stack: Stack) -> Iterator[Change]:
    """The model's layers must all be attention and dense MLPs."""
    yield from _of_norm(stack.modules.ln_final, stack.precision)
    for number, own in enumerate(layer.modules for layer in stack.modules.layers):
        stack.offload.fetch(number)
        for norm in filter(None, (own.ln1, own.ln2, own.ln1_post, own.ln2_post, own.q_norm, own.k_norm)):
            yield from _of_norm(norm, stack.precision)
        yield from _of_mlp(own)


def _of_norm(module: Any, precision: Precision) -> list[Change]:
    norm, seen = measured_norm(module, precision, held=True), list[Tensor]()
    return [(module.hook_in, _noting(seen)), (module.hook_out, lambda out: normalize(seen.pop(), norm))]


def _of_mlp(own: LayerModules) -> list[Change]:
    """A neuron is taken for a constant times its input. In a gated MLP, its two inputs get half each."""
    seen: list[Tensor] = []

    def linearised(neurons: Tensor) -> Tensor:
        inputs = [half.view_as(neurons) for x in seen for half in x.split(neurons.shape[-1], dim=-1)]
        seen.clear()
        changes = [(x - x.detach()) / x.detach().where(x != 0, 1) for x in inputs]
        return neurons.detach() * (1 + sum(changes) / len(changes))

    noting = [(module.hook_out, _noting(seen)) for module in (own.gate, own.up) if module]
    return [*noting, (own.down.hook_in, linearised)]


def _noting(seen: list[Tensor]) -> Any:
    def note(value: Tensor) -> Tensor:
        seen.append(value)
        return value

    return note
