"""The versions of the installed packages that a user's metric imports, which are part of its cache key."""

import re
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from importlib import metadata
from pathlib import Path

# Built-in metrics run on these too, and `ENGINE_VERSION` stands for them in every key.
_OURS = frozenset({"circuitkit", "torch"})


def package_versions(modules: Iterable[str]) -> tuple[str, ...]:
    """Return `name==version` of each package that holds one of these modules, and of all that those
    require.
    """
    top_level = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - _OURS
    if not top_level:
        return ()
    folders = tuple((entry, Path(entry).stat().st_mtime_ns) for entry in sys.path if Path(entry).is_dir())
    holders = _packages_by_module(folders)
    waiting = [package for module in top_level for package in holders.get(module, ())]
    versions: dict[str, str] = {}
    while waiting:
        name = re.sub(r"[-_.]+", "-", waiting.pop()).lower()
        if name in versions or name in _OURS:
            continue
        if installed := next(iter(metadata.distributions(name=name)), None):
            versions[name] = installed.version
            required = (text for text in installed.requires or () if not re.search(r"\bextra\s*==", text))
            waiting += [re.split(r"[^\w.-]", text)[0] for text in required]
    return tuple(f"{name}=={version}" for name, version in sorted(versions.items()))


@lru_cache(maxsize=1)
def _packages_by_module(folders: tuple[tuple[str, int], ...]) -> Mapping[str, list[str]]:
    """This takes a second, so it is kept until one of the folders on Python's path changes."""
    return metadata.packages_distributions()
