"""Loading a model through TransformerLens, as plain tensors that have passed the probe."""

import gc
from typing import Any

import torch

from circuitkit.engine.ops import with_packed_mlps
from circuitkit.engine.weights import Weights
from circuitkit.errors import InputError, at
from circuitkit.models import probe
from circuitkit.models.families import family
from circuitkit.models.locate import Located, files_of
from circuitkit.models.quiet import quiet_libraries


class _Loader:
    """TransformerLens's `model_class`. It sees the Hugging Face model before that is wrapped."""

    tokens: tuple[int, ...]
    logits: torch.Tensor

    def from_pretrained(self, source: str, **options: Any) -> Any:
        from transformers import AutoModelForCausalLM

        model, info = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True, **options)
        if missing := sorted(info["missing_keys"]):
            raise InputError(
                f"its checkpoint lacks {len(missing)} tensors, such as `{missing[0]}`, which would be drawn "
                "at random. Use a complete causal language model."
            )
        self.tokens = probe.probe_tokens(model.config.vocab_size, model.config.max_position_embeddings)
        with torch.no_grad():
            self.logits = model.eval()(torch.tensor([self.tokens])).logits[0]
        return model


def resolve_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"there is no device `{name}`: torch sees {count} GPUs. Use `cpu` or one that exists."
        )
    return device


def load(model: Located, dtype: str, device: torch.device) -> Weights:
    from safetensors import SafetensorError

    loader, (source, commit) = _Loader(), files_of(model, with_weights=True)
    with at(f"model {model.source}"):
        try:
            with quiet_libraries():
                from transformer_lens.model_bridge import TransformerBridge

                wrapped = TransformerBridge.boot_transformers(
                    source, revision=commit, device="cpu", dtype=torch.float32, model_class=loader
                ).original_model
        except (OSError, SafetensorError) as error:
            cause = str(error).strip().splitlines()[0]
            if commit and isinstance(error, OSError):  # they were being downloaded, which may work next time
                raise ConnectionError(f"the weights of {source} cannot be fetched ({cause})") from None
            raise InputError(f"its weights cannot be read ({cause}). Save or fetch them again.") from None
        weights: Weights = family(wrapped.config).read(wrapped)
        del wrapped
        gc.collect()  # the wrapper's cycles hold copies of the attention weights
        probe.check(weights, loader.tokens, loader.logits)
    return with_packed_mlps(weights.to(device, getattr(torch, dtype)))
