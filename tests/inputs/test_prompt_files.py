"""Every way of saving the same prompts gives the same examples, or a message that names the cause."""

import io
import json
import math
from datetime import date
from types import SimpleNamespace

import pandas
import pyarrow
import pytest
from pyarrow import parquet

from circuitkit import InputError
from circuitkit.prompts import formats, table

ROWS = [
    {"clean": "Zoé, and Bob; said", "corrupt": "Zoé, and Tom; said", "correct": " yes", "incorrect": " no"},
    {"clean": 'He wrote "in 17', "corrupt": 'He wrote "in 18', "correct": "05", "incorrect": "50"},
]
IDS = [(3763, 645), (2713, 1120)]
FRAME = pandas.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)
HEADER = "clean,corrupt,correct,incorrect"


def examples(lab, name, content, **task):
    lab.write(name, content)
    return lab.plan(task={"path": name, **task}, interventions="zero").settings[0].examples


def renamed(*names):
    return FRAME.set_axis(names, axis=1)


def with_ids(*names):
    return renamed("clean", "corrupted", *names).assign(
        **dict(zip(names, zip(*IDS, strict=True), strict=True))
    )


def as_parquet():
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def as_workbook(*frames):
    with pandas.ExcelWriter(content := io.BytesIO()) as writer:
        pandas.DataFrame({"Notes": ["none"]}).to_excel(writer, sheet_name="notes")
        for number, frame in enumerate(frames):
            frame.to_excel(writer, sheet_name=f"prompts {number}", index=False, startrow=2)
    return content.getvalue()


FEATURE_CIRCUITS = renamed("clean_prefix", "patch_prefix", "clean_answer", "patch_answer")
AUTO_CIRCUIT = [
    {
        "clean": r["clean"],
        "corrupt": r["corrupt"],
        "answers": [r["correct"]],
        "wrong_answers": [r["incorrect"]],
    }
    for r in ROWS
]
SAME = {
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "hint.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "empty-rows.csv": "\n" + CSV.replace("\n", "\n,,,\n\n"),
    "title.csv": "Prompts, second try\nclean\n\n" + CSV,
    "empty-columns.csv": CSV.replace("\n", ",,\n"),
    "CASE.CSV": renamed("Clean", "CORRUPT", "Correct", "Incorrect").to_csv(index=False),
    "eap-ig.csv": with_ids("correct_idx", "incorrect_idx").to_csv(),
    "eap-ig-2.csv": with_ids("clean_answer_idx", "corrupted_answer_idx").to_csv(),
    "records.json": ROWS,
    "columns.json": FRAME.to_json(),
    "lines.jsonl": FRAME.to_json(orient="records", lines=True),
    "lines.json": FEATURE_CIRCUITS.to_json(orient="records", lines=True),
    "auto-circuit.json": {"prompts": AUTO_CIRCUIT},
    "table.parquet": as_parquet(),
    "book.xlsx": as_workbook(FRAME),
    "eap-ig-3.csv": renamed("clean", "corrupted", "answers", "corrupted_answers").to_csv(),
    "eap-ig-4.csv": with_ids("correct_idx", "corrupted_answers_idx").to_csv(),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_examples(lab, name):
    expected = examples(lab, "clean.csv", CSV)
    assert [(*example.correct, *example.incorrect) for example in expected] == IDS
    assert examples(lab, name, SAME[name]) == expected


@pytest.mark.parametrize(
    "data", [ROWS, FRAME, FRAME.to_dict("list"), pyarrow.Table.from_pylist(ROWS)], ids=type
)
def test_tables_from_python(data):
    assert [row.cells for row in table.from_python(data).rows] == ROWS


def test_other_columns_and_encodings_are_settings(lab):
    expected = examples(lab, "clean.csv", CSV)
    content = with_ids("Country_idx", "other_idx").to_csv().encode("cp1252")
    columns = {"correct": "country_idx", "incorrect": "other_idx"}
    assert examples(lab, "own.csv", content, columns=columns, encoding="cp1252") == expected
    with pytest.raises(InputError, match=r"line 2: this is not utf-8.*task.encoding"):
        examples(lab, "own.csv", content, columns=columns)


def test_nested_fields_are_columns(lab):
    rows = [
        {
            "prompt": r["clean"],
            "flip": {"prompt": r["corrupt"]},
            "metadata": {"io": r["correct"], "s": r["incorrect"]},
        }
        for r in ROWS
    ]
    columns = {
        "clean": "prompt",
        "corrupt": "flip.prompt",
        "correct": "metadata.io",
        "incorrect": "metadata.s",
    }
    assert examples(lab, "mib.json", rows, columns=columns) == examples(lab, "clean.csv", CSV)


def test_a_year_may_be_in_correct_idx(lab):
    row = {"clean": "From 1732 to 17", "corrupted": "From 1701 to 17"}
    same = [
        examples(lab, "p.csv", [row | {name: 32}], metric="greater_than") for name in ("correct_idx", "year")
    ]
    assert same[0] == same[1]
    assert len(same[0][0].correct) == 67


def test_a_huge_prompt_is_refused_before_it_is_tokenized(lab, monkeypatch):
    lengths, tokens = [], lab.plan().models[0].card.tokens
    real = tokens._tokenizer
    counting = SimpleNamespace(
        encode=lambda text, **options: lengths.append(len(text)) or real.encode(text, **options)
    )
    monkeypatch.setattr(tokens, "_tokenizer", counting)
    for size in (1_000_000, 10_000_000):
        with pytest.raises(InputError, match=r"example 0: a text of .* characters is far longer"):
            examples(lab, "p.json", [ROWS[0] | {"clean": "a " * size}])
    assert sum(lengths) < 100_000


def test_an_answer_may_be_a_list(lab):
    row = {"clean": "a", "corrupt": "b", "correct": json.dumps([" yes", " no"]), "incorrect_idx": "[11, 13]"}
    [example] = examples(lab, "p.csv", [row])
    assert (example.correct, example.incorrect) == (IDS[0], (11, 13))


def test_word_indices_hold_for_all_prompts_and_leave_bos_out(lab):
    first, second = examples(lab, "p.json", {"word_idxs": {"S1": 1}, "prompts": AUTO_CIRCUIT})
    assert (first.positions, second.positions, first.start) == ({"s1": 1}, {"s1": 1}, 1)


REFUSED = [
    ("p.csv", f"{HEADER}\na, b,c d, e, f\n", "line 2: this row has 5 cells"),
    ("p.csv", f'{HEADER}\na,b, c, d\n"a,b, c, d\n', "line 3: unexpected end"),
    ("p.csv", f"{HEADER}\na,, c, d\n", "line 2: `corrupt` is empty"),
    ("p.csv", f"{HEADER}\na,b, c, d\n{HEADER}\n", "line 3: this row repeats the header"),
    ("p.csv", f"{HEADER},Clean\na,b, c, d,e\n", "two columns are named 'clean'"),
    ("p.csv", "clean, corrupt, correct, incorrect\na, b, c, d\n", "spaces beside their separators"),
    ("p.csv", CSV.encode("utf-16-le"), "not utf-8"),
    ("p.csv", "question,answer\na,b\n", "no line is a header"),
    ("p.csv", "", "the file is empty"),
    ("p.csv", "clean,corrupt,correct_idx,incorrect_idx\na,b,5,91000\n", "line 2.*another model"),
    ("p.csv", "clean,corrupt,correct_idx,incorrect_idx\na,b,5,Mary\n", "holds token ids"),
    ("p.csv", f"{HEADER}\na,b, c, d\na,b, Zorblax, Zorblax\n", "line 3: .* answer are the same"),
    ("p.jsonl", '{"clean": "a"}\n{"clean": }\n', "line 2: invalid JSON"),
    ("p.parquet", as_parquet()[:-9], "not a whole Parquet file"),
    ("p.ods", b"PK", "Save it as one of"),
    ("p.xlsx", b"PK", "not a whole .xlsx"),
    ("p.xlsx", as_workbook(FRAME, FRAME), "2 of its sheets"),
    ("p.xlsx", as_workbook(FRAME.assign(correct=date(2020, 1, 2))), "row 4: `correct` holds .* not text"),
    ("p.json", [ROWS[0] | {"corrupt": {"prompt": "a"}}], "example 0: `corrupt` holds .*corrupt.prompt"),
    ("p.json", [ROWS[0] | {"correct": [{"a": 1}]}], "example 0: `correct` holds .* not text"),
    ("p.json", [ROWS[0] | {"correct": True}], "example 0: `correct` holds .* not text"),
    ("p.json", [ROWS[0] | {"correct": math.inf}], "example 0: `correct` holds .* not text"),
    ("p.json", [ROWS[0] | {"correct": math.nan}], "example 0: `correct` is empty"),
    ("p.csv", f"{HEADER}\na b, c d, e, f\ng h, i j, e, f\n", "a space follows each separator"),
    ("p.csv", f"{HEADER}\na b,c d,  e,  f\n", "line 2: both answers begin with ' '.*each separator"),
    ("p.csv", f'{HEADER}\na b,c d, " e", " f"\n', "line 2: both answers begin with ' \"'"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[message for *_, message in REFUSED])
def test_refusals_name_the_file_and_the_cause(lab, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        examples(lab, name, content)


def test_limits(lab, monkeypatch):
    with lab.write("large.csv", CSV).open("r+b") as file:
        file.truncate(formats.MAX_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 256 MB"):
        lab.plan(task="large.csv")
    monkeypatch.setattr(table, "MAX_ROWS", 1)
    for name in ("bom.csv", "records.json", "table.parquet"):
        with pytest.raises(InputError, match="over 1 rows"):
            examples(lab, name, SAME[name])
