"""`evaluate_graph`: raw per-example values on a TransformerLens model that the caller holds."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.graph import Graph
from circuitkit.engine.logits import circuit_logits, clean_logits
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import Splitter, units_in
from circuitkit.errors import InputError, at, choices, shown
from circuitkit.interventions import INTERVENTIONS, PATCHING
from circuitkit.interventions.intervention import DRAWS
from circuitkit.metrics.custom import per_example
from circuitkit.models import dictionaries
from circuitkit.models.borrowed import borrow, name_of
from circuitkit.models.fitting import with_units
from circuitkit.progress import advance, progress_bar
from circuitkit.prompts.donors import with_donors
from circuitkit.prompts.example import Example
from circuitkit.prompts.named_positions import DIFF, last_difference
from circuitkit.prompts.pairing import counterparts
from circuitkit.prompts.tokens import Tokens
from circuitkit.study.attribution_graphs import check_length, counted_as_in
from circuitkit.training.constants import train_constants

log = logging.getLogger(__name__)
MetricFunction = Callable[[Tensor, Tensor | None, Tensor, Any], Tensor]


@torch.no_grad()
def evaluate_graph(
    model: Any,
    graph: Graph,
    dataloader: Iterable[Any],
    metrics: MetricFunction | Sequence[MetricFunction],
    intervention: str = PATCHING.name,
    intervention_dataloader: Iterable[Any] | None = None,
    quiet: bool = False,
    skip_clean: bool = True,
    prepend_bos: bool = True,
) -> Tensor | list[Tensor]:
    """Return each metric's value on each example, in the dataloader's order: one tensor for one metric, else
    a list.

    A dataloader yields (clean texts, corrupt texts, labels). A metric is called as
    `metric(logits, clean_logits, input_lengths, labels)`, with right-padded [batch, position, vocab] logits.
    The model's weights are taken as they are; neither it nor the graph is changed.
    """
    functions = [metrics] if callable(metrics) else list(metrics)
    _check_arguments(intervention, intervention_dataloader, functions)
    network, card, _ = borrow(model)
    tokens = card.tokens
    graph = with_units(graph, [name_of(model)], card, log.warning)
    how = INTERVENTIONS[intervention]
    circuit = graph.fit(card.shape, card.d_model, as_listed=how.is_splice)
    batches = _encoded(dataloader, "dataloader", tokens, prepend_bos, how.paired)
    if graph.traced:
        for example in (example for examples, _ in batches for example in examples):
            with at(f"dataloader, example {example.row}"):
                check_length(graph, example)
            graph = counted_as_in(graph, example)
        circuit = graph.fit(card.shape, card.d_model, as_listed=how.is_splice)
    _check_positions(circuit, [example for examples, _ in batches for example in examples])
    prompts = []
    if intervention_dataloader is not None and (how.uses_mean_set or how.trained):
        same = intervention_dataloader is dataloader  # a generator can be read only once
        mean_set = (
            batches
            if same
            else _encoded(intervention_dataloader, "intervention_dataloader", tokens, prepend_bos)
        )
        prompts = [example for examples, _ in mean_set for example in examples]
    if how.donors:
        batches = [(_with_donors(examples, prompts), labels) for examples, labels in batches]
    means = compute_means(network, prompts) if how.means else None
    if how.trained:
        [means] = train_constants(
            network, dictionaries.load, _unscored(prompts, batches, circuit), [circuit], 0, None
        )
    replacer = Replacer(intervention, means, False)
    values, splitter = [], Splitter(network, units_in([circuit]), dictionaries.load, prompts)
    with progress_bar(intervention, len(batches), quiet):
        for examples, labels in batches:
            clean = None if skip_clean else clean_logits(network, examples)
            lengths = torch.tensor(
                [len(replacer.prompt(example)) for example in examples], device=network.device
            )
            draws, by_draw = [replacer.draws(example) for example in examples], []
            for number in range(max(map(len, draws))):  # an example with fewer repeats its last
                drawn = [own[min(number, len(own) - 1)] for own in draws]
                logits = circuit_logits(network, drawn, circuit, replacer, splitter)
                by_draw.append([_measure(function, logits, clean, lengths, labels) for function in functions])
            counts = torch.tensor(list(map(len, draws)))
            values.append([_mean_over_draws(own, counts) for own in zip(*by_draw, strict=True)])
            advance(1)
    results = [torch.cat(parts) for parts in zip(*values, strict=True)]
    return results[0] if len(results) == 1 else results


def _measure(
    function: MetricFunction, logits: Tensor, clean: Tensor | None, lengths: Tensor, labels: Any
) -> Tensor:
    result, name = function(logits, clean, lengths, labels), getattr(function, "__name__", repr(function))
    is_squeezed = isinstance(result, Tensor) and result.ndim == 0 and len(lengths) == 1
    return per_example(result[None] if is_squeezed else result, len(lengths), name).cpu()


def _mean_over_draws(values: Sequence[Tensor], counts: Tensor) -> Tensor:
    if len(values) == 1:
        return values[0]
    return (torch.stack(list(values)) * (torch.arange(len(values))[:, None] < counts)).sum(0) / counts


def _with_donors(examples: list[Example], prompts: list[Example]) -> list[Example]:
    examples = with_donors(examples, prompts, DRAWS, seed=0)
    for example in examples:
        if not example.donors:
            raise InputError(
                f"dataloader, example {example.row}: it has no donor, since `intervention_dataloader` has no "
                "other prompt of its token length. Add one."
            )
    return examples


def _unscored(
    prompts: list[Example], batches: list[tuple[list[Example], Any]], circuit: Circuit
) -> list[Example]:
    scored = {example.clean for examples, _ in batches for example in examples}
    if not (others := [prompt for prompt in prompts if prompt.clean not in scored]):
        raise InputError(
            "optimal trains on prompts that are not scored. Put some in `intervention_dataloader`."
        )
    _check_positions(circuit, others)
    return others


def _check_arguments(intervention: str, mean_set: object, functions: list[MetricFunction]) -> None:
    if intervention not in INTERVENTIONS:
        raise InputError(
            f"unknown intervention {shown(intervention)}. {choices(str(intervention), INTERVENTIONS)}"
        )
    how = INTERVENTIONS[intervention]
    if (how.uses_mean_set or how.trained) and mean_set is None:
        raise InputError(
            f"`{intervention}` needs prompts for its replacements. Pass `intervention_dataloader`."
        )
    if not functions:
        raise InputError("`metrics` is empty. Pass a function, or a list of them.")


def _encoded(
    dataloader: Iterable[Any], name: str, tokens: Tokens, prepend_bos: bool, paired: bool = False
) -> list[tuple[list[Example], Any]]:
    """Tokenize every batch, so that all are checked before any is computed.

    Ablations do not read the corrupt prompts.
    """

    def example(row: int, clean: str, corrupt: str) -> Example:
        ids, other = tokens.prompt(clean, prepend_bos), tokens.prompt(corrupt, prepend_bos)
        if not 0 < len(ids) <= tokens.context:
            raise InputError(f"the prompt has {len(ids):,} tokens. Use from 1 to {tokens.context:,}.")
        if not 0 < len(other) <= tokens.context:
            raise InputError(
                f"the corrupt prompt has {len(other):,} tokens. Use from 1 to {tokens.context:,}."
            )
        start, index = int(ids[0] == tokens.bos), last_difference(ids, other)
        return Example(
            ids,
            other,
            row=row,
            start=start,
            positions={} if index is None else {DIFF: max(index - start, 0)},
            counterparts=counterparts(ids, other) if len(ids) != len(other) else (),
            from_end=True,
        )

    batches, row = [], 0
    for batch in dataloader:
        if _texts(batch) and not paired and (name != "dataloader" or not isinstance(batch, tuple)):
            batch = (batch, batch, None)
        if (
            isinstance(batch, str)
            or len(batch) != 3
            or not (_texts(batch[0]) and (not paired or _texts(batch[1])))
        ):
            raise InputError(
                f"`{name}` yields {shown(batch)}, which is not a batch. Yield (clean_texts, corrupt_texts, "
                "labels), with a list of texts for each of the first two."
            )
        clean, corrupt, labels = batch
        examples = []
        for pair in zip(clean, corrupt if paired else clean, strict=True):
            with at(f"{name}, example {row}"):
                examples.append(example(row, *pair))
            row += 1
        batches.append((examples, labels))
    if not batches:
        raise InputError(f"`{name}` yields nothing. Give it at least one batch.")
    return batches


def _texts(value: Any) -> bool:
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str)
        and {isinstance(x, str) for x in value} == {True}
    )


def _check_positions(circuit: Circuit, examples: list[Example]) -> None:
    for position in sorted(circuit.positions):
        if named := [anchor.name for anchor in position.anchors if anchor.name not in ("", "end", DIFF)]:
            raise InputError(
                f"the graph uses the position `{named[0]}`, and a dataloader names none. Use `Pipeline` "
                "with a task that has that position, or token indices."
            )
        for example in examples:
            if not example.has(position):
                raise InputError(
                    f"dataloader, example {example.row}: it has no position `{position}`. Use another."
                )
