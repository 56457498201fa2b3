"""The JSON of circuit-tracer and Neuronpedia, as a circuit of its features and errors. Links are not used."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any, NamedTuple

from circuitkit.circuits.graph import Graph
from circuitkit.circuits.pins import pins_in_url, pins_of
from circuitkit.circuits.traced import Traced
from circuitkit.circuits.units import transcoders_of
from circuitkit.errors import InputError, at, shown

KINDS = {
    "cross layer transcoder": "feature",  # the format calls a per-layer transcoder's feature so too
    "mlp reconstruction error": "error",
    "embedding": "embedding",
    "logit": "logit",
}
_HUB_PAGE = re.compile(r"https://huggingface\.co/([\w.-]+/[\w.-]+)/?")
_LOGIT_LABEL = re.compile(r'(?:output )?"(.*)" \(p=[^()]*\)', re.IGNORECASE | re.DOTALL)


class Reading(NamedTuple):
    """How a graph is to be read. None leaves each to its default."""

    pinned: bool | None = None  # true if `pins` has pinned nodes
    pins: str | None = None  # a URL
    positions: bool | None = None  # true


class _Node(NamedTuple):
    id: str
    kind: str
    name: str | None  # None if every circuit keeps it: an embedding, a logit, or what lies at the first token
    influence: float | None  # the share of all influence that it and the stronger nodes have
    label: str
    label_keys: tuple[str, ...]  # by which the viewer's versions refer to it when they label it
    activation: float | None
    probability: float


def is_attribution_graph(data: Mapping[str, Any]) -> bool:
    nodes = data.get("nodes")
    return isinstance(nodes, list) and any(isinstance(x, dict) and "feature_type" in x for x in nodes)


def from_attribution_graph(data: Mapping[str, Any], reading: Reading) -> Graph:
    metadata = _object(data.get("metadata"), "metadata")
    tokens, prompt = metadata.get("prompt_tokens"), metadata.get("prompt")
    if not (isinstance(tokens, list) and isinstance(prompt, str)):
        raise InputError("this attribution graph's `metadata` lacks `prompt` or `prompt_tokens`. Add them.")
    nodes = []
    for number, node in enumerate(data["nodes"], 1):
        with at(f"node {number}"):
            nodes.append(
                _node(node, len(tokens), "schema_version" in metadata, reading.positions is not False)
            )
    in_url = pins_in_url(reading.pins) if reading.pins else {}
    pins, finder = pins_of(_object(data.get("qParams") or {}, "qParams") | in_url), _Finder(nodes)
    kept = nodes
    if reading.pinned or (reading.pinned is None and "pinnedIds" in in_url):
        if not pins.pinned:
            raise InputError(
                "`pinned` is set, and the file has no pinned nodes. They are often only in the graph's URL: "
                "paste that as `pins`."
            )
        kept = finder.nodes(pins.pinned, "the pinned node")
    supernodes = {
        label: names
        for label, ids in pins.supernodes.items()
        if (names := _names(finder.nodes(ids, f"in the supernode {shown(label)}, the node")))
    }
    activations = [node.activation for node in nodes if node.kind == "feature" and node.activation]
    scan = metadata.get("scan")
    traced = Traced(
        prompt,
        len(tokens),
        {kind: Counter(node.kind for node in nodes)[kind] for kind in KINDS.values()},
        supernodes,
        _answer(nodes),
        median(activations) if activations else None,
        scan=scan if isinstance(scan, str) else "",
        scan_is_model=bool(metadata.get("info")) and "/" not in str(scan),
        doubts=tuple(finder.doubts),
    )
    transcoders = _transcoders(metadata, traced.scan)
    return Graph(
        _names(kept),
        scores=_scores(kept),
        groups={label: [name.partition("@")[0] for name in names] for label, names in supernodes.items()},
        background=["*"],
        dictionaries=transcoders_of(transcoders) if transcoders else {},
        labels=_labels(nodes, pins.labels),
        traced=traced,
    )


def _object(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"this attribution graph's `{key}` is {shown(value)}. It must be an object.")
    return value


def _node(node: Any, n_tokens: int, has_schema: bool, is_placed: bool) -> _Node:
    """A node's kind goes by its `feature_type`, since an error's id can look like a feature's."""
    node = _object(node, "node")
    if not (kind := KINDS.get(str(node.get("feature_type")))):
        raise InputError(
            f"it is of the type {shown(node.get('feature_type'))}, which circuitkit cannot score. Use a "
            "graph of transcoders' features and errors."
        )
    node_id, name = str(node.get("node_id")), None
    if kind in ("feature", "error"):
        layer, token = _whole(node, "layer"), _whole(node, "ctx_idx")
        if token >= n_tokens:
            raise InputError(f"its `ctx_idx` is {token}, and the prompt has {n_tokens} tokens. Correct it.")
        unit = "error" if kind == "error" else f"f{_feature_number(node, layer, token, has_schema)}"
        name = f"m{layer}.{unit}" + f"@{token - 1}" * is_placed if token else None
    feature = str(node.get("feature"))
    return _Node(
        node_id,
        kind,
        name,
        _number(node, "influence"),
        str(node.get("clerp") or ""),
        (f"{node.get('layer')}_{feature}_{node.get('ctx_idx')}", node_id, feature),
        _number(node, "activation"),
        _number(node, "token_prob") or 0,
    )


def _feature_number(node: Mapping[str, Any], layer: int, token: int, has_schema: bool) -> int:
    """The id has it in every version. Since schema 1, `feature` is its Cantor pair with the layer."""
    if in_id := re.fullmatch(rf"{layer}_([0-9]{{1,9}})_{token}", str(node.get("node_id"))):
        return int(in_id[1])
    pair = _whole(node, "feature")
    both = (math.isqrt(8 * pair + 1) - 1) // 2
    if not has_schema or (number := pair - both * (both + 1) // 2) != both - layer:
        raise InputError(
            f"its id, {shown(node.get('node_id'))}, does not say which feature it is. Write that as "
            "LAYER_FEATURE_POSITION."
        )
    return number


def _whole(node: Mapping[str, Any], key: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", str(node.get(key))):
        raise InputError(f"its `{key}` is {shown(node.get(key))}. It must be a whole number from 0.")
    return int(node[key])


def _number(node: Mapping[str, Any], key: str) -> float | None:
    if node.get(key) is None:
        return None
    try:
        if math.isfinite(value := float(node[key])):
            return value
    except (TypeError, ValueError):
        pass
    raise InputError(f"its `{key}` is {shown(node[key])}. It must be a number.")


class _Finder:
    """It finds nodes by their ids, and notes each id that two of them have."""

    def __init__(self, nodes: Iterable[_Node]) -> None:
        self._by_id, self.doubts = defaultdict[str, list[_Node]](list), dict[str, None]()
        for node in nodes:
            self._by_id[node.id].append(node)

    def nodes(self, ids: Iterable[str], what: str) -> list[_Node]:
        found = []
        for node_id in ids:
            if node_id not in self._by_id:
                raise InputError(f"{what} {shown(node_id)} is not in this graph. Use this graph's own pins.")
            if len(names := _names(self._by_id[node_id])) > 1:
                self.doubts[f"the id {node_id} stands for {' and '.join(names)}, so both are taken."] = None
            found += self._by_id[node_id]
        return found


def _names(nodes: Iterable[_Node]) -> list[str]:
    return sorted({node.name for node in nodes if node.name})


def _scores(nodes: Iterable[_Node]) -> dict[str, float]:
    """A node's score is the share of influence in all weaker nodes. With no positions, it is its best one."""
    named, scores = [node for node in nodes if node.name], dict[str, float]()
    if all(node.influence is None for node in named):
        return {}
    for node in named:
        if node.influence is None or not 0 <= node.influence <= 1.001:
            raise InputError(f"the node {shown(node.id)} has no `influence` from 0 to 1. Give it one.")
        scores[str(node.name)] = max(scores.get(str(node.name), 0), 1 - node.influence)
    return scores


def _labels(nodes: Iterable[_Node], given: Mapping[str, str]) -> dict[str, str]:
    """A label that a person gave counts before the file's own."""
    features = [(node.name.partition("@")[0], node) for node in nodes if node.name and node.kind == "feature"]
    labels = {name: node.label for name, node in features if node.label.strip()}
    return labels | {name: given[key] for name, node in features for key in node.label_keys if key in given}


def _answer(nodes: Iterable[_Node]) -> str | None:
    top = max(
        (node for node in nodes if node.kind == "logit"), key=lambda node: node.probability, default=None
    )
    label = top and _LOGIT_LABEL.fullmatch(top.label)
    return label[1] if label else None


def _transcoders(metadata: Mapping[str, Any], scan: str) -> str | None:
    """Neuronpedia names them under `info`. In circuit-tracer's own files, they are the `scan`."""
    info = _object(metadata.get("info") or {}, "info")
    if isinstance(named := info.get("transcoder_set"), str) and named:
        return named
    urls = info.get("source_urls")
    pages = (_HUB_PAGE.fullmatch(str(url)) for url in (urls if isinstance(urls, list) else ()))
    return next((page[1] for page in pages if page), scan if "/" in scan else None)
