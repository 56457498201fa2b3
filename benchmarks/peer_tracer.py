"""circuit-tracer's side of `attribution_graphs`. It runs in the peers' environment, without circuitkit."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import yaml
from circuit_tracer import ReplacementModel, attribute
from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set
from circuit_tracer.utils import create_graph_files

STRENGTH = 2.0


def loaded(folder: Path) -> Any:
    config = yaml.safe_load((folder / "config.yaml").read_text())
    keys = {key: config[key] for key in ("feature_input_hook", "feature_output_hook")}
    keys |= {"scan": f"./{folder.name}", "dtype": torch.float32, "lazy_encoder": False, "lazy_decoder": False}
    if config["model_kind"] == "cross_layer_transcoder":
        transcoders = load_clt(str(folder), **keys)
    else:
        files = {int(path.stem.split("_")[1]): str(path) for path in folder.glob("layer_*.safetensors")}
        transcoders = load_transcoder_set(files, **keys)
    return ReplacementModel.from_pretrained_and_transcoders(config["model_name"], transcoders)


def changed(model: Any, prompt: str, features: list[dict[str, Any]], answers: list[int]) -> dict[str, float]:
    """Return the logit difference with these features set to 0 and, if they are of one layer, steered."""
    places = [(int(node["layer"]), node["ctx_idx"], int(node["node_id"].split("_")[1])) for node in features]
    values = {"knockout-zero": [0.0] * len(places)}
    if len({layer for layer, _, _ in places}) == 1:  # then none of them changes another
        values[f"steer {STRENGTH:g}"] = [node["activation"] + STRENGTH for node in features]
    found = {}
    for name, some in values.items():
        interventions = [(*place, value) for place, value in zip(places, some, strict=True)]
        tokens = model.ensure_tokenized(prompt)  # a text would be given a second BOS
        logits = model.feature_intervention(tokens, interventions, freeze_attention=False)[0][0, -1]
        found[name] = float(logits[answers[0]] - logits[answers[1]])
    return found


def traced(folder: Path, prompt: str, answers: list[int]) -> list[dict[str, dict[str, float]]]:
    """Write a graph, with a supernode for the strongest features of each layer and one for all of those.

    Return their values in float32, and then in float64, which shows how far rounding alone moves them.
    """
    model, path = loaded(folder), folder.with_suffix(".json")
    create_graph_files(attribute(prompt, model, max_n_logits=3, batch_size=64), folder.name, folder.parent)
    graph = json.loads(path.read_text())
    features = [node for node in graph["nodes"] if node["feature_type"] == "cross layer transcoder"]
    ids = [node["node_id"] for node in graph["nodes"]]
    strongest = sorted((x for x in features if ids.count(x["node_id"]) == 1), key=lambda x: x["influence"])[
        :12
    ]
    layers = sorted({node["layer"] for node in strongest})
    supernodes = {f"layer {layer}": [x for x in strongest if x["layer"] == layer] for layer in layers}
    supernodes["strongest 12"] = strongest
    graph["qParams"]["supernodes"] = [
        [name, *(x["node_id"] for x in some)] for name, some in supernodes.items()
    ]
    path.write_text(json.dumps(graph))
    return [
        {
            name: changed(model.to(dtype, print_details=False), prompt, some, answers)
            for name, some in supernodes.items()
        }
        for dtype in (torch.float32, torch.float64)
    ]


if __name__ == "__main__":
    folders, prompt, answers, out = json.load(sys.stdin)
    Path(out).write_text(json.dumps({folder: traced(Path(folder), prompt, answers) for folder in folders}))
