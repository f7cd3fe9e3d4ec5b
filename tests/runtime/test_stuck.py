import dspy
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from kit.runtime.stuck import stuck
from kit.testing import scripted_lm
from tests.runtime.tools.conftest import ReAct


def exchange(number, result):
    call = {"name": "poll", "args": {"job": 1}, "id": str(number)}
    return [AIMessage(f"try {number}", tool_calls=[call]), ToolMessage(result, tool_call_id=str(number))]


@given(st.lists(st.integers(), max_size=5), st.lists(st.integers(), min_size=1, max_size=8), st.integers(2, 4))
def test_any_repeated_cycle_is_stuck_until_something_new_happens(start, cycle, repeats):
    assert stuck(start + cycle * repeats, repeats=repeats)
    assert not stuck([*start, *cycle * repeats, "new"], repeats=repeats)


def test_messages_are_compared_by_action_and_result_alone():
    same = [message for number in range(3) for message in exchange(number, "pending")]
    assert stuck(same) and not stuck(same[2:]) and not stuck([])
    assert not stuck([message for number in range(3) for message in exchange(number, f"{number}0%")])
    assert not stuck([*same[:4], HumanMessage("Look again."), *same[4:]])


def test_reacts_history():
    calls = [{"name": "poll", "args": {}}] * 3 + [{"name": "submit", "args": {"answer": "no"}}]
    agent = ReAct("task -> answer", tools=[dspy.Tool(lambda: "pending", name="poll")])
    agent.set_lm(scripted_lm([{"next_thought": "Hm.", "tool_calls": {"tool_calls": [call]}} for call in calls]))
    events = agent(task="go").history.messages
    assert stuck(dspy.History(messages=events[:3])) and not stuck(dspy.History(messages=events))
