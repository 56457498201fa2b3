"""One file for each model family of the fast back end, named after its `model_type` in Hugging Face's config.

A family file has `read(model) -> Weights`, which takes the Hugging Face module, bare, as wrapped by
TransformerLens or as a `Skeleton`, and optionally `unsupported(config)`, which yields the features that it
cannot handle, and `PARALLEL`, if its MLPs never see their own layer's heads.
"""

import pkgutil
from importlib import import_module
from types import ModuleType
from typing import Any

from circuitkit.errors import InputError


def supported() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


def family_of(model_type: str) -> ModuleType:
    return import_module(f"{__name__}.{model_type}")


def why_not_fast(config: Any) -> str | None:
    """Return what the fast back end lacks for a model, or None."""
    from circuitkit.models.families._parts import unknown_activation, unsupported_in_any_family

    if config.model_type not in supported():
        return f"models of type {config.model_type!r}"
    of_family = getattr(family_of(config.model_type), "unsupported", lambda _: ())
    return (
        ", ".join([*unsupported_in_any_family(config), *unknown_activation(config), *of_family(config)])
        or None
    )


def backend_for(asked: str, lacking: str | None) -> str:
    """Resolve `auto`, given what the fast back end lacks for this model."""
    if asked == "fast" and lacking:
        raise InputError(f"the fast back end does not handle {lacking}. Remove `backend: fast`.")
    return "general" if lacking or asked == "general" else "fast"
