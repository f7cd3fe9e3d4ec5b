import threading

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver

import kit
from evals.word_problems import splits
from graphs import planner, reflexion, rewoo
from kit.testing import scripted_lm
from programs.calculator import calculate

QUESTION = {"question": "There are 4 boxes of 6 eggs, and 5 break. How many are left?"}
THREAD = {"configurable": {"thread_id": "1"}}


def run(graph, reply, garbled=None):
    """Returns the final state, and the inputs of each call by its first output field."""
    asked = {}

    def respond(prompt):
        if garbled in prompt.output_fields:
            return "???"
        asked.setdefault(prompt.output_fields[0], []).append(prompt.inputs)
        return reply(prompt.inputs) if callable(reply) else reply

    with dspy.context(lm=scripted_lm(respond)):
        return graph.invoke(QUESTION, THREAD), asked


@pytest.mark.parametrize(
    ("text", "value"), [("(12 + 3) * 4", "60"), ("0.1+0.2", "0.3"), ("5 - -3", "8"), ("0 = 7", "0")]
)
def test_the_calculator_is_exact(text, value):
    assert calculate(text) == value


@pytest.mark.parametrize("text", ["9 ** 9 ** 9", "1 / 0", "print(1)", "", "2 3", "2(3)", "(...)", "1+" * 99 + "1"])
def test_the_calculator_refuses_the_rest(text):
    assert calculate(text)["error"] in ("failed", "invalid_arguments")


@given(st.integers(-999, 999), st.integers(-999, 999), st.integers(1, 999))
def test_the_calculator_agrees_with_python(a, b, c):
    assert float(calculate(f"{a} - {b} * {a} / {c}")) == pytest.approx(a - b * a / c, abs=1e-8)


def test_rewoo_runs_independent_steps_together_and_calls_the_model_twice():
    both = threading.Barrier(2, timeout=10)

    def meet(expression: str) -> str:
        if "*" in expression:
            both.wait()
        return calculate.function(expression)

    state, asked = run(rewoo.build(kit.tool(meet)), {"calculations": ["4 * 6", "#1 - #3", "5 * 0"], "answer": 24})
    assert (state["status"], state["answer"], len(asked["calculations"])) == ("solved", 24, 1)
    assert [call["evidence"] for call in asked["answer"]] == ["4 * 6 = 24\n24 - 0 = 24\n5 * 0 = 0"]


@pytest.mark.parametrize(
    ("calculations", "status"),
    [
        (["1 + 1", "1 / 0", "#2 + 1"], "partly solved"),
        (["#2 + 1", "#1 + 1"], "no evidence"),
        (["#9"], "no evidence"),
        ([], "no evidence"),
        (["1"] * 6 + ["1 / 0"], "solved"),
        (["four times six"], "unreadable reply"),
    ],
)
def test_rewoo_survives_a_bad_plan(calculations, status):
    assert run(rewoo.build(calculate), {"calculations": calculations, "answer": 2})[0]["status"] == status


def test_rewoo_follows_the_label_of_every_generated_problem():
    graph = rewoo.build(calculate)
    for row in splits()["test"]:
        state, _ = run(graph, {"calculations": row.calculations, "answer": 0})
        assert state["results"][f"#{len(row.calculations)}"] == row.answer


def test_reflexion_retries_with_every_lesson():
    def learn(inputs):
        attempts = {"none": "4 * 6", "It does not use 5.": "5 - 4 * 6"}
        return {"expression": attempts.get(inputs.get("lessons"), "4 * 6 - 5"), "lesson": inputs.get("fault")}

    state, asked = run(reflexion.build(), learn)
    assert (state["status"], state["answer"]) == ("passed the check", "19")
    assert asked["expression"][-1]["lessons"] == "It does not use 5.\nThe result is negative."


def test_reflexion_stops_at_its_limit():
    state, asked = run(reflexion.build(max_attempts=2), {"expression": "4 / 0", "lesson": "Do not."})
    assert (state["status"], state["answer"], len(asked["expression"])) == ("out of attempts", None, 2)
    assert [call["fault"] for call in asked["lesson"]] == ["4 / 0 divides by zero."]


def planning(complete, submits=True):
    def reply(inputs):
        call = {"name": "calculate", "args": {"expression": "4 * 6"}}
        if submits and "returned" in inputs.get("steps", ""):
            call = {"name": "submit", "args": {"answer": "24"}}
        review = {"complete": complete, "missing": "Five broke."}
        return {"plan": ["First.", "Second."], "calls": {"tool_calls": [call]}, "answer": 19, **review}

    return reply


def test_the_planner_hands_each_step_the_results_before_it():
    state, asked = run(planner.build([calculate]), planning(complete=True))
    assert (state["status"], state["answer"], state["plans"]) == ("done", 19, 1)
    assert [call["request"] for call in asked["calls"]][::2] == ["First.", "First. Result: 24\nSecond."]


def test_the_planner_replans_twice_with_the_review_and_bounds_each_step():
    state, asked = run(planner.build([calculate], turns_a_step=2), planning(complete=False, submits=False))
    assert (state["status"], state["answer"], len(asked["calls"])) == ("out of plans", 19, 3 * 2 * 2)
    assert ["Five broke." in call["review"] for call in asked["plan"]] == [False, True, True]
    assert state["results"][0] == "First. Result: out of turns; calculate(4 * 6) returned: 24"


def test_a_new_plan_does_not_repeat_an_earlier_plans_effects():
    acted = []
    effect = kit.tool(lambda expression: acted.append(expression) or 24, name="calculate", once=True)
    state, _ = run(planner.build([effect], checkpointer=InMemorySaver()), planning(complete=False))
    assert (state["plans"], len(acted)) == (3, 2)  # Once for each step of the first plan.


@pytest.mark.parametrize(("length", "status", "steps"), [(0, "no plan", 0), (9, "done", 4)])
def test_a_plan_that_is_empty_or_too_long(length, status, steps):
    state, _ = run(planner.build([calculate]), lambda inputs: planning(True)(inputs) | {"plan": ["Add."] * length})
    assert (state["status"], len(state["results"])) == (status, steps)


def test_a_step_that_cannot_be_read_is_the_reviewers_to_judge():
    _, asked = run(planner.build([calculate]), planning(complete=True), garbled="calls")
    assert "unreadable reply" in asked["complete"][0]["results"][0]


DESIGNS = {
    "planner": (lambda saver: planner.build([calculate], checkpointer=saver), planning(complete=True)),
    "rewoo": (lambda saver: rewoo.build(calculate, checkpointer=saver), {"calculations": ["4 * 6"], "answer": 24}),
    "reflexion": (lambda saver: reflexion.build(checkpointer=saver), {"expression": "4 / 0", "lesson": "More."}),
}
FIELDS = {"planner": "plan complete answer", "rewoo": "calculations answer", "reflexion": "expression lesson"}


@pytest.mark.parametrize(("name", "field"), [(name, field) for name in FIELDS for field in FIELDS[name].split()])
def test_an_unreadable_reply_is_an_exit_and_leaves_nothing_to_the_next_question(name, field):
    build, reply = DESIGNS[name]
    graph = build(InMemorySaver())
    first = run(graph, reply)
    spoiled, _ = run(graph, reply, garbled=field)
    assert (spoiled["status"], spoiled["answer"]) == ("unreadable reply", None)
    assert run(graph, reply) == first
