"""Node and edge names as tools and papers spell them, and our own spelling of each."""

import math
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from circuitkit.circuits.positions import EVERYWHERE, Where, parse_place, positions_in
from circuitkit.circuits.shape import Shape
from circuitkit.errors import InputError, shown

_N = "([0-9]{1,4})"
_HEADS = [re.compile(p) for p in (rf"a?{_N}\.h?{_N}", rf"l{_N}\.?h{_N}", rf"\({_N},{_N}\)")]
_MLP = re.compile(rf"m(?:lp)?[._]?{_N}")
_UNIT = re.compile(
    r"(?P<site>[amr])([0-9]{1,4}|(?<=r)-1|\*(?=\.d))\."
    r"(?:(?P<letter>[nfed])(?P<number>[0-9]{1,9})|(?P<word>error|shared))"
)
_UNIT_KINDS = {"n": "neuron", "f": "feature", "error": "feature", "e": "expert", "shared": "expert"}
_UNIT_KINDS |= {"d": "direction"}
EVERY_LAYER = "*"  # as in `r*.d0`
_ONLY_IN_MLPS = ("neuron", "expert")
_ENDS = dict.fromkeys(("input", "residstart", "tok_embeds"), "input")
_ENDS |= dict.fromkeys(("logits", "residend", "resid_post"), "logits")
_READER = re.compile(r"(.*)(?:<([qkv])>|\.([qkv]))", re.IGNORECASE)


@lru_cache(maxsize=1 << 14)
def node_name(text: str) -> str:
    """`L9H9`, `9.9`, `(9, 9)` and `A9.9` are `a9.h9`; `MLP 2` is `m2`."""
    squeezed = "".join(text.lower().split())
    if squeezed in _ENDS:
        return _ENDS[squeezed]
    if not re.search(r"[0-9]\s+[0-9]", text):
        if mlp := _MLP.fullmatch(squeezed):
            return f"m{int(mlp[1])}"
        for pattern in _HEADS:
            if head := pattern.fullmatch(squeezed):
                return f"a{int(head[1])}.h{int(head[2])}"
        if unit := _UNIT.fullmatch(squeezed):
            ending = unit["word"] or f"{unit['letter']}{int(unit['number'])}"
            name = f"{unit['site']}{unit[2] if unit[2] == EVERY_LAYER else int(unit[2])}.{ending}"
            if unit["site"] == "m" or unit_kind(name) not in _ONLY_IN_MLPS:
                return name
    raise InputError(
        f"{shown(text)} is not a node. Write a head as `a9.h6`, an MLP as `m3`, a neuron as `m3.n17`, an "
        "expert as `m3.e5`, a feature as `r5.f120` and a direction as `r8.d0`."
    )


def unit_kind(name: str) -> str | None:
    """Return "neuron", "expert", "feature" or "direction" for a unit. An error counts as a feature."""
    ending = name.partition("@")[0].partition(".")[2]
    return None if is_edge(name) else _UNIT_KINDS.get(ending.rstrip("0123456789"))


def is_unit(name: str) -> bool:
    return unit_kind(name) is not None


def owner_of(name: str) -> str:
    """Return the MLP of a neuron or an expert, and any other name as it is."""
    return name.partition(".")[0] if unit_kind(name) in _ONLY_IN_MLPS else name


def placed_name(text: str) -> str:
    """Read a node with an optional `@position`."""
    node, mark, position = text.partition("@")
    name = node_name(node)
    if not mark:
        return name
    if name in _ENDS:
        raise InputError(f"{shown(text)}: `{name}` is always kept, at every position. Remove the `@`.")
    return _at(name, position)


def _at(name: str, position: str) -> str:
    if position.strip().startswith("!"):
        return names_at(name, Where(frozenset(positions_in(position)), inverted=True))[0]
    return f"{name}@{parse_place(position)}"


def place_of(name: str) -> tuple[str, Where]:
    """Return the node or edge, and its positions. Their letter case does not matter."""
    node, mark, text = name.partition("@")
    if not mark:
        return node, EVERYWHERE
    return node, Where(frozenset(positions_in(text.casefold())), inverted=text.startswith("!"))


def places_of(names: Iterable[str]) -> dict[str, Where]:
    """What is listed twice is kept at both."""
    places: dict[str, Where] = {}
    for name, where in map(place_of, names):
        places[name] = places[name] | where if name in places else where
    return places


def names_at(node: str, where: Where) -> list[str]:
    """Say how a file lists a node at these positions."""
    if where == EVERYWHERE:
        return [node]
    if where.inverted:
        return [f"{node}@" + "".join(f"!{position}" for position in sorted(where.positions))]
    return [f"{node}@{position}" for position in sorted(where.positions)]


def is_edge(text: str) -> bool:
    return "->" in text


def edge_names(text: str) -> list[str]:
    """Return the edges that `text` stands for: three where it ends at a head with no q, k or v."""
    edge, mark, position = text.partition("@")
    source, arrow, reader = edge.partition("->")
    if not arrow and is_edge(text):
        raise InputError(f"{shown(text)}: an edge's position comes last, as in `m0->a5.h5<q>@end`. Move it.")
    if not arrow:
        raise InputError(f"{shown(text)} is not an edge. Write it as `m0->a5.h5<q>` or `a9.h9->logits`.")
    names = [f"{_whole_node(source)}->{name}" for name in _reader_names(reader.strip())]
    return [_at(name, position) for name in names] if mark else names


@lru_cache(maxsize=1 << 14)
def _whole_node(text: str) -> str:
    if is_unit(name := node_name(text)):
        raise InputError(f"`{name}` has no edges: {unit_kind(name)}s belong to node circuits. List nodes.")
    return name


@lru_cache(maxsize=1 << 14)
def _reader_names(text: str) -> tuple[str, ...]:
    match = _READER.fullmatch(text)
    name = _whole_node(match[1] if match else text)
    if name.startswith("a"):
        return tuple(f"{name}<{kind}>" for kind in ((match[2] or match[3]).lower() if match else "qkv"))
    if match:
        raise InputError(f"{shown(text)}: only a head has q, k and v. Write `{name}`.")
    return (name,)


def with_single_readers(names: Collection[str], shape: Shape) -> dict[str, str]:
    """Map names to the model's own. A head that has no q, k and v has one edge in place of three."""
    own = {}
    for name in names:
        single = re.sub("<[qkv]>", "", name)
        if single == name or shape.has_qkv(shape.node(ends_of(name)[1])):
            own[name] = name
        elif all(other in names for other in edge_names(single)):
            own[name] = single
        else:
            raise InputError(
                f"`{ends_of(name)[1]}` has no separate q, k and v, so it has one input. Write `{single}`."
            )
    return own


def ends_of(edge: str) -> tuple[str, str]:
    """Return the two nodes of an edge in our spelling."""
    source, _, reader = edge.partition("@")[0].partition("->")
    return source, reader.partition("<")[0]


def stage_of(node: str, parallel: bool = False) -> float:
    """A node reads those of a lower stage. This is the graph's order for names that have no model."""
    if node in ("input", "logits"):
        return -1 if node == "input" else math.inf
    layer = int(node[1:].partition(".")[0].replace(EVERY_LAYER, "0"))
    if node.startswith("r"):
        return layer + 0.75
    return layer + 0.5 if node.startswith("m") and not parallel else layer


def edges_among(nodes: Collection[str], shape: Shape | None) -> set[str]:
    """Return all the edges that join these heads and MLPs, `input` and `logits`."""
    stages = {node: stage_of(node, bool(shape and shape.parallel)) for node in (*nodes, "input", "logits")}
    readers = {reader: stage for node, stage in stages.items() for reader in _reader_names(node)}
    edges = {
        f"{node}->{reader}"
        for node, own in stages.items()
        for reader, stage in readers.items()
        if own < stage
    }
    return set(with_single_readers(edges, shape).values()) if shape and shape.irregular else edges


def pruned_names(edges: Collection[str]) -> list[str]:
    """Return the edges that lie on a path from the input to the logits.

    It takes no model, however large the names' numbers.
    """
    ordered = sorted(edges, key=lambda edge: stage_of(ends_of(edge)[1]))
    fed, read, kept = {"input"}, {"logits"}, []
    for source, target in map(ends_of, ordered):
        if stage_of(source) >= stage_of(target):
            raise InputError(
                f"`{target}` cannot read `{source}`, which is not computed before it. Remove that edge."
            )
        if source in fed:
            fed.add(target)
    for edge in reversed(ordered):
        source, target = ends_of(edge)
        if source in fed and target in read:
            read.add(source)
            kept.append(edge)
    return kept
