"""Whether running text has a space between a prompt and an answer that was given without one."""

import re
import unicodedata

_UNSPACED_SCRIPTS = re.compile(r"CJK|HIRAGANA|KATAKANA|IDEOGRAPHIC|FULLWIDTH|THAI|LAO|KHMER|MYANMAR|TIBETAN")
_OPENING, _CLOSING = ("Ps", "Pi"), ("Pe", "Pf")  # Unicode's categories of brackets and quotation marks
_ATTACHED_TO_NEXT = "#@\\_\N{INVERTED QUESTION MARK}\N{INVERTED EXCLAMATION MARK}"
_OPERATOR = re.compile(r"[-=+*/<>^~|&%\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}\N{EM DASH}\N{EN DASH}]+$")
_SUFFIX = re.compile(r"[.,;:!?%_](?![0-9])|['\N{RIGHT SINGLE QUOTATION MARK}](s|t|d|m|re|ve|ll)\b")
_SPACED_NUMBERS = re.compile(r"[0-9][,;]? [0-9]+$")
_ACRONYM = re.compile(r"[(\[][A-Z]+$")


def takes_space(prompt: str, answer: str) -> bool:
    """Say whether a space belongs between two texts, neither of which has whitespace where they meet.

    The first rule that applies decides.
    """
    last, first = prompt[-1], answer[0]
    if is_unspaced(last) or unicodedata.category(first) in _CLOSING or _SUFFIX.match(answer):
        return False
    if first in '"`' and prompt.count(first) % 2:  # the answer closes a quotation
        return False
    if last in '"`':
        return prompt.count(last) % 2 == 0
    if last in "'\N{RIGHT SINGLE QUOTATION MARK}":
        return _closes_quotation(prompt) or (prompt[-2:-1] == "s" and len(answer) > 2)  # the dogs' bowls
    if unicodedata.category(last) in (*_OPENING, "Sc") or last in _ATTACHED_TO_NEXT:  # Sc is a currency
        return last == "\N{LEFT-POINTING DOUBLE ANGLE QUOTATION MARK}" and f"{last} " in prompt
    if prompt.endswith("%") and prompt[-2:-1].isdigit():
        return True
    if operator := _OPERATOR.search(prompt[-20:]):  # it is spaced on both sides, or on neither
        return prompt[: -len(operator[0])][-1:].isspace()
    if last in ".,:;":
        return _spaced_after_mark(prompt, answer)
    if last.isdigit() and first.isdigit():  # 1 2 3 4 goes on with a space, and "from 1732 to 17" without
        return bool(_SPACED_NUMBERS.search(prompt[-60:]))
    return not (_ACRONYM.search(prompt[-20:]) and answer.isupper())


def is_unspaced(character: str) -> bool:
    """Say whether its script writes no spaces between words."""
    return bool(_UNSPACED_SCRIPTS.match(unicodedata.name(character, "")))


def _closes_quotation(prompt: str) -> bool:
    """Say whether its last character, an apostrophe, follows one that opened a quotation."""
    return bool(
        re.search(r"(^|[\s(\[=:,])['\N{LEFT SINGLE QUOTATION MARK}][^'\s](\w'\w|[^'])*.$", prompt[-500:])
    )


def _spaced_after_mark(prompt: str, answer: str) -> bool:
    mark, before = prompt[-1], prompt[-2:-1]
    if mark == ".":  # 3.14 and os.path, against the end of a sentence
        is_abbreviation = re.search(r"\b(e\.g|i\.e|etc|vs|cf)\.$", prompt[-6:])
        is_attribute = before.isalpha() and answer[0].islower() and not is_abbreviation
        return not (is_attribute or (before.isdigit() and answer[0].isdigit()))
    if before == mark:  # std::
        return False
    if not (before.isdigit() and answer[0].isdigit()):
        return True
    if habits := re.findall(rf"[0-9]{mark}(\s?)[0-9]", prompt):  # a list goes on as it began
        return bool(habits[-1])
    return not re.fullmatch({",": "[0-9]{3}", ":": "[0-9]{2}", ";": ""}[mark], answer)  # 1,000 and 12:30
