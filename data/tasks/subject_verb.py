"""Subject-verb agreement across a prepositional phrase. The corrupt prompt flips the subject's number."""

import random
from collections.abc import Iterator
from functools import partial

from circuitkit.data.tasks._words import Drawn, single_tokens
from circuitkit.prompts.tokens import Tokens

SUBJECTS = """actor/actors artist/artists author/authors boy/boys child/children doctor/doctors driver/drivers
farmer/farmers friend/friends girl/girls judge/judges lawyer/lawyers manager/managers nurse/nurses
officer/officers pilot/pilots player/players student/students teacher/teachers woman/women"""
OBJECTS = """bridge/bridges car/cars door/doors house/houses table/tables tree/trees truck/trucks wall/walls
window/windows horse/horses"""
PREPOSITIONS = "near behind beside by"
VERBS = "is/are was/were has/have does/do"
NUMBERS = ("singular", "plural")


def rows(tokens: Tokens, rng: random.Random, opening: str = "The") -> Iterator[dict[str, object]]:
    lists = [single_tokens(tokens, words, 1) for words in (SUBJECTS, PREPOSITIONS, OBJECTS, VERBS)]
    while True:
        subject, (preposition,), other, verb = (rng.choice(words).split("/") for words in lists)
        number, other_number = rng.randrange(2), rng.randrange(2)
        phrase = f"{preposition} the {other[other_number]}"
        yield {
            "clean": f"{opening} {subject[number]} {phrase}",
            "corrupt": f"{opening} {subject[1 - number]} {phrase}",
            "correct": f" {verb[number]}",
            "incorrect": f" {verb[1 - number]}",
            "number": NUMBERS[number],
            "attractor": NUMBERS[other_number],
            "pos_subject": len(tokens.encode(opening)),
        }


SUBJECT_VERB = Drawn(
    "subject-verb",
    "logit_diff",
    rows,
    ("subject-verb-reworded",),
    unrelated=("ioi",),
    phrase="subject-verb agreement",
)
SUBJECT_VERB_REWORDED = Drawn(
    "subject-verb-reworded", "logit_diff", partial(rows, opening="I think that the")
)
