"""What a manifest knows of a result beside its fixed columns.

In Python these facts are typed records. On disk they are text in the open column `tags`, so that a new
analysis needs no new store format. This file alone turns one into the other.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import NoneType, UnionType
from typing import Any, Self, get_args


@dataclass(frozen=True)
class Facts:
    """A subclass lists its facts as fields. Lists and dicts are stored as JSON, and None is not stored."""

    def as_tags(self) -> dict[str, str]:
        values = vars(self).items()
        return {
            name: json.dumps(value) if isinstance(value, list | dict) else str(value)
            for name, value in values
            if value is not None
        }

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> Self:
        """Read the tags that are fields of this record. A field that an earlier run lacks has its default."""
        return cls(**{name: _parse(tags[name], kind) for name, kind in _types(cls).items() if name in tags})


def _types(record: type[Facts]) -> dict[str, Any]:
    """Return each field's type, without any `| None`."""
    kinds = {field.name: field.type for field in fields(record)}
    return {
        name: next(x for x in get_args(kind) if x is not NoneType) if isinstance(kind, UnionType) else kind
        for name, kind in kinds.items()
    }


def _parse(text: str, kind: Any) -> Any:
    if kind is bool:
        return text == "True"
    return kind(text) if kind in (str, int, float) else json.loads(text)
