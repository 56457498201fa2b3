"""Circuit files. To add a format, add a reader to READERS, or a shape to `from_data`."""

import hashlib
import io
import re
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from circuitkit.circuits.attribution_graphs import Reading, from_attribution_graph, is_attribution_graph
from circuitkit.circuits.directions import Directions
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.head_lists import check_not_neurons, plain_list
from circuitkit.circuits.names import edge_names, is_edge, placed_name, unit_kind
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.circuits.shape import Shape
from circuitkit.circuits.traced import Traced
from circuitkit.circuits.units import dictionaries_of, transcoders_of
from circuitkit.errors import InputError, at, choices, shown
from circuitkit.files import MB, parse_json, read_bytes, read_text
from circuitkit.memo import remembered

MAX_BYTES = 512 * MB
MAX_LAYERS_OR_HEADS = 1024
_KEYS = ("nodes", "edges", "removed", "scores", "model", "always", "groups", "found_on", "background")
_FINE_KEYS = ("dictionaries", "transcoders", "directions", "score_table", "labels", "traced")
_NOTES = ("name", "description", "source")
_NEURONS = (
    "this graph has neuron masks (`{}`). Those are coordinates of a node's output, and not the hidden units "
    "that `m3.n17` names, so circuitkit cannot keep them. Export it without them."
)
# The parts of a line that contain separators without being two names.
_GLUED = re.compile(r"\(\s*\d+\s*,\s*\d+\s*\)|(?i:mlp\s+\d+|resid\s+(?:start|end))| ?(?:->|@|\+|\.\.) ?")


def read_graph(path: Path, reading: Reading | None = None) -> Graph:
    """`reading` is for an attribution graph, and any other file is refused if it sets anything."""
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path}: not a kind of circuit file. Use one of: {', '.join(READERS)}.")
    if reading and (asked := [key for key, value in reading._asdict().items() if value is not None]):
        graph = _read_as_asked(path, reading, asked[0])
    else:
        graph = READERS[path.suffix.lower()](path)
    object.__setattr__(graph, "name", path.stem)  # it is ours alone, and `replace` would check it again
    dictionaries = {site: one.starting_at(path.parent) for site, one in graph.dictionaries.items()}
    object.__setattr__(graph, "dictionaries", dictionaries)
    return graph


def _read_json(path: Path) -> Graph:
    text = read_text(path, MAX_BYTES)
    with at(path):
        return from_data(parse_json(text), path.parent)


def _read_as_asked(path: Path, reading: Reading, key: str) -> Graph:
    text = read_text(path, MAX_BYTES) if path.suffix.lower() == ".json" else "{}"
    with at(path):
        if not (isinstance(data := parse_json(text), dict) and is_attribution_graph(data)):
            raise InputError(
                f"`{key}` is for the JSON of an attribution graph, which this is not. Remove it."
            )
        return from_attribution_graph(data, reading)


def _read_list(path: Path) -> Graph:
    lines = []
    for line in read_text(path, MAX_BYTES).splitlines():
        text = " ".join(line.partition("#")[0].split())
        text = _GLUED.sub(lambda match: match[0].replace(" ", "").replace(",", "\0"), text)
        lines.append([name.replace("\0", ",") for name in re.findall(r"""[^\s,;"']+""", text)])
    with at(path):
        check_not_neurons(name for line in lines for name in line)
    names = []
    for number, typed in enumerate(lines, 1):
        with at(f"{path}, line {number}"):
            for name in typed:
                names += edge_names(name) if is_edge(name) else [placed_name(name)]
    with at(path):
        if not names:
            raise InputError('the file names no node. For the empty circuit, use JSON: {"nodes": []}.')
        return plain_list(names)


def _read_torch(path: Path) -> Graph:
    content = read_bytes(path, MAX_BYTES)
    with at(path):
        if b"adjacency_matrix" in content and b"active_features" in content:
            raise InputError(
                "this is a pickled attribution graph, which only circuit-tracer can open safely. Write it as "
                "JSON there, with `create_graph_files`."
            )
        return from_data(
            remembered(["pt", 2, hashlib.sha256(content).hexdigest()], lambda: _unpickle(content))
        )


READERS: dict[str, Callable[[Path], Graph]] = {".json": _read_json, ".txt": _read_list, ".pt": _read_torch}


def from_data(data: Any, folder: Path = Path()) -> Graph:
    """Build a graph from parsed JSON. The path of its `directions` starts at `folder`."""
    if isinstance(data, list):
        return plain_list(_names(data, "the list"))
    if not isinstance(data, dict):
        raise InputError('expected {"nodes": [...]} or {"edges": [...]}. Write the circuit that way.')
    if is_attribution_graph(data):
        return from_attribution_graph(data, Reading())
    fields = {str(key).strip().lower(): value for key, value in data.items()}
    if len(fields) < len(data):
        raise InputError("two keys differ only in letter case. Keep one.")
    if "cfg" in fields:
        return _from_eap_ig(fields)
    if "node_scores" in fields:
        return Graph(scores=_mapping(fields["node_scores"], "node_scores"))
    if classes := _head_classes(data):
        return plain_list([head for heads in classes.values() for head in heads], classes)
    for key in fields:
        if key not in (*_KEYS, *_FINE_KEYS, *_NOTES):
            raise InputError(f"unknown key {shown(key)}. {choices(key, _KEYS + _FINE_KEYS + _NOTES)}")
    nodes, edges, removed = (_names(fields[k], f"`{k}`") if k in fields else None for k in _KEYS[:3])
    shape, d_model = _shape(fields["model"], "model") if "model" in fields else (None, None)
    groups = {
        k: _names(v, f"the group {shown(k)}") for k, v in _mapping(fields.get("groups", {}), "groups").items()
    }
    scores, always = (
        _mapping(fields.get("scores", {}), "scores"),
        _names(fields.get("always", []), "`always`"),
    )
    if "score_table" in fields and scores:
        raise InputError("it has both `scores` and a `score_table`. Keep one.")
    graph = Graph(
        nodes,
        edges,
        ScoreTable.from_data(fields["score_table"], shape) if "score_table" in fields else scores,
        removed,
        shape,
        d_model,
        always=always,
        groups=groups,
        found_on=_found_on(fields),
        background=_background(fields),
        dictionaries=_dictionaries(fields),
        labels=_mapping(fields.get("labels", {}), "labels"),
        traced=Traced.from_data(fields["traced"]) if "traced" in fields else None,
        directions=Directions.of(fields["directions"], folder) if "directions" in fields else None,
    )
    if graph.directions and "direction" not in map(unit_kind, graph.nodes or ()):
        raise InputError("it has `directions`, and names none. List one among its `nodes`, such as `r8.d0`.")
    return graph


def _dictionaries(fields: dict[str, Any]) -> dict[str, Any]:
    found = dictionaries_of(fields.get("dictionaries", {}))
    return found | transcoders_of(fields["transcoders"]) if "transcoders" in fields else found


def _head_classes(data: dict[Any, Any]) -> dict[str, list[str]]:
    """Read heads under the names of their classes, as papers' code has them.

    It is empty for any other object.
    """
    listed = {str(key): value for key, value in data.items() if str(key).strip().lower() not in _NOTES}
    names = [key.strip().lower() for key in listed]
    ours = (*_KEYS, *_FINE_KEYS)
    if any(name in ours or get_close_matches(name[:100], ours, cutoff=0.8) for name in names):
        return {}  # a slip in one of our own keys must not pass for a class
    if not all(isinstance(value, list) for value in listed.values()):
        return {}
    classes = {name: _names(heads, f"the class {shown(name)}") for name, heads in listed.items()}
    every = [head for heads in classes.values() for head in heads]
    return classes if every and not any(map(is_edge, every)) else {}


def _background(fields: dict[str, Any]) -> list[str]:
    listed = fields.get("background", [])
    return _names([listed] if isinstance(listed, str) else listed, "`background`")


def _found_on(fields: dict[str, Any]) -> frozenset[str]:
    """Write the marks as one text, so that they take one line of a file that people edit."""
    text = fields.get("found_on", "")
    if not isinstance(text, str) or not all(re.fullmatch("[0-9a-f]{24}", mark) for mark in text.split()):
        raise InputError("`found_on` is not as circuitkit wrote it. Restore it, or remove it.")
    return frozenset(text.split())


def _names(entries: Any, what: str) -> list[str]:
    if not isinstance(entries, list):
        raise InputError(f'{what} is not a list. Write it as ["a9.h6", ...].')
    names = []
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, list) and len(entry) == 2:
            if entry[0] == "pos_embeds":  # Edge Pruning's; learned positions are never ablated here
                continue
            entry = f"({entry[0]}, {entry[1]})" if str(entry[0]).isdigit() else f"{entry[0]}->{entry[1]}"
        if not isinstance(entry, str):
            raise InputError(f'entry {number} of {what} is {shown(entry)}. Write a name, such as "a9.h6".')
        names.append(entry)
    check_not_neurons(names)
    return names


def _mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"`{key}` is {shown(value)}. It must be an object of names and values.")
    return value


def _shape(config: Any, key: str) -> tuple[Shape, int | None]:
    try:
        layers, heads = (int(config[name]) for name in ("n_layers", "n_heads"))
        d_model = None if config.get("d_model") is None else int(config["d_model"])
    except (KeyError, TypeError, ValueError, IndexError, OverflowError):
        raise InputError(f"`{key}` needs the whole numbers n_layers and n_heads. Add them.") from None
    if not all(0 < count <= MAX_LAYERS_OR_HEADS for count in (layers, heads)):
        raise InputError(f"`{key}`: n_layers and n_heads must be from 1 to {MAX_LAYERS_OR_HEADS}.")
    parallel = _flag(config, "parallel_attn_mlp", key, default=False)
    if "layers" in config:
        return _irregular(config["layers"], layers, heads, parallel), d_model
    return Shape(layers, heads, parallel, not _flag(config, "attn_only", key, default=False)), d_model


def _irregular(layers: Any, n_layers: int, n_heads: int, parallel: bool) -> Shape:
    try:
        numbers = [[int(x) for x in layer] for layer in layers]
        if len(numbers) == n_layers and all(0 <= x <= n_heads for layer in numbers for x in layer):
            return Shape.of(numbers, parallel)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError("the model's `layers` is not as circuitkit wrote it. Restore it, or remove `model`.")


def _flag(entry: Any, key: str, owner: str, default: bool | None = None) -> bool:
    value = _mapping(entry, owner).get(key, default)
    if value not in (True, False, "0", "1"):
        raise InputError(f"{shown(owner)} has `{key}`: {shown(value)}. It must be true or false.")
    return value in (True, "1")


def _from_eap_ig(fields: dict[str, Any]) -> Graph:
    shape, d_model = _shape(fields["cfg"], "cfg")
    nodes, edges = (_mapping(fields.get(key), key) for key in ("nodes", "edges"))
    nodes = {name: {"in_graph": node} if isinstance(node, bool) else node for name, node in nodes.items()}
    for name, node in nodes.items():
        if _mapping(node, name).get("neurons") is not None:
            raise InputError(_NEURONS.format(f"nodes.{name}.neurons"))
    inner = {name: node for name, node in nodes.items() if name not in ("input", "logits")}
    unscored = [name for name, node in inner.items() if str(node.get("score")).lower() == "nan"]
    kept = [name for name, edge in edges.items() if _flag(edge, "in_graph", name)]
    scores = _scores(edges) or _scores({name: node for name, node in inner.items() if name not in unscored})
    always = unscored if scores and not is_edge(next(iter(scores))) else []
    common: dict[str, Any] = {"scores": scores, "shape": shape, "d_model": d_model, "always": always}
    common |= {"found_on": _found_on(fields), "background": _background(fields)}
    if "listed" in fields:
        graph = replace(from_data(_mapping(fields["listed"], "listed")), **common)
        if not (d_model and set(graph.fit(shape, d_model).edge_names()) == set(kept)):
            raise InputError(
                "`listed`, which circuitkit wrote, is not the circuit that `in_graph` marks. Remove `listed` "
                "to use those marks."
            )
        return graph
    if kept:
        return Graph(edges=kept, **common)
    if kept := [name for name, node in inner.items() if _flag(node, "in_graph", name)]:
        return Graph(nodes=kept, **common)
    return Graph(edges=None if scores else [], **common)


def _scores(entries: dict[str, Any]) -> dict[str, Any]:
    """EAP-IG writes 0 for every edge of a graph that it never scored."""
    scores = {name: entry["score"] for name, entry in entries.items() if entry.get("score") is not None}
    return scores if any(str(score).lstrip("-") not in ("0", "0.0") for score in scores.values()) else {}


def _unpickle(content: bytes) -> dict[str, Any]:
    """Read a `.pt` file as the JSON that says the same."""
    import torch

    try:
        data = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # noqa: BLE001 - the unpickler raises many kinds, and each means the same
        raise InputError(
            f"torch cannot load this as plain data ({type(error).__name__}): it is damaged, or holds "
            "objects that would run code. Save it again with only lists, dicts and tensors."
        ) from None
    if isinstance(data, list | tuple):
        return {"removed": _names(list(data), "the list")}
    if isinstance(data, dict) and "node_scores" in data:
        scores = _mapping(data["node_scores"], "node_scores")
        return {
            "node_scores": {str(k): str(v.tolist() if torch.is_tensor(v) else v) for k, v in scores.items()}
        }
    if not isinstance(data, dict) or "edges_in_graph" not in data:
        raise InputError("expected an EAP-IG graph or a list of the nodes pruned away. Export one of those.")
    if data.get("neurons_in_graph") is not None:
        raise InputError(_NEURONS.format("neurons_in_graph"))
    try:
        return _tensors_as_eap_ig(data)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"this EAP-IG graph's parts are missing or do not match ({error}). Export it again."
        ) from None


def _tensors_as_eap_ig(data: dict[str, Any]) -> dict[str, Any]:
    shape, d_model = _shape(data["cfg"], "cfg")
    sources, readers = _names(data["src_nodes"], "src_nodes"), _names(data["dst_nodes"], "dst_nodes")
    edges = {}
    rows = zip(sources, data["edges_scores"].tolist(), data["edges_in_graph"].tolist(), strict=True)
    for source, scores, flags in rows:
        for reader, score, kept in zip(readers, scores, flags, strict=True):
            for name in edge_names(f"{source}->{reader}"):
                start, end = shape.ends(name)
                if start < shape.n_sources(end):  # the other cells are no edges, and may be set
                    edges[name] = {"score": score, "in_graph": bool(kept)}
    nodes: dict[str, dict[str, Any]] = {
        name: {"in_graph": bool(kept)}
        for name, kept in zip(sources, data["nodes_in_graph"].tolist(), strict=True)
    }
    if data.get("nodes_scores") is not None:
        for name, score in zip(sources, data["nodes_scores"].tolist(), strict=True):
            nodes[name]["score"] = score
    return {"cfg": describe_shape(shape, d_model), "nodes": nodes, "edges": edges}


def describe_shape(shape: Shape, d_model: int | None) -> dict[str, Any]:
    return {
        "n_layers": shape.n_layers,
        "n_heads": shape.n_heads,
        "parallel_attn_mlp": shape.parallel,
        "d_model": d_model,
        **({} if shape.mlps else {"attn_only": True}),
        **({"layers": shape.irregular_as_data()} if shape.irregular else {}),
    }
