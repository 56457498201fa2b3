"""The values that directions lie in: the stream after a layer, its heads side by side, or its neurons."""

from torch import Tensor

from circuitkit.engine.components import Activations, DenseMlp
from circuitkit.engine.network import Network


def value_in(model: Network, site: str, run: Activations, rows: Tensor) -> Tensor:
    """Return [selected, width], on the model's own scale. `run` is the site's layer of a run."""
    layer = int(site[1:])
    if site.startswith("r"):
        return run.out[rows] * model.scale(layer + 1)
    if site.startswith("a"):
        return run.raw_z[:, rows].transpose(0, 1).flatten(1)
    mlp = model.layers[layer].mlp
    assert isinstance(mlp, DenseMlp)
    return mlp.neurons(run.mlp_in[rows]).to(model.dtype)
