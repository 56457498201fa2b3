"""From a table's rows to examples, catching the mistakes that silently spoil a score."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from circuitkit.errors import InputError, at, shown
from circuitkit.prompts import columns
from circuitkit.prompts.example import Example
from circuitkit.prompts.table import Cell, NotText, Row, Table, is_blank, places
from circuitkit.prompts.tokens import Tokens

_SPACE_ADDED = "have an answer with no leading space, so one is added; `task.literal_answers` turns this off"
_SEVERAL = "have an answer of several tokens, of which the first is scored"
_TRAILING = "have a prompt that ends in a space, which most tokenizers expect to begin the answer instead"
_ONE_SIDED = "have one prompt that begins with a space and one that does not, as after a space beside a comma"
_IDENTICAL = "have the same clean and corrupt prompt"


@dataclass
class Encoder:
    table: Table
    roles: Mapping[str, str]  # role -> column
    tokens: Tokens
    prepend_bos: bool = True
    literal_answers: bool = False
    _noticed: dict[str, dict[str, Row]] = field(default_factory=lambda: defaultdict(dict))
    _read: set[int] = field(default_factory=set)

    def check_ids(self) -> None:
        """Over the whole file: the first rows of another model's file may happen to fit this vocabulary."""
        for role, column in self.roles.items():
            if columns.holds_ids(column) and role != "year" and not role.startswith("pos_"):
                for row in self.table.rows:
                    with at(f"{self.table.source}, {row.place}"):
                        columns.token_ids(row.cells.get(column, ""), column, self.tokens.vocab)

    def examples(self, numbers: Iterable[int]) -> list[Example]:
        examples = []
        for number in numbers:
            row = self.table.rows[number]
            with at(f"{self.table.source}, {row.place}"):
                examples.append(self._example(number, row))
            self._read.add(number)
        return examples

    def notice(self, what: str, row: Row) -> None:
        self._noticed[what][row.place] = row

    def warnings(self) -> Iterator[str]:
        """Of all the rows that have been read, however often."""
        for what, rows in self._noticed.items():
            count = f"{len(rows)} of {len(self._read)} rows"
            yield f"{self.table.source}: {count} ({places(rows.values())}) {what}."

    def _cell(self, row: Row, column: str) -> Cell:
        cell = row.cells.get(column, "")
        if any(isinstance(part, NotText) for part in (cell if isinstance(cell, tuple) else [cell])):
            inner = [name for name in row.cells if name.startswith(f"{column}.")]
            fix = (
                f"Map one of its fields in `task.columns`: {', '.join(inner)}."
                if inner
                else "Write it as text."
            )
            raise InputError(f"`{column}` holds {shown(cell)}, which is not text. {fix}")
        return cell

    def _example(self, number: int, row: Row) -> Example:
        clean = self._prompt(row, "clean")
        corrupt = self._prompt(row, "corrupt") if "corrupt" in self.roles else clean
        if clean == corrupt and "corrupt" in self.roles:
            self.notice(_IDENTICAL, row)
        sides = [str(row.cells.get(self.roles.get(role, ""), "")) for role in ("clean", "corrupt")]
        if "corrupt" in self.roles and sides[0].startswith(" ") != sides[1].startswith(" "):
            self.notice(_ONE_SIDED, row)
        correct: tuple[int, ...] = ()
        incorrect: tuple[int, ...] = ()
        if "year" in self.roles:
            correct, incorrect = self._years(row)
        elif "correct" in self.roles:
            correct, incorrect = self._answers(row, "correct"), self._answers(row, "incorrect")
            for token in set(correct) & set(incorrect):
                if not self.tokens.text(token).strip(' "'):
                    raise InputError(
                        f"both answers begin with {self.tokens.text(token)!r}, as they do when a space "
                        "follows "
                        "each separator. Remove the spaces that are not data."
                    )
                raise InputError(
                    "a correct and an incorrect answer begin with the same token, "
                    f"{self.tokens.text(token)!r}, and only the first token is scored. Use answers that "
                    "begin differently."
                )
        positions = {
            role.removeprefix("pos_"): index
            for role, column in self.roles.items()
            if role.startswith("pos_")
            and (index := columns.whole_number(row.cells.get(column, ""))) is not None
        }
        return Example(
            clean, corrupt, correct, incorrect, number, int(clean[0] == self.tokens.bos), positions
        )

    def _prompt(self, row: Row, role: str) -> tuple[int, ...]:
        column = self.roles[role]
        cell = self._cell(row, column)
        if is_blank(cell):
            raise InputError(f"`{column}` is empty. Fill it in, or remove the row.")
        if columns.holds_ids(column):
            ids = self.tokens.prompt(columns.token_ids(cell, column, self.tokens.vocab), self.prepend_bos)
        elif isinstance(cell, str):
            ids = self.tokens.prompt(cell, self.prepend_bos)
            if cell.endswith((" ", "\xa0")):
                self.notice(_TRAILING, row)
        else:
            raise InputError(f"`{column}` is a list. Give the prompt as one text.")
        if len(ids) > self.tokens.context:
            raise InputError(
                f"`{column}` has {len(ids):,} tokens, and the model's context is {self.tokens.context:,}. "
                "Shorten the prompt."
            )
        return self._in_vocabulary(ids, column)

    def _in_vocabulary(self, ids: tuple[int, ...], column: str) -> tuple[int, ...]:
        if not ids:
            raise InputError(f"`{column}` is empty, or gives no token. Fill it in, or remove the row.")
        if max(ids) >= self.tokens.vocab:
            raise InputError(
                f"`{column}` gives token {max(ids)}, which the model lacks. Use its own tokenizer."
            )
        return ids

    def _answers(self, row: Row, role: str) -> tuple[int, ...]:
        column = self.roles[role]
        cell = self._cell(row, column)
        if columns.holds_ids(column):
            return self._in_vocabulary(columns.token_ids(cell, column, self.tokens.vocab), column)
        last = str(row.cells[self.roles["clean"]])[-1]
        firsts = []
        for text in columns.answer_texts(cell):
            joined = last.isspace() or text[:1].isspace() or (last.isdigit() and text.isdigit())
            if text and not (joined or self.literal_answers):
                self.notice(_SPACE_ADDED, row)
                text = f" {text}"
            ids = self._in_vocabulary(self.tokens.continuation(text), column)
            if len(ids) > 1:
                self.notice(_SEVERAL, row)
            firsts.append(ids[0])
        return self._in_vocabulary(tuple(firsts), column)

    def _years(self, row: Row) -> tuple[tuple[int, ...], tuple[int, ...]]:
        column = self.roles["year"]
        year = columns.whole_number(cell := row.cells.get(column, ""))
        if year is None or not (year < 100 or 1000 <= year < 10000):
            raise InputError(f"`{column}` is {shown(cell)}. Give the start year, or its last two digits.")
        firsts = year_tokens(self.tokens)
        above, others = set(firsts[year % 100 + 1 :]), set(firsts[: year % 100 + 1])
        if above & others:
            raise InputError(
                "this tokenizer splits two-digit years, so one token cannot tell the years above "
                f"{year % 100} from the others. Use start years that end in 9, or the built-in task "
                "`greater-than`."
            )
        return tuple(sorted(above)), tuple(sorted(others))


def year_tokens(tokens: Tokens) -> list[int]:
    """The first token of each of 00 to 99."""
    years = [tokens.continuation(f"{year:02}") for year in range(100)]
    if not all(years):
        raise InputError(
            "this tokenizer has no digits, so `greater_than` cannot be used. Choose another metric."
        )
    return [ids[0] for ids in years]
