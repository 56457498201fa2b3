"""Finding the files of circuit-tracer's transcoders, in a folder or on the hub, without importing torch."""

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import yaml

from circuitkit.circuits.units import Dictionary
from circuitkit.errors import InputError, at, shown
from circuitkit.files import MB, read_text
from circuitkit.models.locate import fetched

CONFIG = "config.yaml"
PER_LAYER, CROSS_LAYER = "transcoder_set", "cross_layer_transcoder"
_SHORT_NAMES = {"gemma": "mwhanna/gemma-scope-transcoders", "llama": "mntss/transcoder-Llama-3.2-1B"}
_HUB_NAME = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?:/+(?P<folder>[^@]*?))?/*(?:@(?P<revision>.+))?")


class Config(NamedTuple):
    """What a set's config.yaml says."""

    folder: Path  # that has it: for a set on the hub, in the hub's cache
    crosses_layers: bool
    reads: str  # TransformerLens's names of hooks
    writes: str
    model: str | None
    activation: str | None  # None leaves it to the files: JumpReLU if they have thresholds, and else ReLU
    k: int | None
    files: list[str] | None  # one for each layer, if they do not have the usual names


def is_transcoders(dictionary: Dictionary) -> bool:
    """Say whether it is from such a set, and not one that sae-lens reads."""
    folder = Path(dictionary.folder or "")
    has_config = (
        bool(dictionary.folder) and (folder / CONFIG).is_file() and not (folder / "cfg.json").exists()
    )
    return has_config or bool(dictionary.transcoders)


def config_of(dictionary: Dictionary) -> Config:
    path = (
        Path(dictionary.folder, CONFIG) if dictionary.folder else _on_hub(str(dictionary.transcoders), CONFIG)
    )
    with at(CONFIG):
        try:
            keys = yaml.safe_load(read_text(path, MB))
        except (yaml.YAMLError, RecursionError):
            keys = None
        needed = ("model_kind", "feature_input_hook", "feature_output_hook")
        if not (isinstance(keys, dict) and all(isinstance(keys.get(key), str) for key in needed)):
            raise InputError(f"it must be YAML that gives {', '.join(needed)}. Correct it.")
        kind, activation, k, files = map(keys.get, ("model_kind", "activation", "k", "transcoders"))
        if kind not in (PER_LAYER, CROSS_LAYER):
            raise InputError(f"`model_kind` is {shown(kind)}. It must be {PER_LAYER} or {CROSS_LAYER}.")
        if activation not in (None, "jump_relu", "jumprelu", *("relu", "topk") * (kind == PER_LAYER)):
            raise InputError(f"circuit-tracer does not give a {kind} that `activation`. Remove the key.")
        if activation == "topk" and not (isinstance(k, int) and k > 0):
            raise InputError("`activation: topk` needs `k`. Give the number of active features.")
        if not (files is None or (isinstance(files, list) and all(isinstance(x, str) for x in files))):
            raise InputError("`transcoders` must list a file for each layer. Correct it.")
    model = keys.get("model_name")
    hooks = keys["feature_input_hook"], keys["feature_output_hook"]
    activation = activation if activation in ("relu", "topk") else None
    k = k if activation == "topk" else None
    return Config(path.parent, kind == CROSS_LAYER, *hooks, model and str(model), activation, k, files)


def usual_names(config: Config, layer: int) -> list[str]:
    stems = ("W_enc", "W_dec") if config.crosses_layers else ("layer",)
    return [f"{stem}_{layer}.safetensors" for stem in stems]


def files_of(dictionary: Dictionary, config: Config, layer: int) -> list[Path]:
    """Return a layer's files, downloaded if need be."""
    if config.files is not None and layer >= len(config.files):
        raise InputError(f"{CONFIG} lists {len(config.files)} layers. Use transcoders for this model.")
    paths = []
    for name in usual_names(config, layer) if config.files is None else [config.files[layer]]:
        if name.startswith("hf://"):
            parts = urlsplit(name)
            repository, _, file = parts.path.strip("/").partition("/")
            revision = "".join(f"@{x}" for x in parse_qs(parts.query).get("revision", [])[:1])
            paths.append(_on_hub(f"{parts.netloc}/{repository}{revision}", file))
        elif dictionary.folder:
            paths.append(config.folder / name)
        else:
            paths.append(_on_hub(str(dictionary.transcoders), name))
        if not paths[-1].is_file():
            raise InputError(f"there is no {paths[-1]}. Use transcoders for this model, with every layer.")
    return paths


@lru_cache(maxsize=1024)
def _on_hub(name: str, file: str) -> Path:
    """`name` is OWNER/REPOSITORY, which a folder and `@REVISION` may follow."""
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    if not (parts := _HUB_NAME.fullmatch(_SHORT_NAMES.get(name, name))):
        raise InputError("this is neither a folder nor a hub name. Correct `transcoders`.")
    path = "/".join(filter(None, (parts["folder"], file)))
    try:
        return fetched(parts["repository"], path, parts["revision"])
    except (OSError, EntryNotFoundError, HFValidationError) as error:
        raise InputError(
            f"this is no folder, and {path} cannot be had from the hub ({type(error).__name__}). Check the "
            "name and your connection, or give a folder as `transcoders`."
        ) from None
