"""From a model's name to the exact weights that it means, without importing torch."""

import json
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError, at, shown
from circuitkit.files import digest, parse_json
from circuitkit.memo import file_hash

log = logging.getLogger(__name__)

RETRY_SECONDS = (1.0, 5.0, 20.0)
_MODEL_FILES = (".safetensors", ".bin", ".model")
_SETTINGS = ("config.json", "merges.txt", "vocab.json", "token", "special_tokens", "added_tokens", ".index.")
ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class Located:
    source: str  # a folder's absolute path, or a hub repository
    commit: str | None  # None for a folder
    identity: str  # the commit or a hash of the folder's files, with the two fields below
    base: "Located | None" = None  # if it is a PEFT adapter
    trusts_code: bool = False  # whether code that comes with the model may run
    copy_of: str | None = None  # for a bundle's copy of a folder, the identity of the folder that was run

    @property
    def weights(self) -> "Located":
        """Return what has its config and its checkpoint."""
        return self.base or self

    @property
    def revision(self) -> str:
        """Return what results are stored under."""
        return self.copy_of or self.identity


def locate(name: str, revision: str | None, folder: Path, trusts_code: bool = False) -> Located:
    """`name` is a folder (relative to `folder`), a hub name or a TransformerLens alias."""
    return _located(*_settings_file(name, revision, folder), folder, trusts_code)


def _settings_file(name: str, revision: str | None, folder: Path) -> tuple[str, str | None, Path]:
    """Return the model's source and commit, and its config or its adapter's."""
    path = (folder / Path(name).expanduser()).resolve()
    if settings := next((path / file for file in (ADAPTER, "config.json") if (path / file).is_file()), None):
        if revision is not None:
            raise InputError(f"model {shown(name)} is a folder, which has no revisions. Remove `revision`.")
        return str(path), None, settings
    if name.startswith((".", "/", "~")):
        raise InputError(f"there is no model in {path}: it has no config.json. Check the path.")
    settings = _config_file(repository := repository_of(name), revision)
    return repository, settings.parent.name, settings


def _located(source: str, commit: str | None, settings: Path, folder: Path, trusts_code: bool) -> Located:
    base = None
    if settings.name == ADAPTER:
        with at(f"the adapter {source}"):
            named = parse_json(settings.read_text("utf-8"))
            if not (
                isinstance(named, dict)
                and isinstance(name := named.get("base_model_name_or_path"), str)
                and name
            ):
                raise InputError(f"{ADAPTER} names no base model. Set its `base_model_name_or_path`.")
            place = _settings_file(name, named.get("revision"), folder)
            if place[2].name == ADAPTER:
                raise InputError(
                    f"its base, {shown(name)}, is an adapter too. Merge that one onto its own base."
                )
            base = _located(*place, folder, trusts_code)
    return _identified(Located(source, commit, "", base, trusts_code))


def _identified(model: Located) -> Located:
    own = model.commit or _folder_identity(Path(model.source), model.trusts_code)
    others = [_identified(model.base).identity] if model.base else ["with its own code"] * model.trusts_code
    return replace(model, identity=digest(own, *others) if others else own)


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
        return fetched(model.source, name, model.commit)
    except RemoteEntryNotFoundError:
        return None
    except OSError as error:
        answer = error.__cause__
        if isinstance(answer, HfHubHTTPError) and answer.response.status_code == HTTPStatus.NOT_FOUND:
            return None  # a mirror says so without the hub's own error code
        raise ConnectionError(
            f"{name} of {model.source} cannot be fetched ({type(error).__name__})"
        ) from None


def fetched(repository: str, name: str, revision: str | None, **options: Any) -> Path:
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
    if _identified(model).identity != model.identity:
        raise InputError(f"the files in {model.source} changed while the study ran. Run it again.")


def _folder_identity(folder: Path, with_code: bool) -> str:
    """Hash the files that decide what a model computes."""
    suffixes = (*_MODEL_FILES, *[".py"] * with_code)
    files = (path for path in sorted(folder.iterdir()) if path.is_file())
    chosen = (
        path for path in files if path.suffix in suffixes or any(part in path.name for part in _SETTINGS)
    )
    return digest({path.name: file_hash(path) for path in chosen})


def _aliases() -> dict[str, list[str]]:
    """Read TransformerLens's table of models and their aliases: importing the package takes seconds."""
    spec = find_spec("transformer_lens")
    assert spec and spec.origin
    table = Path(spec.origin).parent / "tools/model_registry/data/model_aliases.json"
    return dict(json.loads(table.read_bytes())["aliases"])


def is_known_model(name: str) -> bool:
    return any(name == official or name in names for official, names in _aliases().items())


def repository_of(name: str) -> str:
    """Resolve a TransformerLens alias."""
    if "/" in name:
        return name
    official = next((key for key, names in _aliases().items() if name in names), name)
    if official in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"):
        return f"openai-community/{official}"
    return "distilbert/distilgpt2" if official == "distilgpt2" else str(official)


def _config_file(repository: str, revision: str | None) -> Path:
    """Fetch the config, which lands in a folder named after the commit that the revision names.

    Offline, the downloaded copy answers.
    """
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    absent = (OSError, EntryNotFoundError, HFValidationError)
    try:
        return fetched(repository, "config.json", revision, etag_timeout=3)
    except absent as error:
        with suppress(*absent):
            if not isinstance(error, ConnectionError):
                return fetched(repository, ADAPTER, revision, etag_timeout=3)
        wanted = shown(repository) + (f" at revision {shown(revision)}" if revision else "")
        raise InputError(
            f"model {wanted} is neither a folder with a config.json, nor downloaded, nor to be had from the "
            f"hub ({type(error).__name__}). Check the name, your connection and, for a gated model, HF_TOKEN."
        ) from None
