"""The engine as the rest of circuitkit sees it: a model, a metric and a budget, with NumPy in and out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.shape import Shape
from circuitkit.engine import ops
from circuitkit.engine.answers import added, parts_of
from circuitkit.engine.attribution import edge_scores
from circuitkit.engine.means import Means, MeanSums
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.scoring import Metric, score_baselines, score_circuits
from circuitkit.engine.warm import Warm
from circuitkit.engine.weights import Weights
from circuitkit.interventions import PATCHING
from circuitkit.prompts.example import Example

TOP_TOKENS = 5
Array = Any  # of NumPy


@dataclass(frozen=True)
class Session:
    weights: Weights
    metric: Metric
    budget: int | None = None  # bytes for activations

    @property
    def shape(self) -> Shape:
        return self.weights.shape

    @property
    def on_gpu(self) -> bool:
        return self.weights.device.type == "cuda"

    @property
    def device_name(self) -> str:
        return f"cuda ({torch.cuda.get_device_name(self.weights.device)})" if self.on_gpu else "cpu"

    def baselines(self, examples: Sequence[Example]) -> Array:
        """[2, example]: clean and corrupt."""
        parts, owners = parts_of(examples)
        return added(
            score_baselines(self.weights, parts, self.metric, self.budget).double(), owners, 1
        ).numpy()

    def predictions(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """Each example's baselines, its likeliest next tokens, and its best correct answer's rank, from 1."""
        rows: dict[int, dict[str, Any]] = {}

        def seen(batch: list[Example], streams: torch.Tensor) -> None:
            for example, logits in zip(batch, ops.logits(self.weights, streams).cpu(), strict=True):
                top = logits.softmax(0).topk(min(TOP_TOKENS, len(logits)))
                rank = (
                    1 + int((logits > logits[list(example.correct)].max()).sum()) if example.correct else None
                )
                rows[id(example)] = {
                    "top_tokens": top.indices.tolist(),
                    "top_probabilities": top.values.tolist(),
                }
                rows[id(example)]["answer_rank"] = rank

        parts, owners = parts_of(examples)
        values = added(
            score_baselines(self.weights, parts, self.metric, self.budget, seen).double(), owners, 1
        ).T.tolist()
        examples = [part for part in parts if not part.tail]
        return [
            rows[id(e)] | {"y_clean": y[0], "y_corrupt": y[1]} for e, y in zip(examples, values, strict=True)
        ]

    def weight_norms(self) -> list[float]:
        """The Frobenius norm of each head's four matrices, and of each MLP's, in the order of the nodes."""
        norms = []
        for layer in self.weights.layers:
            attention, mlp = layer.attention, layer.mlp
            for head, out in enumerate(attention.w_out):
                parts = [out, *(attention.w_qkv[attention.projection(kind, head)] for kind in range(3))]
                norms.append(math.hypot(*(float(part.float().norm()) for part in parts)))
            if self.shape.mlps:
                norms.append(
                    math.hypot(*(float(x.weight.float().norm()) for x in (mlp.up, mlp.down, mlp.gate) if x))
                )
        return norms

    def mean_sums(self, prompts: Sequence[Example], positional: bool = True) -> MeanSums:
        return MeanSums(self.weights, prompts, positional)

    def replacer(self, intervention: str, means: tuple[Array, Any] | None, process_weights: bool) -> Replacer:
        """`means` is the table and the groups of a `Means`."""
        loaded = means and Means(torch.from_numpy(means[0]).to(self.weights.device), means[1])
        return Replacer(intervention, loaded, process_weights)

    def score(
        self,
        examples: Sequence[Example],
        circuits: Sequence[Circuit],
        replacer: Replacer | None = None,
        advance: Callable[[int], None] = lambda n_values: None,
        seconds: float = math.inf,
        parent: Circuit | None = None,
        warm: Warm | None = None,
    ) -> Array:
        """[circuit, example], by default under patching. See `score_circuits`."""
        how, (parts, owners) = replacer or Replacer(PATCHING.name), parts_of(examples)
        share = len(examples) / len(parts)
        values = score_circuits(
            self.weights,
            parts,
            circuits,
            how,
            self.metric,
            self.budget,
            lambda n: advance(round(n * share)),
            seconds,
            parent,
            warm,
        )
        return added(values.double(), owners, 1).numpy()

    def attributions(self, examples: Sequence[Example], points: Sequence[float], nodes: bool) -> Array:
        """[example, name], in the order of `Shape.names`. See `edge_scores`."""
        (parts, owners), shape = parts_of(examples), self.shape
        scores = added(edge_scores(self.weights, parts, self.metric, points, self.budget), owners, 0)
        if nodes:  # patching a node is patching every edge out of it
            return scores.sum(2)[:, 1:].numpy()
        seen = [scores[:, : shape.n_visible(reader // 3), reader] for reader in shape.all_readers]
        return torch.cat(seen, dim=1).numpy()
