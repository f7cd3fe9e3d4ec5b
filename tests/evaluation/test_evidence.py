"""What counts as evidence in a report, a comparison and a gate, and what may be learnt from."""

import json
from pathlib import Path

import dspy
import pytest

import kit
from kit import context
from kit.evaluation.metric import for_optimizer, grade, worth_learning
from kit.evaluation.report import Report, read_report
from kit.evaluation.rows import Row
from kit.models.usage import Usage
from kit.testing import scripted_lm
from kit.testing.gate import assert_no_worse, assert_score

KEY = "sk-proj-Ab1Cd2Ef3Gh4Ij5Kl6Mn7Op8Qr9St0Uv"


def report(scored, **fields):
    rows = [
        Row(index, dspy.Example(question=question, id=index).with_inputs("question"), score=score, parts={"a": score})
        for index, (question, score) in enumerate(scored)
    ]
    return Report(rows, len(rows), Usage(), **fields)


def test_copies_of_one_row_prove_nothing():
    before, after = report([("q", 0)] * 20), report([("q", 1)] * 20)
    assert (kit.compare(before, after).verdict, kit.compare(after, before).verdict) == ("unclear", "unclear")
    assert after.interval == after.parts["a"].interval == after.pass_at_k.interval == report([("q", 1)]).interval
    assert "20 rows (1 distinct)" in str(after) and "20 rows (1 distinct)" in str(kit.compare(before, after))


def test_copies_neither_pass_a_gate_nor_hide_a_loss():
    others = [f"q{number}" for number in range(12)]
    before = report([("copied", 0)] * 50 + [(question, 1) for question in others])
    after = report([("copied", 1)] * 50 + [(question, 0) for question in others])
    assert after.score == pytest.approx(1 / 13)
    with pytest.raises(AssertionError, match="below"):
        assert_score(after, 0.5)
    with pytest.raises(AssertionError, match="Worse"):
        assert_no_worse(after, before)


def test_rows_that_differ_only_in_a_masked_secret_stay_apart_once_saved():
    live = report([(KEY + "a", 1), (KEY + "b", 1), ("q", 0)])
    live.save("report.json")
    assert read_report("report.json").score == live.score == pytest.approx(2 / 3)


def test_a_report_with_damaged_usage_is_refused_by_name():
    saved = (Path(__file__).parents[1] / "stored/report-1.json").read_text()
    Path("report.json").write_text(saved.replace('"model"', '"edited"'))
    with pytest.raises(kit.KitError, match=r"report\.json has a damaged"):
        read_report("report.json")


def test_runs_with_different_judges_are_not_compared():
    report([("q", 1)], judges=["openai/big"]).save("before.json")
    assert kit.compare("before.json", report([("q", 1)], judges=["openai/big"])).difference == 0
    for compare in (kit.compare, lambda before, after: assert_no_worse(after, before)):
        with pytest.raises(kit.KitError, match=r"different judges: openai/big and openai/small.*lm="):
            compare("before.json", report([("q", 1)], judges=["openai/small"]))


def test_a_run_on_cells_pairs_with_a_run_on_their_typed_values():
    def run(**fields):
        return Report([Row(0, dspy.Example(fields).with_inputs("price", "vip"))], 1, Usage())

    assert kit.compare(run(price="21", vip="FALSE"), run(price=21, vip=False)).rows == 1
    with pytest.raises(kit.KitError, match="different rows"):
        kit.compare(run(price="22", vip="FALSE"), run(price=21, vip=False))


@pytest.mark.parametrize("name", ["hard.csv", "hard.jsonl"])
def test_a_key_is_masked_in_regressions(name):
    failed = report([(f"My key is {KEY}", 0), ([{"role": "user", "content": KEY}], 0)])
    assert [failed.append_regressions(name) for _ in range(2)] == [2, 0]
    assert KEY not in Path(name).read_text() and "My key is" in Path(name).read_text()
    assert KEY in json.dumps(failed.rows[0].example.question)


def test_a_failed_part_makes_no_demo_whatever_the_mean():
    row = dspy.Example(answer="a")
    parts = {name: lambda example, prediction, name=name: name != "e" for name in "abcde"}
    mean = kit.graders.mean_of(**parts)
    for metric in (parts, mean, kit.graders.all_of(inner=mean), lambda *_: dict.fromkeys("abcd", 1) | {"e": 0}):
        assert grade(metric, row, row).score == 0.8
        assert not worth_learning(grade(metric, row, row))
        assert not for_optimizer(metric)(row, row, trace=[])
    assert not mean(row, row)
    assert for_optimizer(lambda *_: {"score": 1, "toxicity": 0})(row, row, trace=[])


def test_a_default_judge_is_neither_the_model_under_test_nor_a_teacher():
    configured, other = (scripted_lm({"reason": "So.", "passed": passed}) for passed in (True, False))
    row, judge = dspy.Example(question="q", answer="a").with_inputs("question"), kit.graders.judge("Be kind.")
    with dspy.context(lm=configured), context.using(lm=other):
        assert grade(judge, row, row).score == 1
        metric = for_optimizer(judge)
        with dspy.context(lm=other):
            assert metric(row, row, trace=[])
    assert not other.prompts
    with dspy.context(lm=None), context.using(lm=configured):
        assert grade(judge, row, row).score == 1
