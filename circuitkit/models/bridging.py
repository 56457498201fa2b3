"""Making a model ready for the general back end, and checking it."""

import copy
from importlib.metadata import version
from typing import Any

import torch

from circuitkit.backends.general.network import Bridged
from circuitkit.backends.general.offload import Offload
from circuitkit.engine import ENGINE_VERSION
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.errors import at
from circuitkit.memo import remembered
from circuitkit.models import probe
from circuitkit.models.architecture import refusing, wrapped
from circuitkit.models.configs import context_of
from circuitkit.models.load import processor_name
from circuitkit.models.locate import Located
from circuitkit.models.placement import Placement
from circuitkit.models.pretrained import load_pretrained
from circuitkit.models.wiring_check import check_wiring


def load_bridged(
    model: Located, dtype: str, device: torch.device, placement: Placement | None = None
) -> Bridged:
    """A model that passes its check is not checked again, for those weights on that device."""
    with at(f"model {model.source}"):
        network = _network(*load_pretrained(model, dtype, device, placement))
        libraries = [version(name) for name in ("torch", "transformers", "transformer-lens")]
        key = [
            "wired",
            model.identity,
            dtype,
            processor_name(device),
            libraries,
            ENGINE_VERSION,
            probe.VERSION,
        ]
        remembered(key, lambda: bool(_checked(network)))
        return network


def bridged(module: Any) -> Bridged:
    """Check a model that a caller holds, and run a copy of it that shares its tensors."""
    shared = {
        id(x): torch.nn.Parameter(x.detach(), requires_grad=False)
        for x in module.parameters()
        if x.is_floating_point()
    }
    shared |= {id(x): x for x in (*module.parameters(), *module.buffers()) if id(x) not in shared}
    own = copy.deepcopy(module, shared).eval()
    own.set_attn_implementation("eager")
    own.set_experts_implementation("eager")
    return _checked(_network(own, Offload({}, own.device)))


def _network(module: Any, offload: Offload) -> Bridged:
    with refusing(), exact_matmuls():
        return Bridged(wrapped(module), offload)


def _checked(network: Bridged) -> Bridged:
    with refusing():
        check_wiring(
            network, probe.probe_tokens(network.sizes.vocab, context_of(network.modules.model.config))
        )
    return network
