"""From the hook name in a dictionary's metadata to its site, and to the values that it reads and writes."""

import re
from typing import NamedTuple

from circuitkit.circuits.units import EMBEDDING_SITE
from circuitkit.errors import InputError, shown

# TransformerLens's name for a value in a layer -> the letter of the site, and the name of our `Hook`.
_HOOKS = {
    "attn.hook_z": ("a", "Z"),
    **dict.fromkeys(("hook_attn_out", "attn.hook_out"), ("a", "ATTENTION_OUT")),
    **dict.fromkeys(("hook_mlp_out", "mlp.hook_out"), ("m", "MLP_OUT")),
    **dict.fromkeys(("hook_resid_post", "hook_out"), ("r", "STREAM")),
}
_BEFORE_LAYER = ("hook_resid_pre", "hook_in")
_TRANSCODER_INPUTS = {
    **dict.fromkeys(("hook_mlp_in", "hook_resid_mid"), "MLP_IN"),
    "ln2.hook_normalized": "MLP_SCALED",
    **dict.fromkeys(("mlp.hook_in", "ln2.hook_out"), "MLP_NORMED"),
}
_MODULE = re.compile(r"(?:\w+\.)*(?:layers|h)[._]([0-9]+)(?:\.(mlp|attn|self_attn|attention))?")


class DictionarySite(NamedTuple):
    name: str  # such as r5
    reads: str  # the names of `Hook`s
    writes: str
    is_module_output: bool = False  # whether it comes before any norm that follows that module


class Facts(NamedTuple):
    """What a dictionary is, as far as planning must know."""

    identity: str
    width: int
    site: str
    reads: str  # the names of `Hook`s
    writes: str
    d_in: int
    d_out: int
    model: str | None  # that it was trained on
    is_centred: bool
    is_before_norm: bool
    skipped_tokens: bool | list[int]  # that it was not trained on; True for the tokenizer's special tokens
    positions: list[int] | None  # the start, stop and step of those that it was trained on; None for all
    warnings: list[str]
    n_written: int = 0  # as in `Dictionary`


def _as_hook_name(name: str) -> str:
    """Return TransformerLens's name for the output of a Hugging Face module, such as `model.layers.3.mlp`.

    Any other name is returned as it is.
    """
    if not (module := _MODULE.fullmatch(name)):
        return name
    part = {None: "", "mlp": "mlp."}.get(module[2], "attn.")
    return f"blocks.{module[1]}.{part}hook_out"


def site_of(hook: str | None, hook_out: str | None, fold_ln: bool) -> DictionarySite:
    """Find the site of a dictionary. Only a transcoder has a `hook_out`.

    With `fold_ln`, it was trained on a model whose norms had lost their weights to the next matrix.
    """
    first, last = (
        re.fullmatch(r"blocks\.([0-9]+)\.(.+)", _as_hook_name(name or ""))
        for name in (hook, hook_out or hook)
    )
    if first and last and first[1] == last[1]:
        layer, is_module_output = int(first[1]), last[2].endswith(".hook_out")
        if hook_out and first[2] in _TRANSCODER_INPUTS and _HOOKS.get(last[2]) == ("m", "MLP_OUT"):
            reads = _TRANSCODER_INPUTS[first[2]]
            reads = "MLP_SCALED" if fold_ln and reads == "MLP_NORMED" else reads
            return DictionarySite(f"m{layer}", reads, "MLP_OUT", is_module_output)
        if not hook_out and first[2] in _BEFORE_LAYER:
            name, value = (f"r{layer - 1}", "STREAM") if layer else (EMBEDDING_SITE, "EMBEDDED")
            return DictionarySite(name, value, value)
        if not hook_out and first[2] in _HOOKS:
            letter, value = _HOOKS[first[2]]
            return DictionarySite(f"{letter}{layer}", value, value, is_module_output)
    raise InputError(
        f"it was trained at {shown(hook)}{f' for {shown(hook_out)}' if hook_out else ''}, which is no site. "
        "Use one for a layer's attention, its MLP or the residual stream, with `hook_name` in its metadata."
    )
