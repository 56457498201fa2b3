"""One file for each model family, named after its `model_type` in Hugging Face's config.

A family file has `read(model) -> Weights`, which takes the Hugging Face module, bare, as wrapped by
TransformerLens or as a `Skeleton`, and optionally `unsupported(config)`,
which yields the features it cannot handle, and
`PARALLEL`, if its MLPs never see their own layer's heads.
"""

import pkgutil
from importlib import import_module
from types import ModuleType
from typing import Any

from circuitkit.errors import InputError


def supported() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


def check_type(model_type: object) -> None:
    if model_type not in supported():
        raise InputError(
            f"models of type {model_type!r} are not supported. Use one of: {', '.join(supported())}."
        )


def family_of(model_type: str) -> ModuleType:
    check_type(model_type)
    return import_module(f"{__name__}.{model_type}")


def family(config: Any) -> ModuleType:
    """The family that can read a model with this config."""
    from circuitkit.models.families._parts import common_unsupported

    module = family_of(config.model_type)
    features = [*common_unsupported(config), *getattr(module, "unsupported", lambda _: ())(config)]
    if features:
        raise InputError(f"the engine does not handle {', '.join(features)}. Use a model without that.")
    return module
