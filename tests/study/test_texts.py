"""Studies of prompts without pairs, of generated texts and of directions, as a user runs them."""

import json
import re
from random import Random

import numpy
import pytest
import torch
from safetensors.numpy import load_file, save_file
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

from circuitkit import Graph, InputError, Pipeline, Report
from circuitkit.engine.texts import generation
from tests.support.lab import PROMPTS, read_csv
from tests.support.models import GPT2, gpt2_tokenizer, pretrained
from tests.support.plain_changes import PlainChanges

ROWS = read_csv(PROMPTS)[:6]
LINES = [row["clean"] for row in ROWS]
OTHERS = [
    "The river runs past the mill.",
    "Bees live for a few weeks",
    "Hello, world, and all who live in it",
]
NODES = ["a0.h1", "a1.h3@end", "m1"]
GENERATE = {"generate": {"max_new_tokens": 4}}
DIRECTION = numpy.random.default_rng(0).standard_normal((2, 24)).astype("float32")


def ids(text):
    return (50256, *gpt2_tokenizer().encode(text))


@pytest.fixture
def plain(lab):
    lab.write("lines.txt", "\n".join(LINES) + "\n")
    lab.write("others.txt", "\n".join(OTHERS))
    lab.write("nodes.json", {"nodes": NODES})
    return PlainChanges(AutoModelForCausalLM.from_pretrained(lab.model), DIRECTION)


@pytest.fixture
def n_generated(monkeypatch):
    """How many prompts each call has generated on."""
    counts, generate = [], generation.generate
    monkeypatch.setattr(
        generation, "generate", lambda one, x, *rest: counts.append(len(x)) or generate(one, x, *rest)
    )
    return counts


def texts(lab, intervention, column="text"):
    return [row[column] for row in lab.sql("FROM generations WHERE intervention = $1", intervention)]


def test_a_list_of_texts_reports_its_change_in_loss(lab, plain):
    lab.run(task="lines.txt", circuits="nodes.json")
    assert [row["intervention"] for row in lab.sql("FROM scores")] == ["zero", "mean", "mean-positional"]
    lab.run(
        task="lines.txt",
        circuits="nodes.json",
        interventions="knockout-mean",
        knockouts=True,
        controls={"random": 3},
    )
    means = plain.means(map(ids, LINES))
    before, after, one_less = (
        numpy.array([plain.loss("knockout-mean", names, ids(x), means) for x in LINES])
        for names in ([], NODES, NODES[:2])
    )
    [score] = lab.sql("FROM scores")
    assert (score["status"], score["metric"]) == ("unpaired", "loss")
    assert [score[x] for x in ("faithfulness", "ci_low", "band", "y_corrupt", "empty_score")] == [None] * 5
    assert [score["change"], score["change_low"], score["change_high"]] == pytest.approx(
        [(after - before).mean(), *stats.ttest_rel(after, before).confidence_interval()], abs=1e-4
    )
    assert {row["y_corrupt"] for row in lab.sql("FROM examples") + lab.sql("FROM performance")} == {None}
    [knockout] = lab.sql("FROM knockouts WHERE node = 'm1'")
    assert (knockout["faithfulness"], knockout["change"]) == (
        None,
        pytest.approx((one_less - after).mean(), abs=1e-4),
    )
    random = [abs(row["change"]) for row in lab.sql("FROM variants WHERE variant LIKE 'random%'")]
    assert lab.sql("FROM controls")[0]["p_value"] == (1 + sum(x >= abs(score["change"]) for x in random)) / 4
    report = Report(lab.store)
    assert f'moves the loss on the task "lines" from {before.mean():.2f} to {after.mean():.2f}' in repr(
        report
    )
    assert "Faithfulness" not in repr(report) + report._repr_html_()
    assert all(
        f"{score['change']:+.2g}"[:4] in text.replace("$-$", "-")
        for text in (report.markdown(), report.latex())
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeff" + "\r\n\r\n".join(OTHERS) + "\r\n"),
        ("p.txt", "\n".join(["Prompt", *OTHERS])),
        ("p.csv", [{"Text": text, "id": 1} for text in OTHERS]),
        ("p.csv", [{"clean": text, "prompt": "a note"} for text in OTHERS]),
        ("p.json", OTHERS),
        ("p.jsonl", "\n".join(json.dumps({"prompt": text}) for text in OTHERS)),
    ],
)
def test_prompts_are_read_as_they_are_saved(lab, name, content):
    lab.write(name, content)
    [setting] = lab.plan(task=name).settings
    assert [example.clean for example in setting.examples] == list(map(ids, OTHERS))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"interventions": ["patching"]}, "`patching` needs a corrupt prompt"),
        ({"interventions": ["zero", "noising"]}, "`noising` needs a corrupt prompt"),
        ({"mean": {"over": "corrupt"}}, "needs a corrupt prompt"),
        ({"audit": "all"}, "the audit needs a corrupt prompt"),
        ({"task": {"path": "lines.txt", "metric": "kl"}, "maps": "heads"}, "a map needs a corrupt prompt"),
        ({"circuits": {"discover": "eap", "nodes": 3}}, "`eap` needs a metric of the next token"),
        ({"circuits": {"discover": "mean-difference"}}, "without `against`"),
        ({"circuits": {"discover": "das"}}, "needs `site`"),
        ({"circuits": {"discover": "mean-difference", "nodes": 3}}, "takes no `nodes`"),
        ({"task": {"path": "lines.txt", "metric": "contains"}}, "Add `generate"),
        ({"task": {"path": "lines.txt", "metric": "contains", **GENERATE}}, "no column `correct`"),
        ({"task": {"path": "lines.txt", "metric": "kl", **GENERATE}}, "reads logits"),
        ({"task": {"path": "lines.txt", "pattern": "a"}}, "is for the metric `contains`"),
        ({"task": {"path": "lines.txt", "pattern": "(", **GENERATE}}, "no regular expression"),
        ({"task": {"path": "lines.txt", "generate": {"max_new_tokens": 60}}}, "line 1: with 60 new tokens"),
        ({"task": "slip.csv"}, "no column `corrupt`"),
        ({"task": "tabs.txt"}, "every line has a tab"),
        ({"interventions": [{"steer": []}]}, "from 1 to 100 strengths"),
        ({"interventions": ["steer"]}, "from 1 to 100 strengths"),
        ({"interventions": [{"steer": 1}], "circuits": "circuits/edges.json"}, "no vector for an edge"),
        ({"interventions": ["mean-positional"], "side_effects": "others.txt"}, "no intervention to measure"),
        ({"interventions": ["zero"], "circuits": "direction.json"}, "always left live"),
        ({"circuits": "wide.json"}, "24 numbers each, and `m1` has 96"),
        ({"circuits": "row.json"}, "directions of `r1` are 0-1"),
        ({"circuits": "bare.json"}, "needs an array"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(lab, plain, keys, message):
    numpy.save(lab.folder / "d.npy", DIRECTION)
    for name, node in {"direction": "r1.d0", "wide": "m1.d0", "row": "r1.d2"}.items():
        lab.write(f"{name}.json", {"nodes": [node], "directions": "d.npy"})
    lab.write("bare.json", {"nodes": ["r1.d0"]})
    lab.write("slip.csv", [{"clean": "a b", "corupt": "a c"}])
    lab.write("tabs.txt", "good\tbad\na b\ta c\n")
    with pytest.raises(InputError, match=re.escape(message)):
        lab.plan(**{"task": "lines.txt", "circuits": "nodes.json"} | keys)


def test_texts_are_stored_and_no_metric_generates_them_again(lab, plain, n_generated):
    names, means = ["noising", "steer -2", "steer 0.5"], plain.means(map(ids, LINES))
    lab.write(
        "pairs.csv",
        rows := [
            {"clean": x["clean"], "corrupt": x["clean"].replace("to", "at"), "side": "ab"[n % 2]}
            for n, x in enumerate(ROWS)
        ],
    )
    task, study = (
        {"path": "pairs.csv", **GENERATE},
        {"circuits": "nodes.json", "interventions": ["noising", {"steer": [-2, 0.5]}]},
    )
    lab.run(task=task, **study)

    def expected(name, nodes, side="clean"):
        new = (plain.generate(name, nodes, ids(x[side]), ids(x["corrupt"]), 4, means, [50256]) for x in rows)
        return list(map(gpt2_tokenizer().decode, new))

    own, corrupt = expected("knockout-zero", []), expected("knockout-zero", [], "corrupt")
    assert texts(lab, "noising", "clean_text") == own
    assert [texts(lab, name) for name in names] == [expected(name, NODES) for name in names]
    assert lab.values("intervention = 'steer -2'") == [
        a != b for a, b in zip(texts(lab, "steer -2"), own, strict=True)
    ]

    n_generated.clear()
    word = own[0].split()[0]
    assert lab.run(task=task | {"pattern": re.escape(word)}, **study) == (3, 0)
    assert [
        (x["y_clean"], x["y_corrupt"], x["y_circuit"])
        for x in lab.sql("FROM examples WHERE intervention = 'noising'")
    ] == [
        tuple(word in text for text in three)
        for three in zip(own, corrupt, texts(lab, "noising"), strict=True)
    ]
    lab.write(
        "mine.py",
        "def size(texts, rows):\n    return [len(x) * (row['side'] == 'a') for x, row in zip(texts, rows)]\n",
    )
    lab.run(task=task | {"metric": "mine:size"}, **study)
    assert lab.values("intervention = 'steer 0.5'") == [
        len(x) * (n % 2 == 0) for n, x in enumerate(texts(lab, "steer 0.5"))
    ]
    lab.write("pairs.csv", [row | {"side": "b", "correct": word} for row in rows])
    lab.run(task=task | {"metric": "mine:size"}, **study)
    assert set(lab.values()) == {0}
    lab.run(task=task, **study)
    assert lab.values("intervention = 'noising'") == [word in text for text in texts(lab, "noising")]
    assert not n_generated

    before = lab.sql("FROM generations")
    next((lab.store / "texts").iterdir()).unlink()
    assert lab.run(task=task, **study) == (0, 3)
    assert (n_generated, lab.sql("FROM generations")) == ([6], before)
    lab.write("pairs.csv", [*rows, {"clean": "One more", "corrupt": "One less", "side": "a"}])
    lab.run(task=task, circuits="nodes.json", interventions="noising")
    assert n_generated == [6, 1, 1, 1]


def test_sampled_texts_follow_the_seed_and_not_the_rows(lab, plain):
    def sampled(lines, seed):
        lab.write("lines.txt", "\n".join(lines))
        task = {"path": "lines.txt", "generate": {"max_new_tokens": 3, "temperature": 2}}
        lab.run(fresh=True, task=task, circuits="nodes.json", interventions="knockout-zero", seed=seed)
        return texts(lab, "knockout-zero")

    assert sampled(LINES, 0)[1:4] == sampled(LINES[3:0:-1], 0)[::-1] != sampled(LINES[1:4], 1)


def test_every_default_and_resample_generate(lab):
    lab.write("all.json", {"removed": []})
    lab.write(
        "pairs.csv",
        [{"clean": f"When {a} met Bob", "corrupt": f"When {a} saw Tom"} for a in ("Amy", "Eve", "Sam")],
    )
    names = ["patching", "zero", "mean", "resample"]
    lab.run(task={"path": "pairs.csv", **GENERATE}, circuits=["all.json", "circuits"], interventions=names)
    rows = lab.sql(
        "SELECT circuit, count(*) AS n, count_if(text = clean_text) AS same FROM generations GROUP BY ALL"
    )
    assert {row["circuit"]: (row["n"], row["same"] == 12) for row in rows} == {
        "all": (12, True),
        "heads": (12, False),
        "edges": (12, False),
    }


def test_side_effects_take_the_tasks_means_at_every_token(lab, plain):
    lab.write("nodes.json", {"nodes": ["a0.h1", "m1@end"]})
    lab.write("few.csv", ROWS)
    names = ["patching", "knockout-mean", {"steer": [1, 3]}]
    lab.run(task="few.csv", circuits="nodes.json", interventions=names, side_effects="others.txt")
    assert "`side_effects` leaves out patching" in " ".join(lab.record["warnings"])
    means, found = plain.means(map(ids, LINES)), lab.sql("FROM side_effects")
    assert [row["intervention"] for row in found] == ["knockout-mean", "steer 1", "steer 3"]
    for row in found:
        everywhere = (["a0.h1", *(f"m1@{n}" for n in range(len(ids(x)) - 1))] for x in OTHERS)
        after = [
            plain.loss(row["intervention"], nodes, ids(x), means)
            for nodes, x in zip(everywhere, OTHERS, strict=True)
        ]
        before = [plain.loss("knockout-zero", [], ids(x)) for x in OTHERS]
        assert [row[x] for x in ("loss", "clean_loss", "change_low", "change_high")] == pytest.approx(
            [numpy.mean(after), numpy.mean(before), *stats.ttest_rel(after, before).confidence_interval()],
            abs=2e-4,
        )
    report = Report(lab.store)
    assert all("side effect" in text for text in (repr(report), report.markdown(), report.latex()))
    assert "nodes-steering.svg" in [path.name for path in report.save_svg(lab.folder / "plots")]


def test_generated_text_stays_text(lab, plain, monkeypatch):
    hostile = "=1+1 <script>alert(1)</script> \x1b[31m \\input{x} /home/x/y"
    monkeypatch.setattr(
        "circuitkit.prompts.tokens.Tokens.decode", lambda self, tokens: f"{hostile}{tokens[:1]}"
    )
    lab.run(task={"path": "lines.txt", **GENERATE}, circuits="nodes.json", interventions="knockout-zero")
    page, shown = Report(lab.store)._repr_html_(), repr(Report(lab.store))
    assert "&lt;script&gt;alert(1)" in page and "/home/x/y" in page
    assert "<script>alert" not in page and r"\textbackslash{}input" in page
    assert "alert(1)" in shown and "\x1b" not in shown
    assert (
        lab.cli("sql", "SELECT text FROM generations", "--format", "csv")
        .out.splitlines()[1]
        .lstrip('"')
        .startswith("'=1")
    )


def test_a_direction_from_a_file_with_its_controls_and_export(lab, plain, telling):
    save_file({"directions": DIRECTION}, lab.folder / "d.safetensors")
    lab.write("d.json", {"nodes": ["r*.d1", "r1.d0@end"], "directions": "d.safetensors"})
    lab.run(circuits="d.json", controls={"random": 2}, n_examples=12)
    assert [row["intervention"] for row in lab.sql("FROM scores")] == [
        "noising",
        "knockout-zero",
        "knockout-mean",
    ]
    expected = [
        plain.under("noising", ["r*.d1", "r1.d0@end"], ids(x["clean"]), ids(x["corrupt"]))[-1][
            [x["correct_idx"], x["incorrect_idx"]]
        ]
        for x in telling[:12]
    ]
    assert lab.values("intervention = 'noising'") == pytest.approx(
        [float(a - b) for a, b in expected], abs=2e-4
    )
    accuracies = lab.scores("interchange_accuracy")
    assert list(accuracies.values()) == [sum(float(a < b) for a, b in expected) / 12, None, None]
    assert len({row["y_circuit"] for row in lab.sql("FROM variants")}) == 6
    [candidate] = lab.plan().candidates
    control = candidate.spliced.control(Random(0)).units.space.directions.rows
    assert numpy.linalg.norm(control, axis=1) == pytest.approx(numpy.linalg.norm(DIRECTION, axis=1))
    for out in ("again.json", "again.safetensors"):
        assert lab.cli("export", "d", "--store", "results", "--out", out).status == 0
    assert (load_file(lab.folder / "again.safetensors")["directions"] == DIRECTION).all()
    assert lab.run(circuits="again.json", controls={"random": 2}, n_examples=12) == (0, 3)
    assert "interchange accuracy" in repr(Report(lab.store)) and "r1.d0" in Report(lab.store)._repr_html_()


@pytest.mark.parametrize("site", ["r1", "m1", "a2"])
def test_the_difference_of_means_is_found_on_other_rows(lab, plain, telling, site):
    lab.run(circuits={"discover": "mean-difference", "site": site, "position": "S1"}, interventions="noising")
    scored = {row["example"] for row in lab.sql("FROM examples")}
    own = site.replace("m", "n")
    expected = sum(
        plain.run(ids(x["clean"]))[1][own][2] - plain.run(ids(x["corrupt"]))[1][own][2]
        for x in _found_on(lab, telling)
    )
    graph = Graph.from_store(lab.store, "mean-difference")
    assert graph.nodes == {f"{site}.d0@s1"}
    assert numpy.asarray(graph.directions)[0] == pytest.approx(
        expected / len(_found_on(lab, telling)), abs=1e-4
    )
    assert not scored & {example.row for example in lab.plan().discoveries[0].examples}
    assert lab.sql("FROM controls")[0]["n_random"] == 10


def _found_on(lab, rows):
    return [rows[example.row] for example in lab.plan().discoveries[0].examples]


def test_with_no_site_the_layer_that_carries_most_is_chosen(lab, telling):
    lab.write(
        "prompts.csv",
        [
            row | {key: telling[0][key] for key in ("corrupt", "correct_idx", "incorrect_idx")}
            for row in telling[:12]
        ],
    )
    entries = [
        {"discover": "mean-difference", "name": site or "best", "site": site, "held_out": False}
        for site in (None, "r0", "r1")
    ]
    lab.run(circuits=entries, interventions="noising", controls={"random": 0})
    best, *each = lab.scores("y_circuit").values()
    assert best == pytest.approx(min(each)) != max(each)


@pytest.mark.parametrize("site", ["r1", "m1", "a1"])
def test_das_learns_directions_that_swap_more_than_random_ones(lab, telling, site):
    entry = {"discover": "das", "site": site, "rank": 2, "steps": 150, "held_out": False}
    lab.run(circuits=entry, interventions="noising", audit="illusion", n_examples=8)
    [control], graph = lab.sql("FROM controls"), Graph.from_store(lab.store, "das")
    rows = numpy.asarray(graph.directions)
    assert graph.nodes == {f"{site}.d0@end", f"{site}.d1@end"}
    assert rows @ rows.T == pytest.approx(numpy.eye(2), abs=1e-5)
    assert control["faithfulness"] < control["random_min"]
    whole = {
        "r1": [f"r1.d{n}@end" for n in range(24)],
        "m1": ["m1@end"],
        "a1": [f"a1.h{n}@end" for n in range(4)],
    }[site]
    stand_ins = {
        row["variant"]: row["y_circuit"]
        for row in lab.sql("FROM variants WHERE role = 'illusion' AND y_circuit NOT NULL")
    }
    circuits = {"whole site": Graph(whole, directions=numpy.eye(24) if site == "r1" else None)}
    if site != "r1":
        layer = AutoModelForCausalLM.from_pretrained(lab.model).transformer.h[1]
        basis = torch.linalg.qr((layer.mlp if site == "m1" else layer.attn).c_proj.weight.detach()).Q.numpy()
        circuits["read part"] = Graph(graph.nodes, directions=rows @ basis @ basis.T)
    for name, circuit in circuits.items():
        circuit.to_json(lab.folder / f"stand-ins/{name}.json")
    lab.run(circuits="stand-ins/*.json", interventions="noising", n_examples=8)
    assert {row["circuit"]: row["y_circuit"] for row in lab.sql("FROM scores")} == pytest.approx(
        stand_ins, abs=1e-3
    )


def test_the_pipeline_finds_a_direction_and_generates_with_it(lab, plain, n_generated):
    pipe = Pipeline(lab.model, LINES, generate={"max_new_tokens": 3}, quiet=True)
    graph = pipe.discover("mean-difference", against=OTHERS, site="r1")
    plain.directions = torch.tensor(numpy.asarray(graph.directions))
    for how, name in ((None, "knockout-zero"), ("knockout-zero", "knockout-zero"), ({"steer": 3}, "steer 3")):
        nodes = ["r1.d0"] * bool(how)
        expected = [
            gpt2_tokenizer().decode(plain.generate(name, nodes, ids(x), (), 5, None, [50256])) for x in OTHERS
        ]
        assert pipe.generate(OTHERS, intervention=how, max_new_tokens=5) == expected
    n_generated.clear()
    assert (
        pipe.generate(OTHERS[1], graph, "knockout-zero", max_new_tokens=5)
        == pipe.generate(OTHERS, None, "knockout-zero", max_new_tokens=5)[1:2]
    )
    assert not n_generated
    report = pipe.evaluate(intervention={"steer": [-1, 1]}, side_effects=OTHERS, controls=1)
    assert list(report.scores) == ["steer -1", "steer 1"]
    assert len(lab.sql("FROM side_effects")) == 2
    with pytest.raises(InputError, match="say what to do"):
        pipe.generate(OTHERS, graph)


def test_a_bundle_of_texts_is_verified_and_its_study_removed(lab, plain):
    entry = {"discover": "mean-difference", "against": "others.txt"}
    lab.study(
        task={"path": "lines.txt", **GENERATE},
        circuits=entry,
        side_effects="others.txt",
        controls={"random": 1},
    )
    assert lab.cli("check", "study.yaml").status == 0
    assert lab.cli("run", "study.yaml").status == 0
    assert lab.cli("bundle", "study.yaml", "--out", "b.zip").status == 0
    outcome = lab.cli("verify", "b.zip", "--all")
    assert outcome.status == 0, outcome
    assert lab.cli("remove", "study", "--yes").status == 0
    assert not list((lab.store / "texts").iterdir())


@pretrained
@pytest.mark.parametrize("name", [GPT2, "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_say_what_plain_hooks_make_them_say(lab, name):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    rows = 0.2 * numpy.random.default_rng(0).standard_normal((1, model.config.hidden_size))
    nodes, plain = ["a9.h6", "a5.h1@end", "m3.n7", "r8.d0"], PlainChanges(model, rows)
    Graph(nodes, directions=rows).to_json(lab.folder / "c.json")
    lab.write(
        "pairs.csv",
        pairs := [
            {"clean": "The cat sat on", "corrupt": "The dog ran to"},
            {"clean": "I like", "corrupt": "We hate"},
        ],
    )
    lab.write("others.txt", OTHERS[0])
    task, names = (
        {"path": "pairs.csv", "generate": {"max_new_tokens": 3}},
        ["noising", "knockout-mean", "steer 9"],
    )
    lab.run(model=name, task=task, circuits="c.json", interventions=names, side_effects="others.txt")

    def tokens(text):
        return (tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False))

    means = plain.means(tokens(row["clean"]) for row in pairs)
    for how in names:
        new = (plain.generate(how, nodes, tokens(x["clean"]), tokens(x["corrupt"]), 3, means) for x in pairs)
        assert texts(lab, how) == list(map(tokenizer.decode, new))
    assert any(row["text"] != row["clean_text"] for row in lab.sql("FROM generations"))
    everywhere = [
        *(x for x in nodes if "@" not in x),
        *(f"a5.h1@{n}" for n in range(len(tokens(OTHERS[0])) - 1)),
    ]
    assert [row["loss"] for row in lab.sql("FROM side_effects")] == pytest.approx(
        [plain.loss(how, everywhere, tokens(OTHERS[0]), means) for how in names[1:]], abs=2e-3
    )
