"""Greater-than (Hanna et al. 2023): a period must end in a later year than it began."""

import random
from collections.abc import Iterator
from functools import partial

from circuitkit.data.tasks._words import Drawn, single_tokens
from circuitkit.prompts.tokens import Tokens
from circuitkit.prompts.years import year_tokens

TEMPLATE = "The {event} lasted from the year {start} to the year {century}"
REWORDED = "Records show that the {event} ran from the year {start} to the year {century}"
EVENTS = """alliance campaign conflict construction crisis decline dispute dynasty empire epidemic exile
expansion expedition experiment famine friendship journey marriage mission movement occupation partnership
peace project rebellion reform reign relationship revolution rivalry rule search siege struggle treaty trial
voyage war"""


def rows(tokens: Tokens, rng: random.Random, template: str = TEMPLATE) -> Iterator[dict[str, object]]:
    events, firsts = single_tokens(tokens, EVENTS, 1), year_tokens(tokens)
    # Where digits are tokens, the first digit separates later years from the others only after a 9.
    endings = [year for year in range(2, 99) if not set(firsts[: year + 1]) & set(firsts[year + 1 :])]
    years = [(century, year) for century in range(11, 18) for year in endings]

    def splits_at_century(century: int, year: int) -> bool:
        whole = tokens.continuation(f" {century}{year:02}")
        return whole == tokens.continuation(f" {century}") + tokens.continuation(f"{year:02}")

    years = [pair for pair in years if splits_at_century(*pair) and splits_at_century(pair[0], 1)] or years
    while True:
        event, (century, year) = rng.choice(events), rng.choice(years)
        clean = template.format(event=event, start=f"{century}{year:02}", century=century)
        yield {
            "clean": clean,
            "corrupt": template.format(event=event, start=f"{century}01", century=century),
            "year": f"{year:02}",
            "century": century,
            "pos_YY": len(tokens.encode(clean.partition(" to the")[0])) - 1,
        }


GREATER_THAN = Drawn(
    "greater-than", "greater_than", rows, ("greater-than-reworded",), unrelated=("subject-verb",)
)
GREATER_THAN_REWORDED = Drawn("greater-than-reworded", "greater_than", partial(rows, template=REWORDED))
