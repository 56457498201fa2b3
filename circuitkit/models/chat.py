"""A tokenizer's chat template, applied to a user's turn."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from circuitkit.errors import InputError, shown
from circuitkit.memo import file_hash, remembered
from circuitkit.models.card import load_tokenizer
from circuitkit.models.locate import Located, model_file
from circuitkit.prompts.chat import Rendered, Turn

# What a template is told that today is, so that a result does not change from night to night.
TODAY = datetime(2024, 7, 26)
THINKING = "enable_thinking"
_DATE = r"""strftime_now\s*\(\s*(['"])(.*?)\1\s*\)"""
_MARKER = "circuitkitmarker"  # stands for a message, to find where the template puts it
Arguments = Mapping[str, bool | int | str]


class _Template:
    def __init__(self, tokenizer: Any, arguments: Arguments) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "the model's tokenizer has no chat template. Remove `chat`, or use its chat version."
            )
        source = re.sub(
            _DATE, lambda call: json.dumps(TODAY.strftime(call[2])), tokenizer.get_chat_template()
        )
        if re.search(r"strftime_now\s*\(", source):
            raise InputError(
                "the model's chat template works out today's date in a way that cannot be fixed. Edit it."
            )
        ours = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        for name in arguments:
            if name in ours or not re.search(rf"\b{re.escape(name)}\b", source):
                raise InputError(f"the model's chat template takes no argument {shown(name)}. Remove it.")
        self._tokenizer, self._source = tokenizer, source
        self._arguments = {THINKING: False, **arguments}

    def apply(self, turns: Sequence[Turn], reply: str | None = None) -> list[str]:
        """Render the turns with the generation prompt or, given a reply, as whole conversations."""
        chats = []
        for turn in turns:
            messages = {"system": turn.system or None, "user": turn.user, "assistant": reply}
            chats.append(
                [{"role": role, "content": text} for role, text in messages.items() if text is not None]
            )
        options = {"tokenize": False, "add_generation_prompt": reply is None, "chat_template": self._source}
        return list(self._tokenizer.apply_chat_template(chats, **options, **self._arguments))


def render(tokenizer: Any, arguments: Arguments, turns: Sequence[Turn]) -> list[Rendered]:
    from jinja2 import TemplateError

    template = _Template(tokenizer, arguments)
    try:
        prompts, wholes = template.apply(turns), template.apply(turns, _MARKER)
        after_user = template.apply([Turn(turns[0].system, _MARKER)])[0].rpartition(_MARKER)[2]
    except TemplateError as error:
        raise InputError(
            f"the model's chat template refuses these prompts ({error}). Check `system`."
        ) from None
    found = []
    for prompt, whole in zip(prompts, wholes, strict=True):
        head = None if arguments.get(THINKING) else _before_reply(prompt, whole)
        text = prompt if head is None else head.rstrip(" ")
        gap = None if head is None else head[len(text) :]
        found.append(Rendered(text, len(prompt.removesuffix(after_user)), gap))
    return found


def _before_reply(prompt: str, whole: str) -> str | None:
    """Return what comes before the reply in a whole conversation.

    A reasoning model's generation prompt stops short of that, or opens a thought. None if the two part ways.
    """
    head, marker, _ = whole.rpartition(_MARKER)
    return head if marker and (head.startswith(prompt) or prompt.startswith(head)) else None


def rendered(model: Located, arguments: Arguments, turns: Sequence[Turn]) -> list[Rendered]:
    """Only the first sight of these turns imports transformers."""
    template = None if model.commit else model_file(model, "chat_template.jinja")
    key = ["chat", 3, model.identity, template and file_hash(template), arguments, turns]
    return [
        Rendered(*fields)
        for fields in remembered(key, lambda: render(load_tokenizer(model), arguments, turns))
    ]
