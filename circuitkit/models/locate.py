"""From a model's name to the exact weights that it means, without importing torch."""

import json
import logging
import time
from dataclasses import dataclass
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError, shown
from circuitkit.files import digest
from circuitkit.memo import file_hash

log = logging.getLogger(__name__)

RETRY_SECONDS = (1.0, 5.0, 20.0)
_MODEL_FILES = (".safetensors", ".bin", ".model")
_SETTINGS = ("config.json", "merges.txt", "vocab.json", "token", "special_tokens", "added_tokens", ".index.")
_ADAPTER = (
    "{} is a PEFT adapter, not a whole model. Merge it onto its base with `merge_and_unload()`, save that "
    "with its tokenizer in a folder of its own, and name that folder."
)


@dataclass(frozen=True)
class Located:
    source: str  # a folder's absolute path, or a hub repository
    commit: str | None  # None for a folder
    identity: str  # the commit, or a hash of the folder's files
    copy_of: str | None = None  # for a bundle's copy of a folder, the identity of the folder that was run

    @property
    def revision(self) -> str:
        """Return what results are stored under."""
        return self.copy_of or self.identity


def locate(name: str, revision: str | None, folder: Path) -> Located:
    """`name` is a folder (relative to `folder`), a hub name or a TransformerLens alias."""
    path = (folder / Path(name).expanduser()).resolve()
    if (path / "config.json").is_file() and not (path / "adapter_config.json").is_file():
        if revision is not None:
            raise InputError(f"model {shown(name)} is a folder, which has no revisions. Remove `revision`.")
        return Located(str(path), None, _folder_identity(path))
    if (path / "adapter_config.json").is_file():
        raise InputError(_ADAPTER.format(path))
    if name.startswith((".", "/", "~")):
        raise InputError(f"there is no model in {path}: it has no config.json. Check the path.")
    repository = repository_of(name)
    commit = _config_file(repository, revision).parent.name
    return Located(repository, commit, commit)


def model_file(model: Located, name: str, download: bool = True) -> Path | None:
    """Return None if the model has no such file. A file that is downloaded already never waits for the
    hub.
    """
    if model.commit is None:
        return path if (path := Path(model.source, name)).is_file() else None
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

    cached = try_to_load_from_cache(model.source, name, revision=model.commit)
    if cached is not None or not download:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return _download(model.source, name, model.commit)
    except RemoteEntryNotFoundError:
        return None
    except OSError as error:
        answer = error.__cause__
        if isinstance(answer, HfHubHTTPError) and answer.response.status_code == HTTPStatus.NOT_FOUND:
            return None  # a mirror says so without the hub's own error code
        raise ConnectionError(
            f"{name} of {model.source} cannot be fetched ({type(error).__name__})"
        ) from None


def _download(repository: str, name: str, revision: str | None, **options: Any) -> Path:
    """A transfer that breaks is tried again here, since a model also loads outside any Prefect task.

    It breaks with an error of the hub's HTTP client, or of its Xet client, and neither is an OSError.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    pauses = list(RETRY_SECONDS)
    while True:
        try:
            return Path(hf_hub_download(repository, name, revision=revision, **options))
        except (httpx.RequestError, RuntimeError) as error:
            if not pauses:
                raise ConnectionError(f"the download of {name} keeps breaking") from error
            log.warning("The download of %s broke (%s). Trying again.", name, type(error).__name__)
            time.sleep(pauses.pop(0))


def check_unchanged(model: Located) -> None:
    """Check, after a folder has been read, that what was read is what was hashed."""
    if model.commit is None and _folder_identity(Path(model.source)) != model.identity:
        raise InputError(f"the files in {model.source} changed while the study ran. Run it again.")


def _files_of(folder: Path) -> list[Path]:
    """Return the files that decide what a model computes."""
    files = (path for path in sorted(folder.iterdir()) if path.is_file())
    return [
        path for path in files if path.suffix in _MODEL_FILES or any(part in path.name for part in _SETTINGS)
    ]


def _folder_identity(folder: Path) -> str:
    return digest({path.name: file_hash(path) for path in _files_of(folder)})


def repository_of(name: str) -> str:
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
    """Fetch the config, which lands in a folder named after the commit that the revision names.

    Offline, the downloaded copy answers.
    """
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    try:
        return _download(repository, "config.json", revision, etag_timeout=3)
    except (OSError, EntryNotFoundError, HFValidationError) as error:
        wanted = shown(repository) + (f" at revision {shown(revision)}" if revision else "")
        raise InputError(
            f"model {wanted} is neither a folder with a config.json, nor downloaded, nor to be had from the "
            f"hub ({type(error).__name__}). Check the name, your connection and, for a gated model, HF_TOKEN."
        ) from None
