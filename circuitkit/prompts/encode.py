"""From a table's rows to examples, catching the mistakes that silently spoil a score."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from circuitkit.errors import InputError, at, shown
from circuitkit.prompts import chat, columns
from circuitkit.prompts.answers import Joined, Spelling, as_one_text, as_typed, n_dangling_spaces
from circuitkit.prompts.example import Example
from circuitkit.prompts.first_tokens import begin_with_stray_space, first_tokens
from circuitkit.prompts.named_positions import DIFF, last_difference, token_index
from circuitkit.prompts.pairing import counterparts
from circuitkit.prompts.table import Cell, NotText, Row, Table, is_blank, places
from circuitkit.prompts.tokens import Tokens
from circuitkit.prompts.years import later_and_other_years

UNSCORED_ANSWER = "unscored_answer"  # the role of a column that only shows what follows the prompt
A_WORD, A_NUMBER = "the", "5"
_SIDES = ("clean", "corrupt")
_SEVERAL = (
    "have an answer of several tokens, and the metric that is named scores only the first; "
    "`answer_logprob_diff` scores all"
)
_ONE_SIDED = "have one prompt that begins or ends with a space and one that does not"
_IDENTICAL = "have the same clean and corrupt prompt"
_TRAILING = "have a prompt that ends in a space, which is kept, as no column `correct` says what follows it"


class Answers(NamedTuple):
    """The answers of one row, as they follow its clean prompt."""

    correct: list[Spelling]
    incorrect: list[Spelling]
    n_moved: int  # how many spaces leave the prompt's end, to begin them

    @property
    def spellings(self) -> list[Spelling]:
        return [*self.correct, *self.incorrect]

    @property
    def are_long(self) -> bool:
        return any(len(spelling.tokens) > 1 for spelling in self.spellings)


@dataclass
class Encoder:
    table: Table
    roles: Mapping[str, str]  # role -> column
    tokens: Tokens
    prepend_bos: bool | None = True  # None leaves it to the chat template
    literal_answers: bool = False
    whole_answers: bool = False
    render: chat.Render | None = None  # puts prompts through a chat template
    align: bool = True  # whether a pair of unequal lengths gets counterparts
    possible_answers: Sequence[str] = (A_WORD, A_NUMBER)  # what may follow a prompt that comes with none
    answers: dict[int, Answers] = field(default_factory=dict)  # of each row that has been read
    position_faults: dict[tuple[int, str], str] = field(default_factory=dict)  # by row and name
    _turns: dict[chat.Turn, chat.Rendered] = field(default_factory=dict)
    _noticed: dict[str, dict[str, Row]] = field(default_factory=lambda: defaultdict(dict))

    def check_ids(self) -> None:
        """Check the whole file: the first rows of another model's file may happen to fit this vocabulary."""
        for role, column in self.roles.items():
            if columns.holds_ids(column) and role != "year" and not role.startswith("pos_"):
                for row in self.table.rows:
                    with at(f"{self.table.source}, {row.place}"):
                        columns.token_ids(row.cells.get(column, ""), column, self.tokens.vocab)

    @property
    def position_columns(self) -> dict[str, str]:
        """Return the column of each position that the task names."""
        return {role[4:]: column for role, column in self.roles.items() if role.startswith("pos_")}

    @property
    def gives_diff(self) -> bool:
        return self.position_columns.keys() <= {"end"} and "corrupt" in self.roles

    def examples(self, numbers: Iterable[int]) -> list[Example]:
        examples, numbers = [], list(numbers)
        self._render([self.table.rows[number] for number in numbers])
        for number in numbers:
            row = self.table.rows[number]
            with at(f"{self.table.source}, {row.place}"):
                examples.append(self._example(number, row))
        return examples

    def has_long_answers(self) -> bool:
        """Say whether any row of the table has an answer of several tokens, and not by a slip."""
        self._render(self.table.rows)
        for row in self.table.rows:
            with suppress(InputError):  # a faulty row is refused where it is used
                if (answers := self._answers(row)).are_long:
                    return not begin_with_stray_space(self.tokens, answers.correct, answers.incorrect)
        return False

    def wrapping(self, number: int) -> str:
        """Return what the chat template puts round a row that has been read."""
        if not self.render:
            return ""
        turn = self._turn(self.table.rows[number], "clean")
        return chat.wrapping(turn, self._turns[turn])

    def notice(self, what: str, row: Row) -> None:
        self._noticed[what][row.place] = row

    def warnings(self) -> Iterator[str]:
        """Return the warnings of all the rows that have been read, however often."""
        for what, rows in self._noticed.items():
            count = f"{len(rows)} of {len(self.answers)} rows"
            verb, _, rest = what.partition(" ")
            verb = {"have": "has", "differ": "differs"}.get(verb, verb) if len(rows) == 1 else verb
            yield f"{self.table.source}: {count} ({places(rows.values())}) {verb} {rest}."

    def _render(self, rows: Sequence[Row]) -> None:
        """The chat template is applied to many turns at once."""
        if not self.render:
            return
        turns: set[chat.Turn] = set()
        for row in rows:
            with at(f"{self.table.source}, {row.place}"):
                turns.update(self._turn(row, side) for side in _SIDES if side in self.roles)
        if new := sorted(turns - self._turns.keys()):
            self._turns.update(zip(new, self.render(new), strict=True))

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

    def _optional(self, row: Row, role: str) -> str:
        if not isinstance(cell := self._cell(row, self.roles.get(role, "")), str):
            raise InputError(f"`{self.roles[role]}` is a list. Give it as one text.")
        return cell

    def _turn(self, row: Row, side: str) -> chat.Turn:
        """Return the user's own words. A prompt of token ids is decoded."""
        cell = self._cell(row, column := self.roles[side])
        if columns.holds_ids(column):
            words = "".join(map(self.tokens.text, columns.token_ids(cell, column, self.tokens.vocab)))
        else:
            words = columns.prompt_text(cell, column, self.literal_answers)
        return chat.Turn(self._optional(row, "system"), words)

    def _text(self, row: Row, side: str) -> str:
        """Return the prompt as the model reads it, before any space is moved to the answer."""
        turn, column = self._turn(row, side), self.roles[side]
        if is_blank(row.cells.get(column, "")) or not (turn.user or columns.holds_ids(column)):
            raise InputError(f"`{column}` is empty. Fill it in, or remove the row.")
        if not self.render:
            return turn.user
        if columns.holds_ids(column):
            raise InputError(f"`{column}` holds token ids, and a chat template takes text. Give the text.")
        rendered = self._turns[turn]
        return rendered.text + rendered.reply(self._optional(row, "prefill"), self.literal_answers)

    def _example(self, number: int, row: Row) -> Example:
        spelled = self._answers(row)
        texts = {side: self._text_before(spelled, row, side) for side in _SIDES if side in self.roles}
        clean = self._prompt(row, "clean", texts["clean"])
        corrupt = self._prompt(row, "corrupt", texts["corrupt"]) if "corrupt" in texts else clean
        correct, incorrect = self._scored_tokens(row, spelled)
        longest = max(len(correct), len(incorrect)) if self.whole_answers else 0
        if max(len(clean), len(corrupt)) + longest > self.tokens.context + 1:
            raise InputError(
                f"with its answer, the prompt is past the context of {self.tokens.context:,}. Shorten it."
            )
        start = int(clean[0] == self.tokens.bos)
        positions = self._positions(number, texts["clean"], len(clean) - start)
        if self.gives_diff and (index := last_difference(clean, corrupt)) is not None:
            positions[DIFF] = max(index - start, 0)
        self.answers[number] = spelled
        self._notice_oddities(row, spelled, texts)
        return Example(
            clean,
            corrupt,
            correct,
            incorrect,
            number,
            start,
            positions,
            whole=self.whole_answers,
            counterparts=counterparts(clean, corrupt) if self.align and len(clean) != len(corrupt) else (),
        )

    def _notice_oddities(self, row: Row, spelled: Answers, texts: Mapping[str, str]) -> None:
        for repair in (spelling.repair for spelling in spelled.spellings if spelling.repair):
            self.notice(f"{repair.value}; `task.literal_answers` turns this off", row)
        if spelled.are_long and not self.whole_answers:
            self.notice(_SEVERAL, row)
        if "corrupt" not in texts:
            return
        if texts["clean"] == texts["corrupt"]:
            self.notice(_IDENTICAL, row)
        if len({(self._turn(row, side).user[:1] == " ", texts[side][-1:] == " ") for side in _SIDES}) > 1:
            self.notice(_ONE_SIDED, row)
        has_answers = self.roles.keys() & {"correct", UNSCORED_ANSWER}
        if texts["clean"].endswith(" ") and not (has_answers or self.literal_answers):
            self.notice(_TRAILING, row)

    def _text_before(self, spelled: Answers, row: Row, side: str) -> str:
        """Return the prompt without the spaces that begin the answer. A corrupt one gets the same answer."""
        text, n_moved = self._text(row, side), spelled.n_moved
        if self.literal_answers or not text.endswith(" "):
            return text
        if side == "corrupt" and not self._text(row, "clean").endswith(" "):
            firsts = [self.tokens.text(spelling.tokens[0]) for spelling in spelled.spellings]
            n_moved = n_dangling_spaces(self.tokens, text, self.possible_answers)
            n_moved = int(firsts[0].startswith(" ")) if firsts else n_moved
        return text[: len(text) - min(n_moved, len(text) - len(text.rstrip(" ")))]

    def _positions(self, number: int, text: str, length: int) -> dict[str, int]:
        """Find a row's named positions.

        `text` is the clean prompt, and `length` its number of tokens without BOS.
        """
        if not self.position_columns:
            return {}
        row, positions = self.table.rows[number], {}
        turn = self._turn(row, "clean")
        words = turn.user if self.render else self.tokens.without_bos(text)
        n_tokens = len(self.tokens.encode(words)) if self.render else length
        for name, column in self.position_columns.items():
            try:
                positions[name] = token_index(row.cells.get(column, ""), self.tokens, words, n_tokens)
            except InputError as error:  # it matters only to a study that uses this position
                self.position_faults[number, name] = f"`{column}` {error}"
        if not self.render:
            return positions
        positions.pop("end", None)  # the template decides where that is
        moved = {
            name: chat.moved(self.tokens, turn.user, self._turns[turn], text, i)
            for name, i in positions.items()
        }
        return {name: length + from_end for name, from_end in moved.items() if from_end is not None}

    def _prompt(self, row: Row, side: str, text: str) -> tuple[int, ...]:
        column = self.roles[side]
        if columns.holds_ids(column):
            given = columns.token_ids(row.cells[column], column, self.tokens.vocab)
            ids = self.tokens.prompt(given, bool(self.prepend_bos))
        elif self.render:
            turn = self._turn(row, side)
            chat.check_not_wrapped(self.tokens, turn, self._turns[turn])
            ids = chat.encoded(self.tokens, text, self.prepend_bos)
        else:
            ids = self.tokens.prompt(text, bool(self.prepend_bos))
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

    def _scored_tokens(self, row: Row, spelled: Answers) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the correct and the incorrect tokens: each one's whole answer, or its answers' first
        tokens.
        """
        if column := self.roles.get("year"):
            return later_and_other_years(self.tokens, row.cells.get(column, ""), column)
        if not (self.whole_answers and spelled.correct):
            return first_tokens(self.tokens, spelled.correct, spelled.incorrect)
        for role, listed in (("correct", spelled.correct), ("incorrect", spelled.incorrect)):
            if len(listed) > 1:
                raise InputError(
                    f"`{self.roles[role]}` lists several answers, and answers of several tokens are scored "
                    "whole, one to a row. Keep one, or set `task.metric: logit_diff` to score first tokens."
                )
        correct, incorrect = (
            spelled.correct[0].tokens,
            spelled.incorrect[0].tokens if spelled.incorrect else (),
        )
        if correct == incorrect:
            raise InputError("the correct and the incorrect answer are the same. Change one.")
        return correct, incorrect

    def _answers(self, row: Row) -> Answers:
        prompt = self._text(row, "clean")
        is_fixed = self.literal_answers or (columns.holds_ids(self.roles["clean"]) and prompt[-1:] in " ")
        given = {role: self._given(row, role) for role in ("correct", "incorrect") if role in self.roles}
        if not (texts := [x for listed in given.values() for x in listed if isinstance(x, str)]):
            n_moved = 0 if is_fixed else self._n_dangling_spaces(row, prompt, given.get("correct", []))
            joined = Joined(n_moved, [])
        else:
            opens_reply = self.render and not self._optional(row, "prefill")
            turn = self._turns[self._turn(row, "clean")] if opens_reply else None
            joined = (as_typed if is_fixed else as_one_text)(self.tokens, prompt, texts, turn)
        of_texts, spelled = iter(joined.spellings), {"correct": [], "incorrect": list[Spelling]()}
        for role, listed in given.items():
            spelled[role] = [next(of_texts) if isinstance(x, str) else x for x in listed]
            for spelling in spelled[role]:
                self._in_vocabulary(spelling.tokens, self.roles[role])
        return Answers(spelled["correct"], spelled["incorrect"], joined.n_moved)

    def _given(self, row: Row, role: str) -> Sequence[str | Spelling]:
        """Return a column's answers: texts, or token ids, which are spelled already."""
        cell = self._cell(row, column := self.roles[role])
        if not columns.holds_ids(column):
            return columns.answer_texts(cell) or [""]
        ids = self._in_vocabulary(columns.token_ids(cell, column, self.tokens.vocab), column)
        return [Spelling(ids)] if self.whole_answers else [Spelling((token,)) for token in ids]

    def _n_dangling_spaces(self, row: Row, prompt: str, correct: Sequence[str | Spelling]) -> int:
        """Count the dangling spaces of a row with no answer to spell: it has token ids, or its metric reads
        no answer.
        """
        if not prompt.endswith(" "):
            return 0
        if not (correct or UNSCORED_ANSWER in self.roles):
            return n_dangling_spaces(self.tokens, prompt, self.possible_answers)
        first = (correct or self._given(row, UNSCORED_ANSWER))[0]
        if isinstance(first, Spelling):
            return int(self.tokens.text(first.tokens[0]).startswith(" "))
        return as_one_text(self.tokens, prompt, [first], None).n_moved
