"""The metrics of generated texts."""

import json
import re
from collections.abc import Sequence

import numpy

from circuitkit.engine import Floats
from circuitkit.errors import InputError, shown
from circuitkit.metrics.spec import MetricSpec
from circuitkit.metrics.watch import Note
from circuitkit.prompts.example import Example


def of_texts(
    spec: MetricSpec, note: Note, examples: Sequence[Example], texts: list[str], own_texts: list[str]
) -> Floats:
    """Return each text's value. `own_texts` are the unmodified model's, on the clean prompts."""
    cells = [json.loads(example.cells) for example in examples]
    if spec.source:
        from circuitkit.metrics.custom import users_function

        return _checked(users_function(spec, note)(list(texts), cells), len(texts), spec.name)
    if spec.name == "changed":
        return numpy.array([text != own for text, own in zip(texts, own_texts, strict=True)], float)
    return numpy.array([_contains(*pair, spec.pattern) for pair in zip(texts, cells, strict=True)], float)


def _contains(text: str, answers: list[str], pattern: str | None) -> bool:
    return any(answer in text for answer in answers) or bool(pattern and re.search(pattern, text))


def _checked(returned: object, n_texts: int, name: str) -> Floats:
    try:
        values = numpy.asarray(returned).astype(float, casting="same_kind")
    except (TypeError, ValueError):
        values = numpy.empty(0)
    if values.shape != (n_texts,):
        raise InputError(
            f"the metric `{name}` returned {shown(returned)} for {n_texts} texts. Return a list with one "
            "number for each text."
        )
    return values
