"""Sparse autoencoders and transcoders. Only the first sight of one imports torch."""

import copy
import hashlib
import sys
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from circuitkit.circuits.units import Dictionary
from circuitkit.errors import InputError
from circuitkit.files import digest
from circuitkit.memo import remembered
from circuitkit.models import transcoders
from circuitkit.models.dictionary_files import MOST_READ, LoadedDictionary, opened, stamp_of
from circuitkit.models.dictionary_sites import Facts, site_of
from circuitkit.models.transcoder_files import is_transcoders

if TYPE_CHECKING:
    import torch

    from circuitkit.engine.units.coders import Autoencoder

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
_PROCESSING = ("center_writing_weights", "fold_ln")  # the steps of TransformerLens's that we reproduce


def facts_of(dictionary: Dictionary) -> Facts:
    """A release is read again by each process, since it names no revision."""
    if is_transcoders(dictionary):
        return transcoders.facts_of(dictionary)
    if not dictionary.folder:
        return _release_facts(Dictionary(None, dictionary.release, dictionary.id))
    folder = Path(dictionary.folder)
    if not (folder / "cfg.json").is_file():
        raise InputError(
            f"{folder} has no cfg.json or config.yaml. Name a folder that sae-lens or sparsify saved one "
            "site in, or one of circuit-tracer's transcoders."
        )
    return Facts(*remembered(["dictionary", 2, stamp_of(folder)], lambda: _facts(opened(dictionary))))


@lru_cache(maxsize=MOST_READ)
def _release_facts(dictionary: Dictionary) -> Facts:
    return _facts(opened(dictionary))


def _facts(read: LoadedDictionary) -> Facts:
    sae, config, metadata = read.sae, read.sae.cfg, read.sae.cfg.metadata
    architecture, processing = config.architecture(), metadata.model_from_pretrained_kwargs or {}
    if architecture not in (*_ELEMENTWISE, *_COMPETING) or config.normalize_activations != "none":
        raise InputError(
            f"it is of the kind `{architecture}`, with normalize_activations "
            f"`{config.normalize_activations}`, so its features are not fixed directions. Use another "
            "dictionary."
        )
    is_transcoder = "transcoder" in architecture
    is_centred, fold_ln = (bool(processing.get(key)) for key in _PROCESSING)
    site = site_of(metadata.hook_name, metadata.hook_name_out if is_transcoder else None, fold_ln)
    if is_transcoder and site.reads == site.writes:
        raise InputError("it is a transcoder with no `hook_name_out`. Set that in its metadata.")
    changes_z = processing.get("fold_value_biases") or processing.get("refactor_factored_attn_matrices")
    if metadata.hook_head_index is not None or (site.writes == "Z" and changes_z):
        raise InputError(
            "it was trained on one head, or with folded value biases or refactored attention matrices. Use "
            "another dictionary."
        )
    settings = {
        key: x
        for key, x in config.to_dict().items()
        if key not in ("metadata", "device", "reshape_activations")
    }
    tensors = {
        name: hashlib.sha256(x.contiguous().numpy()).hexdigest() for name, x in sae.state_dict().items()
    }
    skipped, positions = metadata.exclude_special_tokens or False, _trained_positions(metadata)
    coverage = [skipped, positions] if skipped or positions else []
    return Facts(
        identity=digest(settings, tensors, site.reads, site.writes, is_centred, *coverage),
        width=sae.W_dec.shape[0],
        site=site.name,
        reads=site.reads,
        writes=site.writes,
        d_in=config.d_in,
        d_out=sae.W_dec.shape[1],
        model=metadata.model_name,
        is_centred=is_centred,
        is_before_norm=site.is_module_output,
        skipped_tokens=skipped,
        positions=positions,
        warnings=read.warnings,
    )


def _trained_positions(metadata: Any) -> list[int] | None:
    """Resolve `seqpos_slice`, which cuts a training context. An open end stays open in a longer prompt."""
    cut = slice(*(metadata.seqpos_slice or [None]))
    if min(cut.start or 0, cut.stop or 0) < 0 and not metadata.context_size:
        raise InputError(
            "its `seqpos_slice` counts from the end of a context of unknown length. Set `context_size` in "
            "its metadata."
        )
    start, stop, step = cut.indices(metadata.context_size or sys.maxsize)
    positions = [start, sys.maxsize if cut.stop is None else stop, step]
    return None if positions == [0, sys.maxsize, 1] else positions


def load(dictionary: Dictionary, device: "torch.device", dtype: "torch.dtype") -> "Autoencoder":
    """Put it on the device. Nothing here keeps it there: it is freed when its caller drops it."""
    from circuitkit.engine.edits import Hook
    from circuitkit.engine.units.coders import Autoencoder, rows_of

    if (facts := facts_of(dictionary)).identity != dictionary.identity:
        raise InputError(f"the dictionary {dictionary} has changed since the run began. Run the study again.")
    if is_transcoders(dictionary):
        return transcoders.load(dictionary, facts, device, dtype)
    sae = _with(opened(dictionary).sae, lambda name, tensor: tensor.to(device, dtype))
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

    return Autoencoder(
        encode,
        partial(rows_of, directions),
        sae.b_dec,
        Hook[facts.reads],
        Hook[facts.writes],
        facts.is_centred,
        facts.is_before_norm,
        is_elementwise,
        range(*facts.positions) if facts.positions else None,
    )


def _with(sae: Any, change: Any) -> Any:
    """Return a copy, with each parameter changed."""
    other = copy.copy(sae)
    other._parameters = {name: change(name, tensor.detach()) for name, tensor in sae._parameters.items()}
    return other


def save(dictionary: Dictionary, folder: Path) -> None:
    """Write it in sae-lens's own form, with only the metadata that decides what it computes."""
    sae = copy.copy(opened(dictionary).sae)
    sae.cfg, old = copy.copy(sae.cfg), sae.cfg.metadata
    kept = ("hook_name", "hook_name_out", "exclude_special_tokens", "seqpos_slice", "context_size")
    processing = old.model_from_pretrained_kwargs or {}
    sae.cfg.metadata = type(old)(
        **{key: getattr(old, key) for key in kept},
        model_from_pretrained_kwargs={key: True for key in _PROCESSING if processing.get(key)},
    )
    sae.save_model(folder)
