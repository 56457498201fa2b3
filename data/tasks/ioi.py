"""Indirect object identification (Wang et al. 2022): of two people, name the one not mentioned twice."""

import random
from collections.abc import Iterator
from functools import partial

from circuitkit.data.tasks._words import Drawn, single_tokens
from circuitkit.prompts.tokens import Tokens

# Every name follows a space, and the subject's second mention comes last.
TEMPLATES = (
    "When {0} and {1} went to the {place}, {2} gave a {thing} to",
    "After {0} and {1} walked to the {place}, {2} handed a {thing} to",
    "While {0} and {1} were waiting at the {place}, {2} passed a {thing} to",
    "Once {0} and {1} had arrived at the {place}, {2} gave a {thing} to",
    "As {0} and {1} were leaving the {place}, {2} handed a {thing} to",
    "Before {0} and {1} drove to the {place}, {2} gave a {thing} to",
    "Yesterday, {0} and {1} visited the {place}. {2} gave a {thing} to",
    "Later, {0} and {1} met at the {place}. {2} handed a {thing} to",
    "Today, {0} and {1} stopped by the {place}. {2} offered a {thing} to",
    "That morning, {0} and {1} were busy at the {place}. {2} decided to give a {thing} to",
    "Last week, {0} and {1} spent a day at the {place}. {2} wanted to give a {thing} to",
    "On Monday, {0} and {1} had lunch near the {place}, and then {2} gave a {thing} to",
    "When {0} and {1} found a {thing} at the {place}, {2} chose to give it to",
    "After {0} and {1} bought a {thing} at the {place}, {2} handed it to",
    "The neighbors {0} and {1} saw a {thing} in the {place}. {2} gave it to",
    "In the evening, {0} and {1} talked outside the {place}, and {2} gave a {thing} to",
)
NAMES = """Aaron Adam Alex Alice Amanda Amy Andrew Anna Anthony Ben Bob Brian Carl Charles Chris Claire Daniel
David Edward Elizabeth Emily Emma Eric Frank Gary George Hannah Harry Helen Henry Jack James Jane Jason
Jennifer Jessica John Joseph Julia Karen Kate Kevin Laura Linda Lisa Lucy Luke Maria Mark Martin Mary Matthew
Michael Nancy Oliver Patrick Paul Peter Rachel Richard Robert Ryan Sam Sarah Scott Simon Steve Susan Thomas
Tom Victoria William"""
PLACES = "store park school office market station garden library museum beach hospital restaurant"
THINGS = "book ring drink ball letter ticket key gift flower bottle bag pen"


REWORDED = (
    "Since {0} and {1} shared a desk at the {place}, {2} lent a {thing} to",
    "Although {0} and {1} had argued at the {place}, {2} brought a {thing} for",
    "It was raining when {0} and {1} reached the {place}, so {2} threw a {thing} to",
    "Both {0} and {1} work at the {place}. On Friday, {2} sent a {thing} to",
)
# The same inference, about things that are not names.
ABOUT_ANIMALS = (
    "When the {0} and the {1} went to the {place}, the {2} gave a {thing} to the",
    "After the {0} and the {1} ran to the {place}, the {2} passed a {thing} to the",
    "One day, the {0} and the {1} met at the {place}. The {2} handed a {thing} to the",
)
ANIMALS = "bear bird cat cow dog duck fox frog goat horse lion monkey mouse pig rabbit sheep tiger wolf"


def rows(
    tokens: Tokens,
    rng: random.Random,
    templates: tuple[str, ...] = TEMPLATES,
    cast: str = NAMES,
    flip: bool = False,
) -> Iterator[dict[str, object]]:
    """The corrupt prompt has three other names or, with `flip`, the indirect object as its subject."""
    names = single_tokens(tokens, cast, 8)
    places, things = single_tokens(tokens, PLACES, 1), single_tokens(tokens, THINGS, 1)
    while True:
        kinds = [(number, order) for number in range(len(templates)) for order in ("ABB", "BAB")]
        for number, order in rng.sample(kinds, len(kinds)):
            indirect, subject, *others = rng.sample(names, 5)
            people = (indirect, subject, subject) if order == "ABB" else (subject, indirect, subject)
            template, words = templates[number], {"place": rng.choice(places), "thing": rng.choice(things)}
            before = (template.partition(f" {{{slot}}}")[0].format(*people, **words) for slot in range(3))
            first, second, third = (len(tokens.encode(text)) for text in before)
            yield {
                "clean": template.format(*people, **words),
                "corrupt": template.format(*((*people[:2], indirect) if flip else others), **words),
                "correct": f" {indirect}",
                "incorrect": f" {subject}",
                "template": number,
                "order": order,
                "group": f"{number}-{order}",
                "pos_IO": first if order == "ABB" else second,
                "pos_S1": second if order == "ABB" else first,
                "pos_S2": third,
            }


IOI = Drawn(
    "ioi",
    "logit_diff",
    rows,
    ("ioi-reworded", "ioi-flipped"),
    ("ioi-animals",),
    ("subject-verb",),
    "indirect object identification",
)
IOI_REWORDED = Drawn("ioi-reworded", "logit_diff", partial(rows, templates=REWORDED))
IOI_FLIPPED = Drawn("ioi-flipped", "logit_diff", partial(rows, flip=True))
IOI_ANIMALS = Drawn("ioi-animals", "logit_diff", partial(rows, templates=ABOUT_ANIMALS, cast=ANIMALS))
