"""The dense pass: the whole model, layer by layer, with edits."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from torch import Tensor

from circuitkit.engine.components import Activations
from circuitkit.engine.edits import Edit, Hook, Live, Step
from circuitkit.engine.layout import Layout
from circuitkit.engine.network import Network
from circuitkit.prompts.example import Example

K = TypeVar("K")
_RECORDED = (Hook.QKV, Hook.Z, Hook.Z_NORMED, Hook.MLP_OUT)


def through_layer(model: Network, number: int, stream: Tensor, step: Step, wired: bool = False) -> Tensor:
    """Run one layer, with the edits of the stream before and after it."""
    before = step.edited(Hook.EMBEDDED, stream, lambda: stream)
    after = model.run_layer(number, before, step, wired)
    return step.edited(Hook.STREAM, after, lambda: after)


def forward(
    model: Network, embedded: Tensor, layout: Layout, edits: Sequence[Edit] = (), wired: bool = False
) -> Iterator[Activations]:
    """Run every row. Each layer is computed when it is asked for, and autograd can follow it.

    `wired` is as in `Network.run_layer`.
    """
    stream, rows = model.with_positions(embedded, layout), layout.all_rows()
    for number, layer in enumerate(model.layers):
        seen: dict[Hook, Live] = {}
        own = [edit for edit in edits if edit.layer == number]
        own += [Edit(number, hook, partial(noted, seen, hook)) for hook in _RECORDED]
        out = through_layer(model, number, stream, Step(layout, rows, own), wired)
        qkv, raw_z, mlp = seen[Hook.QKV].value if Hook.QKV in seen else None, seen[Hook.Z], seen[Hook.MLP_OUT]
        z = seen.get(Hook.Z_NORMED, raw_z).value
        seen.clear()  # its values refer to the step, which refers to it
        yield Activations(layer.attention, qkv, stream, raw_z.value, z, mlp.read, mlp.value, out)
        stream = out


def noted(seen: dict[K, Live], key: K, live: Live) -> Tensor:
    """Note a live value under a key, and leave it as it is."""
    seen[key] = live
    return live.value


def clean_run(model: Network, layout: Layout) -> Iterator[Activations]:
    return forward(model, model.embed(layout.clean), layout)


def final_stream(model: Network, layout: Layout) -> Tensor:
    """Return [row, d_model]: what the logits read on the clean prompts."""
    stream, step = model.with_positions(model.embed(layout.clean), layout), Step(layout, layout.all_rows())
    for number in range(len(model.layers)):
        stream = model.run_layer(number, stream, step)
    return stream


def last_stream(model: Network, prompts: Sequence[tuple[int, ...]]) -> Tensor:
    """Return [prompt, d_model]: what the logits read at each prompt's last token."""
    layout = Layout([Example(prompt, prompt) for prompt in prompts], model.device)
    return final_stream(model, layout)[layout.last]
