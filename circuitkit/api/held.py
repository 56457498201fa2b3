"""A model that a caller holds, lent to one run at a time."""

from contextlib import AbstractContextManager
from typing import Any

from circuitkit.models.locate import Located
from circuitkit.study.request import HeldFacts


class HeldModel:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        from circuitkit.models.borrowed import name_of

        self._model, self._tokenizer, self._name = model, tokenizer, name_of(model)
        wrapped = getattr(model, "original_model", model)
        half = any(x.element_size() < 4 for x in getattr(wrapped, "parameters", tuple)())
        self.keys = {"name": f"{self._name} (in memory)", "dtype": "bfloat16" if half else "float32"}

    def read(self, backend: str) -> HeldFacts:
        """Read it as it is now: it may have been edited since the last run."""
        from circuitkit.models.borrowed import borrow, content_hash

        self._network, card, content = borrow(self._model, self._tokenizer, backend)
        self._identity, tokenizer = content_hash(content), self._tokenizer or self._model.tokenizer
        return HeldFacts(Located("memory", None, self._identity), card, tokenizer, self._name)

    def lending(self) -> AbstractContextManager[None]:
        """Lend the model that was last read to the run."""
        from circuitkit.models.resident import lent

        return lent(self._identity, vars(self).pop("_network"))
