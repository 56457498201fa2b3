"""Sparse autoencoders and transcoders, which sae-lens reads. Only the first sight of one imports torch."""

import copy
import hashlib
import re
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from circuitkit.circuits.units import Dictionary
from circuitkit.errors import InputError, cause_of, shown
from circuitkit.files import digest
from circuitkit.memo import file_hash, remembered
from circuitkit.models.quiet import quiet_libraries

if TYPE_CHECKING:
    import torch

    from circuitkit.engine.units.coders import Autoencoder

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
_ELEMENTWISE = (
    "standard",
    "gated",
    "jumprelu",
    "transcoder",
    "skip_transcoder",
    "jumprelu_transcoder",
    "jumprelu_skip_transcoder",
)
_COMPETING = ("topk", "abstopk", "topk_transcoder", "topk_skip_transcoder")
MOST_LOADED = 64


class Facts(NamedTuple):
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


def facts_of(dictionary: Dictionary) -> Facts:
    """A release is read again by each process, since it names no revision."""
    if not dictionary.folder:
        return _release_facts(Dictionary(None, dictionary.release, dictionary.id))
    folder = Path(dictionary.folder)
    if not (folder / "cfg.json").is_file():
        raise InputError(
            f"{folder} has no cfg.json. Name a folder that sae-lens or sparsify saved one site in."
        )
    return Facts(
        *remembered(
            ["dictionary", 1, _stamp(folder)], lambda: _facts(_open(dictionary), _is_sparsify(folder))
        )
    )


@lru_cache(maxsize=MOST_LOADED)
def _release_facts(dictionary: Dictionary) -> Facts:
    return _facts(_open(dictionary), is_sparsify=False)


def _is_sparsify(folder: Path) -> bool:
    return (folder / "sae.safetensors").is_file()


def _stamp(folder: Path) -> str:
    """sparsify keeps a dictionary's site in its folder's name, and its model beside that."""
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors"))
    return digest(
        folder.name, [(path.name, file_hash(path)) for path in (*files, folder.parent / "config.json")]
    )


def _open(dictionary: Dictionary) -> Any:
    stamp = _stamp(Path(dictionary.folder)) if dictionary.folder else ""
    return _read(dictionary.folder, dictionary.release, dictionary.id, stamp)


@lru_cache(maxsize=MOST_LOADED)
def _read(folder: str | None, release: str | None, name: str | None, stamp: str) -> Any:
    """The `stamp` tells a folder from what it was."""
    if not find_spec("sae_lens"):
        raise InputError(
            "dictionaries need sae-lens. Install it: pip install 'circuitkit-faithfulness[dictionaries]'."
        )
    with quiet_libraries():
        from sae_lens import SAE
        from sae_lens.loading.pretrained_sae_loaders import sae_lens_disk_loader, sparsify_disk_loader

        try:
            if folder:
                converter = sparsify_disk_loader if _is_sparsify(Path(folder)) else sae_lens_disk_loader
                sae = SAE.load_from_disk(folder, dtype="float32", converter=converter)
            else:
                sae = SAE.from_pretrained(release, name)
        except Exception as error:  # noqa: BLE001 - its loaders raise many kinds, and each means the same
            raise InputError(
                f"sae-lens cannot load it ({cause_of(error)[:300]}). Use one that it can."
            ) from None
    sae.turn_off_forward_pass_hook_z_reshaping()
    return sae.eval().requires_grad_(False)


def _facts(sae: Any, is_sparsify: bool) -> Facts:
    config, metadata = sae.cfg, sae.cfg.metadata
    architecture, processing = config.architecture(), metadata.model_from_pretrained_kwargs or {}
    if architecture not in (*_ELEMENTWISE, *_COMPETING) or config.normalize_activations != "none":
        raise InputError(
            f"it is of the kind `{architecture}`, with normalize_activations "
            f"`{config.normalize_activations}`, so its features are not fixed directions. Use another "
            "dictionary."
        )
    site, reads, writes = _site(
        metadata.hook_name, metadata.hook_name_out if "transcoder" in architecture else None
    )
    if "transcoder" in architecture and reads == writes:
        raise InputError("it is a transcoder with no `hook_name_out`. Set that in its metadata.")
    if metadata.hook_head_index is not None or (writes == "Z" and processing.get("fold_value_biases")):
        raise InputError("it was trained on one head, or with folded value biases. Use another dictionary.")
    is_centred = bool(processing.get("center_writing_weights"))
    is_before_norm = writes in ("ATTENTION_OUT", "MLP_OUT") and (
        is_sparsify or (metadata.hook_name_out or metadata.hook_name).endswith(".hook_out")
    )
    settings = {
        key: x
        for key, x in config.to_dict().items()
        if key not in ("metadata", "device", "reshape_activations")
    }
    tensors = {
        name: hashlib.sha256(x.contiguous().numpy()).hexdigest() for name, x in sae.state_dict().items()
    }
    identity = digest(settings, tensors, reads, writes, is_centred)
    width, d_out = sae.W_dec.shape
    return Facts(
        identity,
        width,
        site,
        reads,
        writes,
        config.d_in,
        d_out,
        metadata.model_name,
        is_centred,
        is_before_norm,
    )


def _site(hook: str | None, hook_out: str | None) -> tuple[str, str, str]:
    """Its name, what is read there, and what is written."""
    first, last = (re.fullmatch(r"blocks\.([0-9]+)\.(.+)", name or "") for name in (hook, hook_out or hook))
    if first and last and first[1] == last[1]:
        layer = int(first[1])
        if hook_out and first[2] in _TRANSCODER_INPUTS and _HOOKS.get(last[2]) == ("m", "MLP_OUT"):
            return f"m{layer}", _TRANSCODER_INPUTS[first[2]], "MLP_OUT"
        if not hook_out and first[2] in _BEFORE_LAYER and layer:
            return f"r{layer - 1}", "STREAM", "STREAM"
        if not hook_out and first[2] in _HOOKS:
            letter, value = _HOOKS[first[2]]
            return f"{letter}{layer}", value, value
    raise InputError(
        f"it was trained at {shown(hook)}{f' for {shown(hook_out)}' if hook_out else ''}, which is no site. "
        "Use one for a layer's attention, its MLP, or the stream after it, with `hook_name` in its metadata."
    )


def load(dictionary: Dictionary, device: "torch.device", dtype: "torch.dtype") -> "Autoencoder":
    if (facts := facts_of(dictionary)).identity != dictionary.identity:
        raise InputError(f"the dictionary {dictionary} has changed since the run began. Run the study again.")
    return _loaded(dictionary, facts, device, dtype)


@lru_cache(maxsize=MOST_LOADED)
def _loaded(
    dictionary: Dictionary, facts: Facts, device: "torch.device", dtype: "torch.dtype"
) -> "Autoencoder":
    from circuitkit.engine.units.coders import Autoencoder, Hook

    sae = _with(_open(dictionary), lambda name, tensor: tensor.to(device, dtype))
    sae.dtype, sae.device, directions = dtype, device, sae.W_dec
    if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
        directions = directions / directions.norm(dim=1, keepdim=True)
    is_elementwise = sae.cfg.architecture() in _ELEMENTWISE

    def encode(read: "torch.Tensor", numbers: "torch.Tensor | None") -> "torch.Tensor":
        if numbers is None or not is_elementwise:
            return sae.encode(read)[:, slice(None) if numbers is None else numbers]

        def of_those(name: str, tensor: "torch.Tensor") -> "torch.Tensor":
            if name in ("b_dec", "W_dec", "W_skip"):
                return tensor
            return tensor[..., numbers]

        return _with(sae, of_those).encode(read)

    hooks = Hook[facts.reads], Hook[facts.writes]
    return Autoencoder(
        encode, directions, sae.b_dec, *hooks, facts.is_centred, facts.is_before_norm, is_elementwise
    )


def _with(sae: Any, change: Any) -> Any:
    """A copy, with each parameter changed."""
    other = copy.copy(sae)
    other._parameters = {name: change(name, tensor.detach()) for name, tensor in sae._parameters.items()}
    return other


def save(dictionary: Dictionary, folder: Path) -> None:
    """In sae-lens's own form, with only the metadata that we read, and no path."""
    sae = copy.copy(_open(dictionary))
    sae.cfg, old = copy.copy(sae.cfg), sae.cfg.metadata
    sae.cfg.metadata = type(old)(
        hook_name=old.hook_name,
        hook_name_out=old.hook_name_out,
        model_name=old.model_name and Path(old.model_name).name,
        model_from_pretrained_kwargs={"center_writing_weights": facts_of(dictionary).is_centred},
    )
    sae.save_model(folder)
