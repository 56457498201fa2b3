"""A tokenizer's chat template, applied to a user's turn."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from circuitkit.errors import InputError
from circuitkit.memo import file_hash, remembered
from circuitkit.models.card import load_tokenizer
from circuitkit.models.locate import Located, model_file
from circuitkit.prompts.chat import Turn

# What a template is told that today is, so that a result does not change from night to night.
TODAY = datetime(2024, 7, 26)
_DATE = r"""strftime_now\s*\(\s*(['"])(.*?)\1\s*\)"""


def render(tokenizer: Any, turns: Sequence[Turn]) -> list[str]:
    """Each turn's text, up to where the reply begins."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise InputError(
            "the model's tokenizer has no chat template. Remove `chat`, or use its chat version."
        )
    template = re.sub(_DATE, lambda call: json.dumps(TODAY.strftime(call[2])), tokenizer.get_chat_template())
    if re.search(r"strftime_now\s*\(", template):
        raise InputError(
            "the model's chat template works out today's date in a way that cannot be fixed. Edit it."
        )
    chats = [
        [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": user}]
        for system, user in turns
    ]
    try:
        return list(
            tokenizer.apply_chat_template(
                chats, tokenize=False, add_generation_prompt=True, chat_template=template
            )
        )
    except TemplateError as error:
        raise InputError(
            f"the model's chat template refuses these prompts ({error}). Check `system`."
        ) from None


def rendered(model: Located, turns: Sequence[Turn]) -> list[str]:
    """Only the first sight of these turns imports transformers."""
    template = None if model.commit else model_file(model, "chat_template.jinja")
    key = ["chat", model.identity, template and file_hash(template), turns]
    return list(remembered(key, lambda: render(load_tokenizer(model), turns)))
