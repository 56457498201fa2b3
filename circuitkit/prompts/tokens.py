"""A model's tokenizer, reduced to what we ask of it: no padding, no truncation, no added tokens."""

import re
from collections.abc import Sequence
from itertools import accumulate

from tokenizers import Tokenizer

from circuitkit.errors import InputError

PIECE, MAX_CHARACTERS = 50_000, 4_000_000
NEAR = 60  # characters at a prompt's end that can bear on the tokens after it
# The control tokens with which chat models end a text or their turn, whatever their tokenizer's EOS is.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|return|>", "<end_of_turn>", "<turn|>", "<|END_OF_TURN_TOKEN|>"),
)


class Tokens:
    def __init__(
        self,
        definition: str,
        bos: int | None,
        vocab: int,
        context: int,
        special: Sequence[int] = (),
        eos: int | None = None,
    ) -> None:
        """`special` has the tokens for BOS, EOS, padding and separation."""
        self.bos, self.vocab, self.context, self.special = bos, vocab, context, special
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._bos_text = "" if bos is None else self._tokenizer.id_to_token(bos) or ""
        added = (token.content for token in self._tokenizer.get_added_tokens_decoder().values())
        self._added = tuple(text for text in added if text.strip())  # Pythia's runs of spaces are no marks
        self._any_added = re.compile(
            "|".join(map(re.escape, sorted(self._added, key=len, reverse=True))) or "(?!)"
        )
        self._continuations: dict[str, tuple[int, ...]] = {}
        endings = set(self._added).intersection(_ENDINGS)
        if "<|return|>" in endings:  # then `<|end|>` closes one message of a turn
            endings.discard("<|end|>")
        stops = (eos, *map(self._tokenizer.token_to_id, endings))
        self.stops = {token for token in stops if token is not None}  # at which a generated text ends

    def encode(self, text: str) -> tuple[int, ...]:
        """Tokenizing takes 150 bytes a character, so a long text is first counted piece by piece."""
        if len(text) > PIECE:
            counts = accumulate(len(self.encode(text[i : i + PIECE])) for i in range(0, len(text), PIECE))
            if len(text) > MAX_CHARACTERS or any(count > 2 * self.context for count in counts):
                raise InputError(
                    f"a text of {len(text):,} characters is far longer than the model's context of "
                    f"{self.context:,} tokens. Shorten it."
                )
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def prompt(self, prompt: str | tuple[int, ...], prepend_bos: bool) -> tuple[int, ...]:
        """Tokenize a prompt, with one BOS first if it is asked for or was typed, and never two."""
        typed = False
        if isinstance(prompt, str):
            typed = (bare := self.without_bos(prompt)) != prompt
            prompt = self.encode(bare)
        while prompt and prompt[0] == self.bos:
            prompt, typed = prompt[1:], True
        return (self.bos, *prompt) if self.bos is not None and (prepend_bos or typed) else prompt

    def without_bos(self, text: str) -> str:
        while self._bos_text and text.startswith(self._bos_text):
            text = text.removeprefix(self._bos_text)
        return text

    def ends(self, text: str) -> list[int]:
        """Return where in the text each token ends."""
        return [end for _, end in self._tokenizer.encode(text, add_special_tokens=False).offsets]

    def continuation(self, text: str) -> tuple[int, ...]:
        """Tokenize text that follows other text. Alone, SentencePiece would put a space in front of it."""
        if text not in self._continuations:
            anchor, both = self.encode("\n"), self.encode(f"\n{text}")
            apart = both[: len(anchor)] == anchor
            self._continuations[text] = both[len(anchor) :] if apart else self.encode(text)
        return self._continuations[text]

    def following(self, prompt: str, text: str) -> tuple[int, ...]:
        """Return the tokens that `text` has after this prompt. If the two would share a token, its own.

        It matters after a control token, which may swallow spaces, and after which SentencePiece may add one.
        """
        if self.added_in(tail := prompt[-NEAR:]):
            before, both = self.encode(tail), self.encode(tail + text)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self.continuation(text)

    def added_in(self, text: str) -> list[str]:
        """Find the control tokens in a text, and others that the tokenizer never splits."""
        return self._any_added.findall(text)

    def starts_with_added(self, text: str) -> bool:
        return text.startswith(self._added)

    def ends_with_added(self, text: str) -> bool:
        return text.endswith(self._added)

    def is_word(self, word: str) -> bool:
        """Say whether the word, after a space, is one token."""
        ids = self.continuation(f" {word}")
        return len(ids) == 1 and self.text(ids[0]).strip() == word

    def text(self, token: int) -> str:
        return self.decode([token])

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of tokens that follow others. Alone, SentencePiece would drop their first space."""
        first = (self._tokenizer.id_to_token(tokens[0]) or "") if tokens else ""
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens=False)
        return f" {text}" if first.startswith("\u2581") and not text.startswith(" ") else text
