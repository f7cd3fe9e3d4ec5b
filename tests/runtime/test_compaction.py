import asyncio
import operator
from typing import Annotated, TypedDict

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import START, StateGraph

import kit
from benchmarks.compaction import run, whole_history
from kit.runtime.compaction import Notes, compaction
from kit.testing import scripted_lm

SUMMARY = {"findings": "three rooms seen", "constraints": [], "open_work": "the cellar"}


class State(TypedDict, total=False):
    goal: str
    steps: Annotated[list, operator.add]
    notes: Notes
    context: str


def test_a_forty_step_run_reads_a_third_of_the_tokens_and_is_still_right():
    (whole, _), (small, right) = run(whole_history, 40, 1600), run(compaction(), 40, 1600)
    assert right and whole.input_tokens >= 3 * small.input_tokens


def test_goal_and_constraints_outlast_a_forgetful_summary_and_the_history_stays_on_disk(tmp_path):
    def graph():
        builder = StateGraph(State).add_node("compact", compaction(limit=50)).add_edge(START, "compact")
        return builder.compile(checkpointer=kit.checkpointer(tmp_path / "threads.db"))

    steps, thread = [f"step {number} " + "x" * 30 for number in range(4)], {"configurable": {"thread_id": "t"}}
    with dspy.context(lm=scripted_lm([SUMMARY | {"constraints": ["No fire"]}, SUMMARY])):
        graph().invoke({"goal": "Find the key.", "steps": steps[:2]}, thread)
        asyncio.run(graph().ainvoke({"steps": steps[2:]}, thread))
    state = graph().get_state(thread).values
    assert state["steps"] == steps
    assert state["context"].splitlines() == [
        "Goal: Find the key.",
        "Constraints: No fire",
        "So far: three rooms seen",
        "To do: the cellar",
        steps[3],
    ]


@given(st.lists(st.integers(0, 120), min_size=1, max_size=12), st.integers(0, 3))
def test_each_step_is_either_in_the_context_or_was_summarised_exactly_once(sizes, keep):
    steps, folded = [f"<{number}>" + "x" * size for number, size in enumerate(sizes)], []
    node = compaction(
        limit=100, keep=keep, program=lambda **got: folded.append(got["steps"]) or dspy.Prediction(**SUMMARY)
    )
    state = {"goal": "g", "context": ""}
    for end in [*range(0, len(steps), 5), len(steps)]:
        state |= node.invoke(state | {"steps": steps[:end]})
    assert all("".join([*folded, state["context"]]).count(f"<{number}>") == 1 for number in range(len(steps)))
    assert all(step in state["context"] for step in steps[::-1][:keep])


def test_the_users_messages_are_kept_word_for_word():
    call = AIMessage("", tool_calls=[{"name": "look", "args": {"room": 1}, "id": "1"}])
    messages = [HumanMessage("Find the key."), call, ToolMessage("dust " * 50, tool_call_id="1"), AIMessage("Hm.")]
    with dspy.context(lm=(lm := scripted_lm(SUMMARY))):
        context = compaction(history="messages", limit=200).invoke({"messages": messages})["context"]
    assert context == "human: Find the key.\nSo far: three rooms seen\nTo do: the cellar\nai: Hm."
    assert 'look({"room": 1})' in lm.prompts[0].text


def test_an_unreadable_summary_loses_nothing():
    with dspy.context(lm=scripted_lm(lambda prompt: "nonsense")):
        assert compaction(limit=1).invoke({"goal": "g", "steps": ["one", "two"]})["context"] == "Goal: g\none\ntwo"


@pytest.mark.parametrize(("state", "message"), [({}, "needs the goal"), ({"goal": "g", "notes": "mine"}, "else")])
def test_a_state_that_does_not_fit_is_named(state, message):
    with pytest.raises(kit.KitError, match=message):
        compaction().invoke(state)
