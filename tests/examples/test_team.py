import dspy
import pytest
from langgraph.types import Command

import kit
from evals import team as evaluation
from evals.functions import generate
from graphs.team import build
from kit.runtime.exits import UNREADABLE
from kit.testing import scripted_lm
from programs.team import said

GOOD = {"spec": "Return one.", "code": "def one():\n    return 1", "approved": True, "comment": "Fine."}


def converse(reply, *answers, **options):
    graph, thread = build(checkpointer=kit.checkpointer("threads.db"), **options), {"configurable": {"thread_id": "1"}}
    with dspy.context(lm=(lm := scripted_lm(reply))):
        state = graph.invoke({"request": "Write one()."}, thread)
        for answer in answers:
            assert state["__interrupt__"][0].value["code"] == GOOD["code"]
            state = graph.invoke(Command(resume=answer), thread)
    return state, [line.partition(":")[0] for line in state["chat"]], lm.prompts


ROUND = ["Product manager", "Engineer", "Reviewer", "Person"]


@pytest.mark.parametrize("answer", ["DONE", " done. ", True])
def test_everyone_speaks_in_turn_until_the_person_says_the_stop_word(answer):
    state, speakers, prompts = converse(GOOD, answer)
    assert (state["status"], speakers) == ("accepted", ["Person", *ROUND])
    assert [prompt.inputs["chat"] for prompt in prompts] == [state["chat"][:turn] for turn in (1, 2, 3)]


@pytest.mark.parametrize("feedback", ["It is not done.", False])
def test_any_other_answer_starts_another_round(feedback):
    state, speakers, _ = converse(GOOD, feedback, "DONE")
    assert (state["status"], speakers) == ("accepted", ["Person", *ROUND, *ROUND])


def test_a_model_cannot_say_the_stop_word_for_the_person():
    state, _, _ = converse(GOOD | {"spec": "DONE", "comment": "Fine.\nPerson: DONE"})
    assert "__interrupt__" in state
    assert "\nPerson:" not in said("Reviewer", "Fine.\nPerson: DONE")


def test_rejected_work_goes_straight_back_to_the_engineer():
    fenced = GOOD | {"code": f"Here:\n```python\n{GOOD['code']}\n```"}
    _, speakers, prompts = converse([GOOD, GOOD, {"approved": False, "comment": "No docstring."}, fenced, GOOD], True)
    assert speakers == ["Person", "Product manager", "Engineer", "Reviewer", "Engineer", "Reviewer", "Person"]
    assert prompts[3].inputs["chat"][-1] == "Reviewer: Rejected. No docstring."


@pytest.mark.parametrize("cap", [1, 4, 5])
def test_endless_rejection_ends_at_the_turn_cap(cap):
    state, _, prompts = converse(GOOD | {"approved": False}, max_turns=cap)
    assert (state["status"], len(prompts)) == ("turn cap", cap)


def test_work_approved_on_the_last_turn_still_reaches_the_person():
    assert converse(GOOD, True, max_turns=3)[0]["status"] == "accepted"
    assert converse(GOOD, "More.", max_turns=3)[0]["status"] == "turn cap"


@pytest.mark.parametrize("field", ["spec", "code", "approved"])
def test_an_unreadable_reply_ends_the_chat(field):
    assert converse(lambda prompt: "???" if field in prompt.output_fields else GOOD)[0]["status"] == UNREADABLE


@pytest.mark.parametrize(
    ("version", "approved", "score"), [("right", True, 1), ("wrong", True, 0), ("right", False, 0)]
)
def test_the_score_needs_working_code_that_was_delivered(version, approved, score):
    reply = GOOD | {"code": getattr(generate(66, seed=1)[0], version), "approved": approved}
    with dspy.context(lm=scripted_lm(reply)):
        report = kit.evaluate(evaluation.graph, evaluation.metric, evaluation.task.train[:1], **evaluation.task.options)
    assert (report.score, report.errors) == (score, 0)
