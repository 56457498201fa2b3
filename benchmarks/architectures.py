"""Try every causal model type that TransformerLens's bridge has, and write the table of docs/models.md."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformers.models.auto import modeling_auto

from benchmarks import gpt2
from benchmarks.tiny_models import tiny_config, tiny_model
from circuitkit import Graph, InputError
from circuitkit.circuits.circuit import full
from circuitkit.engine.network import Network
from circuitkit.engine.session import Session
from circuitkit.metrics.functions import logit_diff
from circuitkit.models.bridging import load_bridged
from circuitkit.models.card import describe
from circuitkit.models.configs import check_causal, empty_model
from circuitkit.models.locate import locate
from circuitkit.prompts.example import Example

PAGE, VOCAB = Path(__file__).parents[1] / "docs/models.md", 300
START, END = "<!-- benchmarks.architectures writes from here -->", "<!-- to here -->"
PAIR = Example((1, 5, 9, 2, 7, 3, 8, 4), (1, 5, 6, 2, 9, 9, 8, 4), (11,), (12,))


def outcome(model_type: str, tokenizer: Any) -> str:
    """Save a tiny random model, load it as a study would, and score the circuit of all of its edges."""
    check_causal(tiny_config(model_type, VOCAB).get_text_config())
    if empty_model(tiny_config(model_type, VOCAB)).num_parameters() > 100_000_000:
        raise MemoryError
    model = tiny_model(model_type, VOCAB)
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        card = describe(located := locate(folder, None, Path()))
        network = load_bridged(located, "float32", torch.device("cpu"))
    every_edge = Graph(edges=full(card.shape).edge_names()).fit(card.shape, card.d_model)
    [[ours]] = Session(network, logit_diff).score([PAIR], [every_edge])
    logits = model(torch.tensor([PAIR.clean]), use_cache=False).logits[0, -1]
    if not abs(ours - (theirs := float(logits[11] - logits[12]))) < 1e-3:
        raise SystemExit(f"{model_type} gives {ours}, and its own forward pass {theirs}.")
    return f"works{_remarks(network)}"


def _remarks(network: Network) -> str:
    pairs = [
        (shape, layer.mlp.units) for shape, layer in zip(network.shape.layers, network.layers, strict=True)
    ]
    remarks = {
        "experts": any(units.n_experts for _, units in pairs),
        "heads that have one reader": any(not shape.has_qkv for shape, _ in pairs),
        "MLPs that are only kept whole": any(shape.has_mlp and not any(units) for shape, units in pairs),
    }
    own = [remark for remark, holds in remarks.items() if holds]
    return f", with {' and '.join(own)}" if own else ""


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2.MODEL).train_new_from_iterator(
        ["a b c"], VOCAB, show_progress=False
    )
    bridged = {name.casefold(): name for name in SUPPORTED_ARCHITECTURES}
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    types = sorted({kind for table in tables for kind, name in table.items() if name.casefold() in bridged})
    by_outcome = defaultdict(list)
    for kind in types:
        try:
            result = outcome(kind, tokenizer)
        except InputError as error:
            result = "refused: " + re.sub(r".*(run it|scored on it): |\. Use another model\.", "", str(error))
        except Exception as error:  # noqa: BLE001 - each config rejects a size in its own way
            result = "not tried: no tiny one could be built"
            print(repr(error))
        print(kind, result, flush=True)
        by_outcome[result].append(kind)
    own = {name.casefold() for name in dir(transformers)}
    foreign = {
        name.removesuffix("ForCausalLM")
        for key, name in bridged.items()
        if name.endswith("ForCausalLM") and key not in own
    }
    by_outcome["not tried: the bridge has an adapter of this name, and transformers has no class"] = sorted(
        foreign
    )
    n_working = sum(len(kinds) for result, kinds in by_outcome.items() if result.startswith("works"))
    lines = [
        f"Of the {len(types)} types that both transformers and the bridge have, {n_working} work.",
        "",
        "| outcome | `model_type` |",
        "|---|---|",
    ]
    for result in sorted(by_outcome, key=lambda result: ("wrn".index(result[0]), result)):
        lines.append(f"| {result} | {', '.join(f'`{kind}`' for kind in by_outcome[result])} |")
    before, _, after = re.split(f"{START}(?s:(.*)){END}", PAGE.read_text())
    PAGE.write_text(before + "\n".join([START, *lines, "", END]) + after)


if __name__ == "__main__":
    main()
