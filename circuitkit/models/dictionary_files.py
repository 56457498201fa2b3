"""Reading a dictionary through sae-lens, from a folder or a release, and correcting what it misreads."""

import re
import tempfile
import warnings
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from circuitkit.circuits.units import Dictionary
from circuitkit.errors import InputError, cause_of
from circuitkit.files import digest
from circuitkit.memo import file_hash

MOST_READ = 64
_PROCESSING_ADVICE = "non-empty model_from_pretrained_kwargs"  # we follow those keys ourselves
_CROSS_LAYER = (
    "it is a layer of a cross-layer transcoder. sae-lens adds up the decoders that write to different "
    "layers, so replacing its features would give a wrong result. Give its folder or hub name as "
    "`transcoders`."
)


class LoadedDictionary(NamedTuple):
    sae: Any  # sae-lens's module, in float32 and in main memory
    warnings: list[str]  # what sae-lens said while it loaded


def stamp_of(folder: Path) -> str:
    """Hash a folder's files. sparsify keeps the site in the folder's name, and the model beside it."""
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors"))
    return digest(
        folder.name, [(path.name, file_hash(path)) for path in (*files, folder.parent / "config.json")]
    )


def opened(dictionary: Dictionary) -> LoadedDictionary:
    stamp = stamp_of(Path(dictionary.folder)) if dictionary.folder else ""
    return _read(dictionary.folder, dictionary.release, dictionary.id, stamp)


def forget_opened() -> None:
    _read.cache_clear()


@lru_cache(maxsize=MOST_READ)
def _read(folder: str | None, release: str | None, name: str | None, stamp: str) -> LoadedDictionary:
    """The `stamp` is only for the cache: it changes when the folder is edited."""
    if not find_spec("sae_lens"):
        raise InputError(
            "dictionaries need sae-lens. Install it: `pip install '.[dictionaries]'` in a checkout."
        )
    import sae_lens  # noqa: F401 - what it says on import is not about this dictionary

    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        try:
            sae = _from_folder(Path(folder)) if folder else _from_release(str(release), str(name))
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001 - its loaders raise many kinds, and each means the same
            raise InputError(
                f"sae-lens cannot load it ({cause_of(error)[:300]}). Use one that it can."
            ) from None
    said = list(dict.fromkeys(" ".join(str(warning.message).split()) for warning in caught))
    if re.search(r"\bclt\b", " ".join([*said, sae.cfg.metadata.neuronpedia_id or ""]), re.IGNORECASE):
        raise InputError(_CROSS_LAYER)
    sae.turn_off_forward_pass_hook_z_reshaping()
    return LoadedDictionary(
        sae.eval().requires_grad_(False), [x for x in said if _PROCESSING_ADVICE not in x]
    )


def _from_folder(folder: Path) -> Any:
    from sae_lens import SAE
    from sae_lens.loading.pretrained_sae_loaders import sparsify_disk_loader

    if not (folder / "sae.safetensors").is_file():
        return SAE.load_from_disk(folder, dtype="float32")
    # sparsify names a folder after its module, and sae-lens knows only modules that are called `layers`.
    module = re.sub(r"^(\w+\.)*h\.", "layers.", folder.name)
    with tempfile.TemporaryDirectory() as run:
        Path(run, module).symlink_to(folder.resolve())
        Path(run, "config.json").symlink_to(folder.resolve().parent / "config.json")
        sae = SAE.load_from_disk(Path(run, module), dtype="float32", converter=sparsify_disk_loader)
    metadata = sae.cfg.metadata
    metadata.hook_name = metadata.hook_name.replace("hook_mlp_out", "mlp.hook_out")
    metadata.hook_name = metadata.hook_name.replace("hook_attn_out", "attn.hook_out")
    return sae


def _from_release(release: str, name: str) -> Any:
    from sae_lens import SAE
    from sae_lens.loading.pretrained_saes_directory import (
        get_pretrained_saes_directory,
        get_releases_for_repo_id,
    )

    entry = get_pretrained_saes_directory().get(release)
    if not entry and (releases := get_releases_for_repo_id(release)):
        raise InputError(
            "under its repository's name, sae-lens reads it without the settings that it was trained with. "
            f"Set `release` to {' or '.join(f'`{known}`' for known in releases)}."
        )
    loader, path = (entry.conversion_func, entry.saes_map.get(name, "")) if entry else (None, "")
    if loader == "mntss_clt_layer_transcoder" or (loader == "gemma_3" and "clt" in path):
        raise InputError(_CROSS_LAYER)
    sae = SAE.from_pretrained(release, name)
    if loader == "llama_scope_r1_distill":  # this loader gives the base model's name
        sae.cfg.metadata.model_name = entry.model
    return sae
