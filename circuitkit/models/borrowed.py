"""Reading a TransformerLens model that a caller holds, without changing it."""

from typing import Any

import torch

from circuitkit.engine.weights import Weights
from circuitkit.errors import InputError
from circuitkit.models import probe
from circuitkit.models.card import token_facts
from circuitkit.models.families import family
from circuitkit.prompts.tokens import Tokens


def borrow(model: Any) -> tuple[Weights, Tokens]:
    if not hasattr(model, "original_model"):
        raise InputError(
            f"a {type(model).__name__} is not a TransformerLens model. Load one with "
            "`TransformerBridge.boot_transformers(name)`."
        )
    wrapped = model.original_model
    config, tokenizer = wrapped.config, model.tokenizer
    weights: Weights = family(config).read(wrapped)
    facts = token_facts(tokenizer, config)
    if tokenizer.init_kwargs.get("bos_token") is None:
        facts["bos"] = None  # TransformerLens lends the EOS token to a tokenizer that has no BOS
    dtype = weights.layers[0].attention.w_out.dtype
    weights = weights.to(weights.device, dtype)
    tokens = probe.probe_tokens(config.vocab_size, config.max_position_embeddings)
    training = [module for module in {*model.modules(), *wrapped.modules()} if module.training]
    try:
        for module in training:
            module.training = False
        logits = model(torch.tensor([tokens], device=weights.device))[0]
    finally:
        for module in training:
            module.training = True
    probe.check(weights, tokens, logits)
    return weights, Tokens(**facts)
