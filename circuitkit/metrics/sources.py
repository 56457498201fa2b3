"""Finding and hashing the source of a user's metric, without running it."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from circuitkit.errors import InputError, shown
from circuitkit.files import MB, digest, read_bytes
from circuitkit.memo import file_hash


@dataclass(frozen=True)
class Source:
    root: str  # the folder that the module is imported from
    modules: tuple[str, ...]  # the metric's own, and those beside it that it imports
    digest: str
    imports: tuple[str, ...] = ()  # the other modules that they name
    # The files that it has been seen to read, from `root`: each one's hash when first seen, and now.
    files: tuple[tuple[str, str, str], ...] = ()
    renewals: tuple[str, ...] = ()  # a name for each `--fresh` that it has had

    @property
    def changes(self) -> list[str]:
        """Part of the cache key. It is empty until a file changes, since a first run knows of none."""
        return [f"{path} {now}" for path, first, now in self.files if now != first]

    def with_history(self, first_seen: Mapping[str, str], renewals: Iterable[str]) -> "Source":
        files = (
            (path, first, file_hash(Path(self.root, path))) for path, first in sorted(first_seen.items())
        )
        return replace(self, files=tuple(files), renewals=tuple(sorted(renewals)))


def find_source(name: str, folder: Path) -> Source:
    """Look for `module:function` beside the study, then on Python's path."""
    module, _, function = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), function)):
        raise InputError(
            f"{shown(name)} is no metric. For `margin` in my_metrics.py, write `my_metrics:margin`."
        )
    root = next((root for root in (folder, *map(Path, sys.path)) if module_file(root, module)), None)
    if root is None:
        raise InputError(
            f"metric {shown(name)}: there is no module `{module}`. Put it beside the study file."
        )
    installed = root != folder and root.name in ("site-packages", "dist-packages")
    hashes, waiting, named = {}, [module], set()
    while waiting:
        named.add(current := waiting.pop())
        near = not installed or current.partition(".")[0] == module.partition(".")[0]
        if current not in hashes and near and (path := module_file(root, current)):
            content = read_bytes(path, 16 * MB)
            hashes[current] = hashlib.sha256(content).hexdigest()
            tree = _parse(path, content)
            if current == module and not {function, "*"} & set(_names(tree)):
                raise InputError(f"{path} defines no `{function}`. Correct the metric's name.")
            package = current if path.name == "__init__.py" else current.rpartition(".")[0]
            waiting += [current.rpartition(".")[0], *_imports(tree, package)]
    modules, others = tuple(hashes), tuple(sorted(named - {*hashes, ""}))
    return Source(str(root.resolve()), modules, digest(hashes.pop(module), sorted(hashes.items())), others)


def module_file(root: Path, module: str) -> Path | None:
    if not module or module.partition(".")[0] == "circuitkit":
        return None
    base = root.joinpath(*module.split("."))
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


def _parse(path: Path, content: bytes) -> ast.Module:
    try:
        return ast.parse(content)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}. Correct it.") from None


def _names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            base = ".".join(filter(None, [*parents, node.module]))
            yield from (base, *(f"{base}.{alias.name}".lstrip(".") for alias in node.names))


def imported_by(path: Path, package: str) -> Iterator[str]:
    return _imports(_parse(path, read_bytes(path, 16 * MB)), package)
