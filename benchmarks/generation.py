"""Generating under an intervention, beside transformers' own batched `generate`."""

from dataclasses import replace
from functools import partial

import numpy
import torch
from transformers import AutoModelForCausalLM

from benchmarks.measure import Work, best_of, print_machine, print_table
from circuitkit import Graph, data
from circuitkit.circuits.positions import END
from circuitkit.engine.means import compute_means
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.texts.generation import Prompt, generate
from circuitkit.engine.texts.one_pass import Intervened
from circuitkit.engine.units.splitter import Splitter, units_in
from circuitkit.interventions import is_splice
from circuitkit.models.card import describe
from circuitkit.models.locate import locate
from circuitkit.models.placement import Loading
from circuitkit.models.resident import resident
from circuitkit.prompts.decoding import Decoding
from circuitkit.prompts.example import Example

MODEL, N_PROMPTS, N_NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 24, 32


def theirs(examples: list[Example]) -> Work:
    model, width = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        max(len(x.clean) for x in examples),
    )
    padded = torch.tensor([[-1] * (width - len(x.clean)) + list(x.clean) for x in examples])
    settings = {"max_new_tokens": N_NEW, "min_new_tokens": N_NEW, "do_sample": False, "pad_token_id": 0}
    return partial(model.generate, padded.clamp(min=0), attention_mask=(padded >= 0).long(), **settings)


def ours(network: Network, examples: list[Example]) -> dict[str, Work]:
    heads = Graph([f"a{layer}.h1" for layer in (5, 11, 17, 23, 29)])
    direction = Graph(["r*.d0"], directions=numpy.ones(network.d_model))
    cases = {
        "a direction in one layer": (replace(direction, nodes=["r20.d0"]), "steer 1"),
        "a direction in every layer": (direction, "knockout-zero"),
        "5 heads": (heads, "knockout-mean"),
        "all but 5 heads": (Graph(removed=heads.nodes), "patching"),
    }
    means, prompts = compute_means(network, examples), [Prompt(x, 0) for x in examples]
    works: dict[str, Work] = {}
    for name, (graph, how) in cases.items():
        circuit = graph.fit(network.shape, network.d_model, as_listed=is_splice(how))
        one = Intervened(Splitter(network, units_in([circuit])), circuit, Replacer(how, means), END)
        works[f"{name}, {how}"] = partial(generate, one, prompts, Decoding(N_NEW), ())
    return works


def main() -> None:
    print_machine()
    located, lines = (
        locate(MODEL, None, data.FOLDER),
        (data.FOLDER / "studies/apology/complaints.txt").read_text(),
    )
    prompts = [describe(located).tokens.prompt(line, True) for line in lines.splitlines()[:N_PROMPTS]]
    examples = [Example(x, (x[0], *x[:0:-1]), start=1) for x in prompts]
    unit, columns = theirs(examples), []
    for backend in ("fast", "general"):
        works = ours(resident(Loading(located, "float32", backend, None), None), examples)
        times = best_of(works | {"": unit}, rounds=2)
        columns.append([times[name] / times[""] for name in works])
    title = f"Times `generate`, which takes {times['']:.2f} s for {N_NEW} tokens after {N_PROMPTS} prompts"
    print_table(title, ["intervention", "fast", "general"], zip(works, *columns, strict=True))


if __name__ == "__main__":
    main()
