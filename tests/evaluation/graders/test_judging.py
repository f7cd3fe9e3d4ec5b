import json

import dspy
import pytest

import kit
from kit.evaluation.metric import MetricError, grade
from kit.testing import scripted_lm

EXAMPLE = dspy.Example(question="Help?", gold="secret label").with_inputs("question")


def polite(prompt):
    return {"reason": "Looked for please.", "passed": "please" in prompt.inputs["response"]}


def test_the_judge_sees_the_rubric_but_no_label_unless_named_and_leaves_no_trace():
    lm = scripted_lm(polite)
    with dspy.context(trace=[]):
        result = grade(kit.graders.judge("Be polite.", lm=lm), EXAMPLE, dspy.Prediction(answer="Wait, please"))
        assert dspy.settings.trace == []
    assert (result.score, result.feedback) == (1, "Looked for please.")
    assert "Be polite." in lm.prompts[0].instructions
    assert "secret label" not in lm.prompts[0].text
    assert kit.graders.judge("Be polite.", expected="gold", lm=lm)(EXAMPLE, dspy.Prediction(answer="No")) == 0
    assert lm.prompts[1].inputs["reference"] == "secret label"


def test_an_unreadable_verdict_is_sampled_again_and_never_counts_as_a_fail():
    replies = iter(["?", "?"])
    lm = scripted_lm(lambda prompt: next(replies, None) or polite(prompt), name="stumbles", cache=True)
    assert kit.graders.judge("Be polite.", lm=lm)(EXAMPLE, dspy.Prediction(answer="please")) == 1
    with pytest.raises(MetricError, match="AdapterParseError"):
        grade(kit.graders.judge("Be kind.", lm=scripted_lm(lambda prompt: "?")), EXAMPLE, dspy.Prediction(answer="a"))


def test_agreement_with_given_verdicts():
    pairs = [("please", "PASS"), ("please do", "yes"), ("please go away", "0"), ("no", "fail"), ("thanks", True)]
    rows = kit.examples([{"question": "q", "answer": a, "verdict": v} for a, v in pairs], inputs="question")
    with dspy.context(lm=scripted_lm(polite)):
        agreement = kit.graders.judge("Be polite.").agreement(rows)
    assert (agreement.rate, agreement.false_passes, agreement.false_fails) == (0.6, [2], [4])
    assert agreement.kappa == pytest.approx(1 / 6)
    assert "60% of 5 rows" in str(agreement)


def test_a_bad_verdict_is_refused_before_any_call():
    lm = scripted_lm(polite)
    rows = [EXAMPLE.copy(answer="a", verdict=verdict) for verdict in ("pass", "so-so")]
    with pytest.raises(MetricError, match="Row 2 has the verdict 'so-so'"):
        kit.graders.judge("Be polite.", lm=lm).agreement(rows)
    assert not lm.prompts


@pytest.mark.parametrize("written", [list, json.dumps])
def test_agreement_grades_the_reply_stored_in_a_conversation_that_is_an_input(written):
    def row(reply, verdict):
        turns = [{"role": "user", "content": "Help me please"}, {"role": "assistant", "content": reply}]
        return {"messages": written(turns), "verdict": verdict}

    lm = scripted_lm(polite)
    rows = kit.examples([row("Wait please", "pass"), row("Go away", "fail")], inputs="messages")
    assert kit.graders.judge("Be polite.", "messages", lm=lm).agreement(rows).kappa == 1
    assert {prompt.inputs["response"] for prompt in lm.prompts} == {"Wait please", "Go away"}
    assert not any(prompt.inputs["response"] in prompt.inputs["task"] for prompt in lm.prompts)


@pytest.mark.parametrize("question", ["Help me please", [("user", "Help me please")]])
def test_agreement_never_grades_the_question(question):
    lm = scripted_lm(polite)
    rows = kit.examples([{"messages": question, "answer": "Go away", "verdict": "fail"}], inputs="messages")
    with pytest.raises(MetricError, match="no reply to grade"):
        kit.graders.judge("Be polite.", "messages", lm=lm).agreement(rows)
    assert not lm.prompts


def test_copies_do_not_narrow_the_agreement():
    rows = kit.examples([{"question": "q", "answer": "please", "verdict": "pass"}] * 20, inputs="question")
    judge = kit.graders.judge("Be polite.", lm=scripted_lm(polite))
    assert judge.agreement(rows).interval == judge.agreement(rows[:1]).interval
