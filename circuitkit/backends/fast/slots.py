"""What each slot of a batch's pool holds, and which slots add up to a reader's input.

A node writes its output's difference from the base run into a slot. Heads that have the same readers are a
*bundle*, and share one. With several copies, a bundle has that many slots in a row.
"""

from collections.abc import Iterable, Sequence

from circuitkit.circuits.shape import INPUT, set_of

STREAM_SLOT, INPUT_SLOT, FIRST_FREE_SLOT = range(3)
Term = tuple[int, int]  # a slot, and its sign


class Slots:
    def __init__(
        self, inputs: Iterable[int] = (INPUT,), n_copies: int = 1, parent: "Slots | None" = None
    ) -> None:
        """`inputs` are the numbers that `input` has. A `parent`'s slots stay in the pool, before these."""
        self.n_copies, self.parent = n_copies, parent
        self.end: int = parent.end if parent else FIRST_FREE_SLOT
        self._bundles = {node: (1 << node, INPUT_SLOT) for node in inputs}  # node -> its bundle and slot
        self._held = set_of(self._bundles)
        self._sums: dict[int, int] = {}  # a set of sources -> the slot that has their sum
        self._known_terms: dict[int, list[Term]] = {}

    def allocate(self, bundles: Sequence[Sequence[int]]) -> slice:
        first = self.end
        for bundle in bundles:
            nodes = set_of(bundle)
            self._bundles.update(dict.fromkeys(bundle, (nodes, self.end)))
            self._held |= nodes
            self.end += self.n_copies
        return slice(first, self.end)

    def allocate_sum(self, sources: int) -> int:
        """Later sums start from it, if it is the nearest. For that, each bundle must be one node."""
        self._sums[sources] = self.end
        self._known_terms.pop(sources, None)
        self.end += 1
        return self._sums[sources]

    def terms(self, sources: int, copy: int = 0) -> list[Term]:
        """Return the slots that add up to how these sources differ from their replacements, in one copy."""
        sources_here = sources & self._held
        if sources_here not in self._known_terms:
            self._known_terms[sources_here] = self._own_terms(sources_here)
        own = self._known_terms[sources_here]
        if copy:
            own = [(slot + copy, sign) for slot, sign in own]
        return self.parent.terms(sources) + own if self.parent else own

    def _own_terms(self, sources: int) -> list[Term]:
        nearest = min([0, *self._sums], key=lambda summed: (summed ^ sources).bit_count())
        terms = [(self._sums[nearest], 1)] if nearest else []
        differing = nearest ^ sources
        while differing:
            node = (differing & -differing).bit_length() - 1
            bundle, slot = self._bundles[node]
            terms.append((slot, 1 if bundle & sources else -1))
            differing &= ~bundle
        return terms
