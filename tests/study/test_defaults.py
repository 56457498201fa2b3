"""With no option set, a study gives what its author meant, or is refused with the cause."""

import re
import shutil

import pytest

from circuitkit import InputError, Report
from tests.support.lab import REFERENCE
from tests.support.models import GPT2, pretrained
from tests.support.statistics import picked

CAPITALS = """France Paris, Burkina Faso Ouagadougou, Germany Berlin, South Korea Seoul, Egypt Cairo,
New Zealand Wellington, Japan Tokyo, Saudi Arabia Riyadh, Italy Rome, Sri Lanka Colombo, Spain Madrid,
North Korea Pyongyang, Russia Moscow, Sierra Leone Freetown, China Beijing, the United Kingdom London,
Greece Athens, the Czech Republic Prague, Iran Tehran, the Philippines Manila, Poland Warsaw,
the Netherlands Amsterdam, Austria Vienna, the United States Washington, Ireland Dublin, Kenya Nairobi,
Norway Oslo, South Sudan Juba, Thailand Bangkok, Northern Ireland Belfast, Cuba Havana, Iraq Baghdad"""
INFINITY = float("inf")


@pytest.fixture
def fault(lab):
    """Runs one of the studies that once misled, under its first intervention. Gives its score and report."""

    def run(name, **keys):
        shutil.copytree(REFERENCE / "faults" / name, lab.folder, dirs_exist_ok=True)
        study = lab.folder / "study.yaml"
        study.write_text(study.read_text() + "".join(f"{key}: {x}\n" for key, x in keys.items()))
        lab.run()
        return lab.sql("FROM scores")[0], repr(Report(lab.store))

    return run


def near(*values):
    return pytest.approx(values, abs=2e-4)


@pretrained
def test_pairs_of_unequal_length_all_count(fault):
    score, report = fault("unequal-pairs-dropped", interventions="patching")
    assert picked(score, "faithfulness", "ci_low", "ci_high") == near(0.6025, 0.5667, 0.6335)
    assert picked(score, "n_examples", "n_aligned", "n_left_out") == (8, 5, 0)
    assert "5 of the 8 pairs differ in token length, and are aligned" in report


@pretrained
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("no-space-after-number", (4.7573, -0.1526, 0.0145)),
        ("list-as-prompt-text", (3.7688, -3.7688)),
        ("typed-space-in-chat", (0.8821, 0.1887, 1.0367)),
    ],
)
def test_prompts_and_answers_are_read_as_meant(fault, name, expected):
    score, _ = fault(name, interventions="patching")
    assert picked(score, "y_clean", "y_corrupt", "faithfulness")[: len(expected)] == near(*expected)


@pretrained
def test_a_papers_list_of_heads_keeps_the_mlps(lab, fault):
    score, report = fault("heads-only-list", interventions="patching")
    assert (score["faithfulness"],) == near(0.8104)
    assert "lists only heads, so every MLP is kept as background" in report
    lab.run(model=GPT2, task="p.csv", circuits={"path": "c.json", "background": []}, interventions="patching")
    assert abs(lab.scores()["c", "patching"]) < 0.005
    assert "keeps no MLP" in repr(Report(lab.store))


@pretrained
def test_neurons_are_not_taken_for_heads(fault):
    with pytest.raises(InputError, match=r"look like neurons.*`m11\.n1611`"):
        fault("neurons-read-as-heads")


@pretrained
@pytest.mark.parametrize("name", ["one-pair", "repeated-rows"])
def test_one_pair_has_an_f_and_no_interval(fault, name):
    score, report = fault(name, interventions="patching")
    assert (score["faithfulness"],) == near(0.7792)
    assert picked(score, "ci_low", "ci_high", "status", "band") == (-INFINITY, INFINITY, "noisy", None)
    assert score["why_no_band"].startswith("one pair gives no interval")
    assert all(
        text in report
        for text in ("0.78", "one pair gives no interval", "changes the logit difference by -1.17")
    )


@pretrained
def test_prompts_that_share_an_answer_give_the_change(lab, fault):
    score, _ = fault("same-answer")
    assert picked(score, "status", "n_flipped") == ("noisy", 17)
    assert score["change"] == pytest.approx(-4.06, abs=0.005)
    report = Report(lab.store)
    for text in (repr(report), report.markdown(), report.latex(), report.latex(["f"]), report._repr_html_()):
        assert "share an answer" in text
        assert "4.06" in text
        assert "83.5" not in re.sub(r"(?s)<svg.*?</svg>", "", text)
    assert "flips 17 of 24 answers" in repr(report)


@pretrained
def test_capitals_go_from_discovery_to_latex_with_every_row(lab):
    places = [re.split(r"\s(?=\S+$)", pair.strip()) for pair in CAPITALS.split(",")]
    rows = []
    for number, ((country, capital), (other, its_capital)) in enumerate(
        zip(places, places[1:] + places[:1], strict=True)
    ):
        end, start = " " * (number % 2), " " * (number % 3 == 0)
        clean, corrupt = (f"The capital of {name} is the city of{end}" for name in (country, other))
        rows.append(
            {"clean": clean, "corrupt": corrupt, "correct": start + capital, "incorrect": its_capital}
        )
    lab.write("capitals.csv", rows)
    lab.write("study.yaml", f"model: {GPT2}\ntask: capitals.csv\n")
    found = lab.cli("discover", "study.yaml", "--method", "eap", "--edges", "300", "--out", "found.json")
    n_found = int(re.search(r"on (\d+) examples", found.out)[1])
    lab.write("study.yaml", f"model: {GPT2}\ntask: capitals.csv\ncircuits: found.json\n")
    assert lab.cli("run", "study.yaml").status == 0

    scores, n_scored = lab.sql("FROM scores"), len(rows) - n_found
    assert (len(rows), len(scores), 10 <= n_found <= 22) == (32, 4, True)
    assert {picked(x, "n_examples", "metric", "n_first_token") for x in scores} == {
        (n_scored, "answer_logprob_diff", 0)
    }
    assert lab.sql("FROM performance")[0]["median_rank"] <= 3
    table = lab.cli("report", "--format", "latex").out
    printed = "".join(line for line in table.splitlines() if line[:1] != "%").replace(r"\allowbreak{}", "")
    assert printed.count(f"n = {n_scored}") == 4
    assert (
        f"{scores[0]['n_aligned']} of the {n_scored} pairs differ in token length, and are aligned" in printed
    )
    assert f"leave out {n_found} because the circuit was found on them" in printed
