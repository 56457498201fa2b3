"""From a model's name to the exact weights that it means, without importing torch."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from circuitkit.errors import InputError, shown
from circuitkit.files import digest
from circuitkit.memo import file_hash

_MODEL_FILES = (".safetensors", ".bin", ".model")
_SETTINGS = ("config.json", "merges.txt", "vocab.json", "token", "special_tokens", "added_tokens", ".index.")


@dataclass(frozen=True)
class Located:
    source: str  # a folder's absolute path, or a hub repository
    commit: str | None  # None for a folder
    identity: str  # the commit, or a hash of the folder's files


def locate(name: str, revision: str | None, folder: Path) -> Located:
    """`name` is a folder (relative to `folder`), a hub name or a TransformerLens alias."""
    path = (folder / Path(name).expanduser()).resolve()
    if (path / "config.json").is_file():
        if revision is not None:
            raise InputError(f"model {shown(name)} is a folder, which has no revisions. Remove `revision`.")
        return Located(str(path), None, _folder_identity(path))
    if name.startswith((".", "/", "~")):
        raise InputError(f"there is no model in {path}: it has no config.json. Check the path.")
    repository = _repository(name)
    commit = _config_file(repository, revision).parent.name
    return Located(repository, commit, commit)


def files_of(model: Located, with_weights: bool) -> tuple[str, str | None]:
    """What to give transformers: a folder if the files are here, else the repository and its commit.

    Given a repository, it asks the hub even about a downloaded model, and offline it retries for minutes.
    """
    if model.commit is None:
        return model.source, None
    folder = _config_file(model.source, model.commit).parent
    groups = [["tokenizer.json", "tokenizer_config.json"]]
    if with_weights:
        groups = [["model.safetensors"], ["pytorch_model.bin"]]
        groups += [[*json.loads(i.read_bytes())["weight_map"].values()] for i in folder.glob("*.index.json")]
    if (folder / "tokenizer.json").is_file() and any(all((folder / n).is_file() for n in g) for g in groups):
        return str(folder), None
    return model.source, model.commit


def check_unchanged(model: Located) -> None:
    """After reading a folder: what was read must be what was hashed."""
    if model.commit is None and _folder_identity(Path(model.source)) != model.identity:
        raise InputError(f"the files in {model.source} changed while the study ran. Run it again.")


def _folder_identity(folder: Path) -> str:
    files = (path for path in sorted(folder.iterdir()) if path.is_file())
    ours = (
        path for path in files if path.suffix in _MODEL_FILES or any(part in path.name for part in _SETTINGS)
    )
    return digest({path.name: file_hash(path) for path in ours})


def _repository(name: str) -> str:
    """Resolve a TransformerLens alias from its table: importing the package takes seconds."""
    if "/" in name:
        return name
    spec = find_spec("transformer_lens")
    assert spec and spec.origin
    table = Path(spec.origin).parent / "tools/model_registry/data/model_aliases.json"
    aliases = json.loads(table.read_bytes())["aliases"]
    official = next((key for key, names in aliases.items() if name in names), name)
    if official in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"):
        return f"openai-community/{official}"
    return "distilbert/distilgpt2" if official == "distilgpt2" else str(official)


def _config_file(repository: str, revision: str | None) -> Path:
    """In a folder named after the commit that the revision names. Offline, the downloaded copy answers."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    try:
        return Path(hf_hub_download(repository, "config.json", revision=revision, etag_timeout=3))
    except (OSError, EntryNotFoundError, HFValidationError) as error:
        wanted = shown(repository) + (f" at revision {shown(revision)}" if revision else "")
        raise InputError(
            f"model {wanted} is neither a folder with a config.json, nor downloaded, nor to be had from the "
            f"hub ({type(error).__name__}). Check the name, your connection and, for a gated model, HF_TOKEN."
        ) from None
