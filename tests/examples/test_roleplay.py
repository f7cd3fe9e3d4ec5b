import dspy
import pytest

import kit
from evals import roleplay as evaluation
from graphs.roleplay import build
from kit.runtime.exits import UNREADABLE
from kit.testing import scripted_lm
from programs.roleplay import cast

TASK = "Bake the secret cake."


def play(reply, graph=None, config=None):
    with dspy.context(lm=(lm := scripted_lm(reply))):
        return (graph or build(*cast("a chef", "a cook"), max_turns=2)).invoke({"task": TASK}, config), lm.prompts


def test_the_agents_alternate_one_instruction_at_a_time_until_done():
    replies = [{"instruction": "Mix.\nThen bake."}, {"solution": "Mixed."}, {"instruction": "Say when it is done."}]
    state, prompts = play([*replies, {"solution": "DONE"}, {"instruction": "Done."}])
    assert (state["status"], len(prompts)) == ("done", 5)
    assert state["chat"] == [
        "Instruction: Mix.",
        "Solution: Mixed.",
        "Instruction: Say when it is done.",
        "Solution: DONE",
    ]
    assert all("You are a chef" in prompt.instructions and TASK in prompt.text for prompt in prompts[::2])
    assert all("You are a cook" in prompt.instructions and TASK not in prompt.text for prompt in prompts[1::2])


@pytest.mark.parametrize(
    ("reply", "status", "turns"),
    [
        ({"instruction": "Stir.", "solution": "Stirred."}, "turn cap", 2),
        ({"instruction": "DONE"}, "nothing done", 0),
        ("???", UNREADABLE, 0),
        (lambda prompt: {"instruction": "Stir."} if "task" in prompt.inputs else "???", UNREADABLE, 0),
    ],
)
def test_every_other_exit_is_named(reply, status, turns):
    state, _ = play(reply)
    assert (state["status"], state["turns"]) == (status, turns)


def test_a_second_task_on_a_thread_starts_afresh():
    graph = build(*cast("a chef", "a cook"), checkpointer=kit.checkpointer("threads.db"))
    replies = [{"instruction": "Mix."}, {"solution": "Mixed."}, {"instruction": "DONE"}]
    first, second = (play(replies, graph, {"configurable": {"thread_id": "1"}})[0] for _ in range(2))
    assert first == second


@pytest.mark.parametrize(("offset", "score"), [(0, 1), (1, 0)])
def test_the_last_solution_is_graded_and_not_the_done_signal(offset, score):
    row = evaluation.task.train[0]
    replies = [{"instruction": "Do it."}, {"solution": f"1 + 1 = {row.answer + offset}"}, {"instruction": "DONE"}]
    with dspy.context(lm=scripted_lm(replies)):
        assert kit.evaluate(evaluation.graph, evaluation.metric, [row]).score == score
