"""Ordinary ways of typing a row, a position or a circuit all mean the same."""

import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from circuitkit import Graph, InputError
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.table import from_python
from circuitkit.prompts.tokens import Tokens
from tests.support.lab import PROMPTS, read_csv
from tests.support.models import GPT2
from tests.support.statistics import picked

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # it keeps a space apart from a digit
ROLES = ("clean", "corrupt", "correct", "incorrect")
WORDS = st.sampled_from(["the", "Paris", "capital", "Ouagadougou", "naïve", "went", "Sri", "O'Neil"])
NUMBERS = st.integers(0, 2030).map(str)
SPACES = st.sampled_from(["", " "])
FACT = {
    "clean": "The capital of Burkina Faso is",
    "corrupt": "The capital of Peru is",
    "correct": "Ouagadougou",
    "incorrect": "Lima",
}


@cache
def tokens_of(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    return Tokens(tokenizer.backend_tokenizer.to_str(), tokenizer.bos_token_id, len(tokenizer), 1024)


def example_of(row, name=GPT2, **options):
    encoder = Encoder(from_python([row]), {role: role for role in row}, tokens_of(name), **options)
    return encoder.examples([0])[0]


@st.composite
def rows(draw):
    """The words of two prompts and of two answers."""
    word = draw(st.sampled_from([WORDS, NUMBERS]))
    prompts = [draw(st.lists(word, min_size=2, max_size=5)) for _ in range(2)]
    answers = draw(
        st.lists(st.lists(word, min_size=1, max_size=2).map(" ".join), min_size=2, max_size=2, unique=True)
    )
    return prompts, answers


def typed(draw, words, end):
    spans = [words[0], *(f" {word}" for word in words[1:-1]), f" {words[-1]}{end}"]
    return draw(st.sampled_from(["".join(spans), spans, repr(spans), json.dumps(spans)]))


@pytest.mark.parametrize("name", [GPT2, "EleutherAI/pythia-70m", SMOL])
@given(rows(), st.data())
def test_every_way_of_typing_a_row_gives_the_tokens_of_one_text(name, row, data):
    (prompts, answers), tokens, end = row, tokens_of(name), data.draw(SPACES)
    cells = [typed(data.draw, words, end) for words in prompts] + [data.draw(SPACES) + x for x in answers]
    example = example_of(dict(zip(ROLES, cells, strict=True)), name, whole_answers=True)
    for words, prompt in zip(prompts, (example.clean, example.corrupt), strict=True):
        for answer, ids in zip(answers, (example.correct, example.incorrect), strict=True):
            assert (*prompt, *ids) == (tokens.bos, *tokens.encode(" ".join([*words, answer])))
    if name != SMOL:
        assert example.clean[1:] == tokens.encode(" ".join(prompts[0]))


def test_a_space_that_only_one_prompt_ends_in_moves_too():
    whole = {"whole_answers": True}
    assert example_of(FACT | {"corrupt": FACT["corrupt"] + " "}, **whole) == example_of(FACT, **whole)
    assert example_of(FACT | {"clean": FACT["clean"] + " "}, **whole) == example_of(FACT, **whole)


def test_an_indentation_gives_its_last_space_alone():
    row = {"clean": "def f():\n    ", "corrupt": "def g():\n    ", "correct": "return", "incorrect": "pass"}
    example, tokens = example_of(row), tokens_of(GPT2)
    assert (*example.clean[1:], *example.correct) == tokens.encode("def f():\n    return")


def test_literal_answers_are_scored_as_typed():
    example, tokens = (
        example_of(FACT | {"clean": "It is "}, literal_answers=True, whole_answers=True),
        tokens_of(GPT2),
    )
    assert (example.clean[1:], example.incorrect) == (tokens.encode("It is "), tokens.encode("Lima"))


def test_prompts_end_alike_under_every_metric_and_in_the_mean_set(lab):
    plain = [{role: row[role] for role in ROLES} for row in read_csv(PROMPTS)]
    spaced = [row | {side: f"{row[side]} " for side in ROLES[:2]} for row in plain]
    seen = []
    for listed in (plain, spaced):
        lab.write("prompts.csv", listed)
        lab.write("others.csv", [{"clean": row["clean"]} for row in listed])
        for metric in ("logit_diff", "kl"):
            [setting] = lab.plan(
                task={"path": "prompts.csv", "metric": metric}, mean={"path": "others.csv"}
            ).settings
            seen.append([example.clean for example in (*setting.examples, *setting.means.prompts)])
    assert seen == [seen[0]] * 4


def test_spans_with_no_spaces_are_refused():
    for cell in (["The", "pilot"], "['The', 'pilot']"):
        with pytest.raises(InputError, match="example 0: `clean` is a list of spans with no spaces"):
            example_of(FACT | {"clean": cell})
    literal = example_of(FACT | {"clean": "['a', 'b']"}, literal_answers=True)
    assert literal.clean[1:] == tokens_of(GPT2).encode("['a', 'b']")


def test_long_answers_are_scored_whole_unless_a_metric_is_named(lab):
    lab.write("prompts.csv", [*({role: row[role] for role in ROLES} for row in read_csv(PROMPTS)), FACT])
    lab.run(interventions="zero")
    whole = lab.values("circuit = 'heads'")
    assert picked(lab.sql("FROM scores")[0], "metric", "n_first_token") == ("answer_logprob_diff", 0)
    lab.run(interventions="zero", task={"path": "prompts.csv", "metric": "logit_diff"})
    first = lab.values("circuit = 'heads'")
    assert lab.sql("FROM scores")[0]["n_first_token"] == 1
    assert first[:-1] == pytest.approx(whole[:-1], abs=1e-4)
    assert first[-1] != pytest.approx(whole[-1], abs=0.01)
    for columns in ((), ("--columns", "f")):
        for form in ("latex", "markdown"):
            table = lab.cli("report", "--format", form, *columns).out
            assert "1 of the 9 examples have an answer of several tokens" in table
            assert any(count in table for count in ("n = 9", "| 9 |", "over 9 examples"))


def test_two_columns_for_one_role_are_refused_if_they_differ(lab):
    lab.write("prompts.csv", [FACT | {"corrupted": FACT["corrupt"]}])
    assert lab.plan(interventions="zero")
    lab.write("prompts.csv", [FACT | {"corrupted": "The capital of Chad is"}])
    with pytest.raises(
        InputError, match=r"both `corrupt` and `corrupted` could be .* differ at example 0, line 2"
    ):
        lab.plan()
    assert lab.plan(interventions="zero", task={"path": "prompts.csv", "columns": {"corrupt": "corrupted"}})


@pytest.mark.parametrize("cell", ["6", "-2", "Burkina Faso", " Faso", "aso", -2.0])
def test_a_position_by_index_or_by_text(cell):
    assert example_of(FACT | {"pos_subject": cell}).positions == {"subject": 6}


@pytest.mark.parametrize(
    ("cell", "why"), [("Mali", "not in the clean prompt"), ("a", "has 4 times"), ("-9", "has 8 tokens")]
)
def test_a_position_that_cannot_be_placed_is_refused_where_it_is_used(lab, cell, why):
    lab.write("prompts.csv", [FACT | {"pos_subject": cell}])
    assert lab.plan(interventions="zero")
    lab.write("circuits/heads.json", {"nodes": ["m0@subject"]})
    with pytest.raises(InputError, match=f"line 2: `pos_subject` is .*{why}"):
        lab.plan()


def test_a_task_with_no_named_position_has_diff(lab):
    swapped = FACT | {"clean": FACT["corrupt"], "corrupt": FACT["clean"]}
    inserted = FACT | {"clean": "The cat is", "corrupt": "The big cat is"}
    assert [example_of(row).positions for row in (FACT, swapped, inserted)] == [
        {"diff": x} for x in (6, 3, 0)
    ]

    def cells(listed, name):
        lab.write("prompts.csv", listed)
        lab.run(circuits=[], maps="mlps", interventions="patching")
        return [row["y"] for row in lab.sql("FROM maps WHERE position = ?", name)]

    found = cells([FACT, swapped], "diff")
    assert len(found) == 6
    assert found == pytest.approx(cells([row | {"pos_subject": -2} for row in (FACT, swapped)], "subject"))
    assert lab.sql("FROM maps WHERE position = 'diff'") == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.json", [[0, 1], [2, 3]]),
        ("c.json", {"movers": [[2, 3]], "Duplicate token": ["0.1"], "source": "a paper"}),
        ("c.txt", "0.1 L2H3"),
    ],
)
def test_a_plain_list_of_heads_has_every_mlp_as_background(lab, name, content):
    def kept(entry):
        [candidate] = lab.plan(circuits=entry).candidates
        return sorted(candidate.circuit.placed_names)

    lab.write(name, content)
    assert kept(name) == ["a0.h1", "a2.h3", "m0", "m1", "m2"]
    assert kept({"path": name, "background": []}) == ["a0.h1", "a2.h3"]
    assert kept({"path": name, "background": ["m1"]}) == ["a0.h1", "a2.h3", "m1"]
    assert "list only heads" in lab.cli("check", lab.study(circuits=name)).out
    lab.write("own.json", {"nodes": ["a0.h1", "a2.h3"]})
    assert kept("own.json") == ["a0.h1", "a2.h3"]


def test_classes_become_groups_and_a_slip_in_our_keys_does_not(lab):
    assert Graph.from_file(lab.write("c.json", {"movers": [[2, 3]]})).groups == {"movers": {"a2.h3"}}
    with pytest.raises(InputError, match=r"unknown key 'node'. Did you mean 'nodes'"):
        Graph.from_file(lab.write("c.json", {"node": ["a2.h3"]}))


def test_lists_of_heads_combine_without_a_model_and_keep_their_mlps(lab):
    first, second = (Graph.from_file(lab.write("c.txt", text)) for text in ("0.1 2.3", "0.1 1.1"))
    results = [first | second, first & second, first - second]
    assert [sorted(graph.node_names) for graph in results] == [
        ["a0.h1", "a1.h1", "a2.h3"],
        ["a0.h1"],
        ["a2.h3"],
    ]
    assert [graph.background for graph in results] == [{"m*"}] * 3
    assert (Graph(nodes=["m1", "a0.h1", "a1.h0"]) & first).node_names == {"m1", "a0.h1"}
    assert "<svg" in first._repr_svg_()


def test_a_folder_with_a_built_in_circuits_name_is_refused(lab):
    lab.write("ioi/mine.json", {"nodes": ["m0"]})
    with pytest.raises(InputError, match=r"both a built-in circuit and the folder .* Write `\./ioi`"):
        lab.plan(circuits="ioi")
    assert lab.plan(circuits="./ioi").names == ["mine"]
