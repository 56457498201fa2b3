"""Train a small mixture so that known experts carry a task, and see which discovery methods find them.

The model first learns two lookups with all of its weights. It then learns a third with only the planted
experts and their rows of the routers, so nothing else in it can know that one's answers.
"""

import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from scipy.stats import pearsonr

from benchmarks.measure import print_machine, print_table
from circuitkit import Graph, Pipeline
from circuitkit.api.score import Score

N_WORDS, N_LAYERS, N_EXPERTS, N_SEEDS = 40, 3, 8, 5
RELATIONS = ("colour", "city", "secret")  # the last is the task
WORDS = ["<s>", "of", "is", *RELATIONS, *(f"w{number}" for number in range(N_WORDS))]
METHODS = ("exact", "eap", "eap-ig")


def tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    own = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<s>"))
    own.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=own, bos_token="<s>")


def train(model: Any, facts: dict[str, str], masks: dict[str, torch.Tensor] | None, n_steps: int) -> float:
    """Train the weights that `masks` marks, or all. Return the share of the facts that it then knows."""
    prompts = torch.tensor([[WORDS.index(word) for word in ["<s>", *prompt.split()]] for prompt in facts])
    answers = torch.tensor([WORDS.index(answer) for answer in facts.values()])
    trained = {
        name: x.requires_grad_()
        for name, x in model.requires_grad_(False).named_parameters()
        if masks is None or name in masks
    }
    adam = torch.optim.Adam(trained.values(), 5e-3)
    for _ in range(n_steps):
        out = model(prompts, output_router_logits=True)
        adam.zero_grad()
        (
            torch.nn.functional.cross_entropy(out.logits[:, -1], answers)
            + 0.02 * out.aux_loss * (masks is None)
        ).backward()
        for name in masks or ():
            trained[name].grad *= (masks or {})[name]
        adam.step()
    return float((model(prompts).logits[:, -1].argmax(1) == answers).float().mean())


def planted_model(seed: int) -> tuple[Any, list[str], list[dict[str, str]], float]:
    """Return the model, its planted experts, the task's rows, and its accuracy on them."""
    from transformers import AutoModelForCausalLM, MixtralConfig

    rng, words = random.Random(seed), WORDS[-N_WORDS:]
    torch.manual_seed(seed)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MixtralConfig(
        **sizes, vocab_size=len(WORDS), num_hidden_layers=N_LAYERS, num_local_experts=N_EXPERTS
    )
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    *known, task = (
        {f"{name} of {a} is": b for a, b in zip(words, rng.sample(words, N_WORDS), strict=True)}
        for name in RELATIONS
    )
    train(model, known[0] | known[1], None, 150)
    planted, masks = [(layer, rng.randrange(N_EXPERTS)) for layer in (1, 2)], {}
    for layer, expert in planted:
        for name, weight in model.model.layers[layer].mlp.named_parameters(f"model.layers.{layer}.mlp"):
            masks[name] = (torch.arange(N_EXPERTS) == expert).view(-1, *[1] * (weight.ndim - 1))
    accuracy = train(model, task, masks, 300)
    pairs = [(prompt, other) for prompt in task for other in rng.sample(sorted(set(task) - {prompt}), 3)]
    rows = [
        {"clean": a, "corrupt": b, "correct": f" {task[a]}", "incorrect": f" {task[b]}"} for a, b in pairs
    ]
    return (
        model.eval().requires_grad_(False),
        [f"m{layer}.e{expert}" for layer, expert in planted],
        rows,
        accuracy,
    )


def main() -> None:
    print_machine()
    table = []
    for seed in range(N_SEEDS):
        model, planted, rows, accuracy = planted_model(seed)
        with TemporaryDirectory() as folder:
            pipe = Pipeline(model, rows, output_dir=Path(folder), tokenizer=tokenizer(), quiet=True)
            graphs = {method: pipe.discover(method, "expert", nodes=len(planted)) for method in METHODS}
            alone = pipe.score(Graph(planted, background=["a*", "m0"]))
            assert isinstance(alone, Score)
        exact = list(graphs["exact"].scores.values())
        found = [len(set(planted) & set(graphs[method].nodes or ())) for method in METHODS]
        agreement = [pearsonr(exact, list(graphs[method].scores.values()))[0] for method in METHODS[1:]]
        table.append([" ".join(planted), accuracy, alone.faithfulness, *found, *agreement])
    header = [
        "planted",
        "accuracy",
        "their F",
        *(f"found by {x}" for x in METHODS),
        *(f"r of {x} with exact" for x in METHODS[1:]),
    ]
    print_table(f"The best 2 of {N_LAYERS * N_EXPERTS} experts", header, table)


if __name__ == "__main__":
    main()
