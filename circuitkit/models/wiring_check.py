"""Checking that a model is wired as a circuit needs it to be: its layers meet only in the residual stream."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from circuitkit.backends.general.network import Bridged
from circuitkit.circuits.circuit import empty, full
from circuitkit.engine import dense
from circuitkit.engine.components import Attention
from circuitkit.engine.edits import Step
from circuitkit.engine.gated.circuits import GatedRunner
from circuitkit.engine.layout import Layout
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import Splitter
from circuitkit.interventions import PATCHING
from circuitkit.models import probe
from circuitkit.prompts.example import Example

# These are shares of the median token's vector, since rounding may send a rare token to another expert.
# A quantised kernel may also round what it is given.
TOLERANCE, QUANTISED_TOLERANCE = 2e-3, 5e-2


@torch.no_grad()
@exact_matmuls()
def check_wiring(model: Bridged, clean: tuple[int, ...]) -> None:
    """Raise a ValueError with the reason, unless the engine's passes give the model's own values."""
    corrupt = (*clean[: len(clean) // 3], *reversed(clean[len(clean) // 3 :]))
    (logits, stream), (corrupt_logits, _) = (_own_run(model, tokens) for tokens in (clean, corrupt))
    patching, splitter = Replacer(PATCHING.name), Splitter(model, {})
    paired = patching.lay_out([Example(clean, corrupt)], model)
    ours, of_nothing = (
        GatedRunner(splitter, [circuit]).every_stream(paired, patching)[paired.grid[0]]
        for circuit in (full(model.shape), empty(model.shape))
    )
    _require(model, ours, stream, "its embedding, heads and MLPs do not add up to its residual stream")
    probe.check_logits(model.logits(ours), logits, _is_quantised(model))
    probe.check_logits(model.logits(of_nothing), corrupt_logits, _is_quantised(model))
    _check_layers_apart(model, [clean, corrupt])


def _is_quantised(model: Bridged) -> bool:
    return hasattr(model.modules.model.config, "quantization_config")


def _own_run(model: Bridged, tokens: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the model's own logits, and its last stream."""
    seen: dict[object, Tensor] = {}
    points = (model.modules.ln_final.hook_in, model.modules.ln_final.hook_out, model.modules.unembed.hook_in)

    def note(point: object, value: Tensor) -> Tensor:
        seen[point] = value[0]
        return value

    notes = [(point, partial(note, point)) for point in points]
    logits = model.stack.own_logits(torch.tensor([tokens], device=model.device), notes)[0]
    stream, normed, unembedded = (seen[point] for point in points)
    ours, theirs = (torch.nn.functional.normalize(x, dim=-1) for x in (normed, unembedded))
    _require(model, ours, theirs, "it has further layers between its last norm and its unembedding")
    return logits, stream


def _check_layers_apart(model: Bridged, prompts: Sequence[tuple[int, ...]]) -> None:
    """Run the layers again from the last to the first, with each head's q, k and v given to it alone."""
    layout = Layout([Example(tokens, tokens) for tokens in prompts], model.device)
    step, run = Step(layout, layout.all_rows()), list(dense.clean_run(model, layout))
    dense.last_stream(model, [tokens[::-1] for tokens in prompts])  # this spoils what a layer may have kept
    for number, seen in reversed(list(enumerate(run))):
        again = model.run_layer(number, seen.attention_in, step)
        _require(model, again, seen.out, "its layers hand values to each other beside the residual stream")
        if isinstance(heads := seen.attention, Attention):
            last = heads.n_heads - 1
            alone = heads.attend(seen.qkv[last :: heads.n_heads], [last], step.rows, layout)[0]
            _require(
                model, alone, seen.raw_z[last], "a head's output depends on more than its own q, k and v"
            )


def _require(model: Bridged, ours: Tensor, theirs: Tensor, otherwise: str) -> None:
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=torch.finfo(theirs.dtype).tiny)
    if not theirs.isfinite().all():
        raise ValueError("its own values are not finite on a probe")
    if not errors.median() <= (QUANTISED_TOLERANCE if _is_quantised(model) else TOLERANCE):
        raise ValueError(otherwise)
