"""YAML within limits, with every scalar left as text: a revision `1e5` or a column `no` stays as typed."""

from typing import Any

import yaml

from circuitkit.errors import InputError, shown

MAX_DEPTH = 20
MAX_ALIASES = 100
MAX_VALUES = 200_000
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def parse_yaml(text: str) -> Any:
    try:
        _check_limits(text)
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(
            f"{line}invalid YAML ({error.problem}). Indent with spaces, and put quotes round a value that "
            "starts with * or contains `: `."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"invalid YAML ({str(error).splitlines()[0]}). Remove that character.") from None
    budget = MAX_VALUES

    def value(node: yaml.Node, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > MAX_DEPTH:
            raise InputError(f"the study has over {MAX_VALUES:,} values or {MAX_DEPTH} levels. Use globs.")
        if isinstance(node, yaml.SequenceNode):
            return [value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in ("", "~", "null") else node.value
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            place = f"line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a name. Write `key: value`.")
            if key.value in own:
                raise InputError(f"{place}: the key {shown(key.value)} appears twice. Keep one.")
            if key.value == "<<" and isinstance(item, yaml.MappingNode):
                merged |= value(item, depth + 1)
            else:
                own[key.value] = value(item, depth + 1)
        return merged | own

    return None if root is None else value(root, 0)


def _check_limits(text: str) -> None:
    depth = aliases = 0
    for count, event in enumerate(yaml.parse(text, _Loader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH or aliases > MAX_ALIASES or count > 2 * MAX_VALUES:
            raise InputError(
                f"the study is past a limit: {MAX_DEPTH} levels of nesting, {MAX_ALIASES} aliases or "
                f"{MAX_VALUES:,} values. Write it more plainly, with globs for the circuits."
            )
