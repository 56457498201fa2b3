"""Records that are found by their files, so that adding one is adding a file."""

import pkgutil
from importlib import import_module
from typing import TypeVar

T = TypeVar("T")


def records(package: str, kind: type[T]) -> list[T]:
    """Return each module-level `kind` in the package's modules."""
    names = sorted(module.name for module in pkgutil.iter_modules(import_module(package).__path__))
    values = (value for name in names for value in vars(import_module(f"{package}.{name}")).values())
    return list({id(value): value for value in values if isinstance(value, kind)}.values())
