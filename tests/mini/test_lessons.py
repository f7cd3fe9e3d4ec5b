import json

import dspy
import pytest

import kit
from evals.lessons.__main__ import main
from evals.lessons.findings import Finding, findings
from evals.lessons.simulated import Reader
from evals.lessons.study import ROWS, Study, find
from graphs.multihop import build
from kit.private.dspy.providers import IS_3_4
from kit.testing import scripted_lm
from programs.multihop import Answer

PERFECT = {"bare_answer_alone": 1, "good_query_alone": 1, "imitation": 1, "reading": 1}
TINY = ["--rows", "6", "--searches", "1", "--candidates", "3"]


def score(**knobs):
    with dspy.context(lm=scripted_lm(Reader(**PERFECT | knobs))):
        answers = [build(find).invoke({"question": row.question})["answer"] for row in ROWS[:12]]
    return sum(answer == row.answer for answer, row in zip(answers, ROWS, strict=False))


@pytest.mark.parametrize(
    ("knobs", "right"),
    [({}, [12]), ({"good_query_alone": 0}, [4, 5, 6]), ({"bare_answer_alone": 0}, [0]), ({"reading": 0}, [0])],
)
def test_each_knob_does_what_it_says(knobs, right):
    # Four of the questions need no second search, and an echoed question can hit the right passage by luck.
    assert score(**knobs) in right


@pytest.mark.parametrize(("imitation", "answer"), [(1, "kites"), (0, "From the context, the answer is kites.")])
def test_the_simulated_model_knows_only_its_prompt(imitation, answer):
    predict, row = dspy.Predict(Answer), next(row for row in ROWS if "make" in row.question)
    predict.demos = [row]
    with dspy.context(lm=scripted_lm(Reader(0, 0, imitation, 1))):
        assert predict(context="Acme makes kites.", question=row.question).answer == answer
        assert "unknown" in predict(context="", question=row.question).answer


@pytest.mark.parametrize(
    ("expected", "after", "interval", "verdict"),
    [
        ("up", 0.7, (0.1, 0.3), "seen"),
        ("up", 0.7, (-0.1, 0.5), "unclear"),
        ("up", 0.5, (-0.1, 0.1), "not seen"),
        ("down", 0.7, (0.1, 0.3), "opposite"),
        ("down", 0.3, (-0.3, -0.1), "seen"),
        ("down", 0.5, None, "not seen"),
        ("unchanged", 0.6, (-0.1, 0.3), "not seen"),
    ],
)
def test_an_effect_is_seen_only_when_its_interval_says_so(expected, after, interval, verdict):
    assert Finding("", "", expected, 0.5, after, interval, "share").verdict == verdict


def test_a_model_without_the_habits_shows_only_the_costs(capsys):
    assert main([*TINY, *(f"--{name.replace('_', '-')}=1" for name in PERFECT)]) == 0
    assert kit.tracking.read_artifact("lessons", "lessons.md") in capsys.readouterr().out
    logged = json.loads(kit.tracking.read_artifact("lessons", "lessons.json"))
    rows = [dict(zip(logged["columns"], row, strict=True)) for row in logged["data"]]
    assert {row["verdict"] for row in rows if row["unit"] != "tokens" and row["expected"] != "unchanged"} == {
        "not seen"
    }
    assert [row["verdict"] for row in rows if row["unit"] == "tokens"][:2] == ["seen", "seen"]


@pytest.mark.parametrize("option", ["--rows=1", "--searches=13", "--candidates=2", "--reading=1.5"])
def test_a_bad_option_is_named(option):
    with pytest.raises(kit.KitError, match=option.strip("-").partition("=")[0]):
        main([option])


def test_an_unreadable_reply_scores_zero_and_any_other_error_ends_the_study():
    with dspy.context(lm=scripted_lm("Pardon?")):
        assert [row.score for row in Study(rows=6).untuned.rows] == [0] * 6
    with dspy.context(lm=scripted_lm(lambda prompt: 1 / 0)), pytest.raises(kit.KitError, match="Mend this first"):
        _ = Study(rows=6).untuned


@pytest.mark.skipif(IS_3_4, reason="DSPy 3.4 picks other demos, and the published figures are from 3.5.")
def test_at_the_defaults_every_simulated_effect_is_seen():
    with dspy.context(lm=scripted_lm(Reader(), record=False)):
        assert [each.verdict for each in findings(Study())] == ["seen"] * 10
