"""A Hugging Face model's modules as plain data, which a family can read without transformers being imported.

Importing transformers takes longer than a small study does. A skeleton is made once for each model and
remembered. Its tensors are read from the checkpoint as a family asks for them.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

ModuleData = dict[str, Any]


def describe_module(module: Any, keys: Mapping[str, str], prefix: str = "") -> ModuleData:
    """`keys` has each parameter's name in the checkpoint."""
    plain = {n: v for n, v in vars(module).items() if isinstance(v, int | float | str | None) and n[0] != "_"}
    children = ((name, child) for name, child in module._modules.items() if child is not None)
    return {
        "plain": plain | {"kind": type(module).__name__},
        "parameters": {
            name: None if x is None else keys[prefix + name] for name, x in module._parameters.items()
        },
        "buffers": {name: x.tolist() for name, x in module._buffers.items() if x is not None and x.ndim < 2},
        "children": {name: describe_module(child, keys, f"{prefix}{name}.") for name, child in children},
    }


class Skeleton:
    """It answers as the module does."""

    def __init__(self, data: ModuleData, read: Callable[[str], torch.Tensor], device: torch.device) -> None:
        vars(self).update(data["plain"], _data=data, _read=read, _device=device)
        self._modules = {name: Skeleton(child, read, device) for name, child in data["children"].items()}

    def __getattr__(self, name: str) -> Any:
        if name in self._modules:
            return self._modules[name]
        if name in self._data["parameters"]:
            return (key := self._data["parameters"][name]) and self._read(key)
        if name in self._data["buffers"]:
            return torch.tensor(self._data["buffers"][name], device=self._device)
        raise AttributeError(name)

    def __iter__(self) -> Iterator["Skeleton"]:
        return iter(self._modules.values())
