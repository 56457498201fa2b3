"""A tiny model with a circuit planted in it, so that the truth about any claim is known.

A prompt is BOS, two tokens that each have a signed value, and a last token. The answer is the first value's
sign. A head copies that value. One path takes it through an MLP and a second head, and a third head carries
it directly. Another head answers an unrelated question, the second value's sign. The rest adds noise.
"""

import random
from typing import NamedTuple

import torch

from circuitkit.backends.fast.components import FastAttention, FastMlp
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.engine.matmuls import Linear
from circuitkit.engine.norms import Norm
from circuitkit.prompts.example import Example

N_LAYERS, N_HEADS, D_HEAD, D_MLP, D_MODEL, N_VALUES = 3, 6, 4, 8, 24, 800
# The stream's channels. Those from NOISE on are random.
VALUE, AT_FIRST, AT_SECOND, AT_LAST, COPIED, PASSED_ON, DIRECT, INDIRECT, UNRELATED, NOISE = range(10)
BOS, YES, NO, OTHER_YES, OTHER_NO, FIRST_VALUE = range(6)
THROUGH_MLP = 0.6  # the share of the behaviour on that path


class Planted(NamedTuple):
    weights: Weights
    copier: str
    mlp: str
    after_mlp: str
    direct: str
    backup: str  # it makes up for `after_mlp`, if the model has a backup; else it is idle
    unrelated: str

    @property
    def nodes(self) -> list[str]:
        return [self.copier, self.mlp, self.after_mlp, self.direct]

    @property
    def edges(self) -> list[str]:
        first = [f"input->{self.copier}<v>", f"{self.copier}->{self.mlp}", f"{self.copier}->{self.direct}<v>"]
        return [
            *first,
            f"{self.mlp}->{self.after_mlp}<v>",
            f"{self.after_mlp}->logits",
            f"{self.direct}->logits",
        ]


def planted(seed: int, with_backup: bool = False) -> Planted:
    torch.manual_seed(seed)
    rng, layers = random.Random(seed), [_noisy_layer() for _ in range(N_LAYERS)]
    heads = [rng.sample(range(N_HEADS), N_HEADS) for _ in layers]

    def head(layer: int, attends: int, reads: dict[int, float], writes: int) -> str:
        attention, number = layers[layer].attention, heads[layer].pop()
        query, key, value = (attention.projection(part, number) for part in range(3))
        attention.w_qkv[[query, key, value]] = attention.w_out[number] = 0
        attention.b_qkv[query, 0], attention.w_qkv[key, 0, attends] = 1, 30
        attention.w_qkv[value, 0, list(reads)] = torch.tensor(list(reads.values()))
        attention.w_out[number, 0, writes] = 1
        return f"a{layer}.h{number}"

    mlp = layers[0].mlp  # x is relu(x) - relu(-x)
    mlp.up.weight[:2] = mlp.down.weight[:, :2] = 0
    mlp.up.weight[:2, COPIED] = mlp.down.weight[PASSED_ON, :2] = torch.tensor([1.0, -1.0])
    embedding = torch.zeros(FIRST_VALUE + N_VALUES, D_MODEL)
    embedding[:, NOISE:].normal_()
    embedding[FIRST_VALUE:, VALUE] = (0.5 + torch.rand(N_VALUES)) * torch.tensor([1, -1]).repeat(
        N_VALUES // 2
    )
    positions, unembedding = torch.zeros(4, D_MODEL), torch.zeros_like(embedding)
    positions[[1, 2, 3], [AT_FIRST, AT_SECOND, AT_LAST]] = 1
    unembedding[YES, [DIRECT, INDIRECT]] = unembedding[OTHER_YES, UNRELATED] = 1
    lacking = {PASSED_ON: THROUGH_MLP * with_backup, INDIRECT: -1.0 * with_backup}
    return Planted(
        Weights(embedding, tuple(layers), _no_norm(), Linear(unembedding), positions),
        copier=head(0, AT_FIRST, {VALUE: 1.0}, COPIED),
        mlp="m0",
        after_mlp=head(1, AT_LAST, {PASSED_ON: THROUGH_MLP}, INDIRECT),
        direct=head(1, AT_LAST, {COPIED: 1 - THROUGH_MLP}, DIRECT),
        backup=head(2, AT_LAST, lacking, INDIRECT),
        unrelated=head(2, AT_SECOND, {VALUE: 1.0}, UNRELATED),
    )


def prompts(task: str, n: int, seed: int) -> list[Example]:
    """Of `main`; of `reworded`, which has other tokens; or of `unrelated`."""
    rng, half, examples = random.Random(f"{task} {seed}"), N_VALUES // 2, []
    tokens = range(FIRST_VALUE, FIRST_VALUE + N_VALUES)[
        slice(half, None) if task == "reworded" else slice(half)
    ]
    place, answers = (2, (OTHER_YES, OTHER_NO)) if task == "unrelated" else (1, (YES, NO))
    for row in range(n):
        clean, is_negative = [BOS, *rng.choices(tokens, k=3)], rng.randrange(2)
        corrupt = clean.copy()
        clean[place], corrupt[place] = (
            rng.choice(tokens[is_negative::2]),
            rng.choice(tokens[1 - is_negative :: 2]),
        )
        correct, incorrect = answers[is_negative], answers[1 - is_negative]
        examples.append(Example(tuple(clean), tuple(corrupt), (correct,), (incorrect,), row, start=1))
    return examples


def _no_norm() -> Norm:
    return Norm(torch.ones(D_MODEL), None, 0.0, centre=False, active=False)


def _noisy_layer() -> FastLayer:
    def reading(*size: int) -> torch.Tensor:
        matrix = torch.zeros(*size, D_MODEL)
        matrix[..., NOISE:].normal_(std=0.25)
        return matrix

    def writing(*size: int) -> torch.Tensor:
        matrix = reading(*size) / 10
        matrix[..., DIRECT].normal_(std=0.01)
        matrix[..., UNRELATED].normal_(std=0.01)
        return matrix

    biases = torch.zeros(3 * N_HEADS, D_HEAD)
    attention = FastAttention(
        _no_norm(), reading(3 * N_HEADS, D_HEAD), biases, writing(N_HEADS, D_HEAD), None, 0.5
    )
    return FastLayer(attention, FastMlp(_no_norm(), Linear(reading(D_MLP)), Linear(writing(D_MLP).T), "relu"))
