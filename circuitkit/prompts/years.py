"""The answers of `greater_than`: the two-digit years above a row's start year, and the others."""

from circuitkit.errors import InputError, shown
from circuitkit.prompts.columns import whole_number
from circuitkit.prompts.table import Cell
from circuitkit.prompts.tokens import Tokens


def later_and_other_years(tokens: Tokens, cell: Cell, column: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    year = whole_number(cell)
    if year is None or not (year < 100 or 1000 <= year < 10000):
        raise InputError(f"`{column}` is {shown(cell)}. Give the start year, or its last two digits.")
    firsts = year_tokens(tokens)
    above, others = set(firsts[year % 100 + 1 :]), set(firsts[: year % 100 + 1])
    if above & others:
        raise InputError(
            "this tokenizer splits two-digit years, so one token cannot tell the years above "
            f"{year % 100} from the others. Use start years that end in 9, or the built-in task "
            "`greater-than`."
        )
    return tuple(sorted(above)), tuple(sorted(others))


def year_tokens(tokens: Tokens) -> list[int]:
    """Return the first token of each of 00 to 99."""
    years = [tokens.continuation(f"{year:02}") for year in range(100)]
    if not all(years):
        raise InputError(
            "this tokenizer has no digits, so `greater_than` cannot be used. Choose another metric."
        )
    return [ids[0] for ids in years]
