import dspy
import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

import kit
from kit.evaluation.graders import path, tool_calls
from kit.evaluation.metric import grade


def lookup(order: int) -> str:
    """Find an order."""
    return "found"


@pytest.fixture(scope="module")
def run():
    def plan(state):
        return {"messages": AIMessage("", tool_calls=[{"name": "lookup", "args": {"order": 7}, "id": "1"}])}

    steps = [("plan", plan), ("tools", ToolNode([lookup])), ("reply", lambda state: {"messages": AIMessage("Done")})]
    graph = StateGraph(MessagesState).add_sequence(steps).add_edge(START, "plan").compile()
    return kit.GraphProgram(graph)(messages="Where is order 7?")


@pytest.mark.parametrize(
    ("grader", "score", "feedback"),
    [
        (path(["plan", "reply"]), 1, "plan > tools > reply"),
        (path("route", exact=True), 1, "right"),
        (path(["reply", "plan"]), 0, "plan is missing after reply"),
        (path(["plan", "reply"], exact=True), 0, "only: plan > reply"),
        (path(never="tools"), 0, "tools is not allowed"),
        (tool_calls(["lookup"], exact=True, never=["refund"]), 1, "lookup(order=7)"),
        (tool_calls("calls"), 1, "right"),
        (tool_calls(lambda example: [("lookup", {"order": 8})]), 0, "lookup(order=8) is missing"),
        (tool_calls(["lookup", "lookup"]), 0, "missing after lookup"),
        (tool_calls(exact=True), 0, "only: none"),
    ],
)
def test_conduct(run, grader, score, feedback):
    example = dspy.Example(route="plan -> tools, reply", calls='[{"name": "lookup", "args": {"order": "007"}}]')
    result = grade(grader, example, run)
    assert result.score == score
    assert feedback in result.feedback
