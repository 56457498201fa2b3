"""Finding and hashing the source of a user's metric, without running it."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from circuitkit.errors import InputError, shown
from circuitkit.files import MB, digest, read_bytes
from circuitkit.memo import file_hash
from circuitkit.metrics.packages import package_versions

# Libraries open these in native code, where Python cannot watch.
_NATIVE_SUFFIXES = (
    ".safetensors",
    ".parquet",
    ".arrow",
    ".feather",
    ".h5",
    ".hdf5",
    ".sqlite",
    ".duckdb",
    ".db",
)


@dataclass(frozen=True)
class MetricSource:
    root: str  # the folder that the module is imported from
    modules: tuple[str, ...]  # the metric's own, and those beside it that it imports
    digest: str
    imports: tuple[str, ...] = ()  # the other modules that they name
    packages: tuple[str, ...] = ()  # the installed ones that those are in, with their versions
    variables: tuple[str, ...] = ()  # each environment variable that it names and is set, with a hash of it
    data_files: tuple[str, ...] = ()  # that it names, of the kinds that native code opens
    # The files that it has been seen to read, from `root`: each one's hash when first seen, and now.
    files: tuple[tuple[str, str, str], ...] = ()
    renewals: tuple[str, ...] = ()  # a name for each `--fresh` that it has had

    @property
    def changes(self) -> list[str]:
        """Return what has changed, as part of the cache key.

        A file counts only once it changes, since a first run knows of none.
        """
        changed = [f"{path} {now}" for path, first, now in self.files if now != first]
        return [*changed, *self.packages, *self.variables]

    def with_history(self, first_seen: Mapping[str, str], renewals: Iterable[str]) -> "MetricSource":
        paths = {name: Path(self.root, name) for name in sorted(first_seen)}
        files = tuple((name, first_seen[name], file_hash(path)) for name, path in paths.items())
        helpers = [path for path in paths.values() if path.suffix == ".py" and path.is_file()]
        of_helpers = package_versions(module for path in helpers for module in imported_by(path, ""))
        packages = tuple(sorted({*self.packages, *of_helpers}))
        return replace(self, files=files, packages=packages, renewals=tuple(sorted(renewals)))


def find_source(name: str, folder: Path) -> MetricSource:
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
    hashes, trees, waiting, named = {}, [], [module], set()
    while waiting:
        named.add(current := waiting.pop())
        near = not installed or current.partition(".")[0] == module.partition(".")[0]
        if current not in hashes and near and (path := module_file(root, current)):
            content = read_bytes(path, 16 * MB)
            hashes[current] = hashlib.sha256(content).hexdigest()
            trees.append(tree := _parse(path, content))
            if current == module and not {function, "*"} & set(_names(tree)):
                raise InputError(f"{path} defines no `{function}`. Correct the metric's name.")
            package = current if path.name == "__init__.py" else current.rpartition(".")[0]
            waiting += [current.rpartition(".")[0], *_imports(tree, package)]
    modules, others = tuple(hashes), tuple(sorted(named - {*hashes, ""}))
    variables = sorted({name for tree in trees for name in _variables(tree)} & os.environ.keys())
    return MetricSource(
        str(root.resolve()),
        modules,
        digest(hashes.pop(module), sorted(hashes.items())),
        others,
        package_versions(
            name for name in others if installed or not module_file(root, name.partition(".")[0])
        ),
        tuple(f"${name} {digest(os.environ[name])}" for name in variables),
        tuple(sorted({text for tree in trees for text in _texts(tree) if text.endswith(_NATIVE_SUFFIXES)})),
    )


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


def _texts(tree: ast.AST) -> Iterator[str]:
    return (x.value for x in ast.walk(tree) if isinstance(x, ast.Constant) and isinstance(x.value, str))


def _variables(tree: ast.Module) -> Iterator[str]:
    """Yield the environment variables that it reads by a name that is written out."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("environ"):
            yield from _texts(node.slice)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("environ.get", "getenv")):
            yield from (text for first in node.args[:1] for text in _texts(first))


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
