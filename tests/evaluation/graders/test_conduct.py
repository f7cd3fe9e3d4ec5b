import dspy
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

import kit
from kit.evaluation.graders import Target, check_labels, path, targets, tool_calls
from kit.evaluation.metric import MetricError, grade, worth_learning
from kit.evaluation.scripts import load_metric


def lookup(order: int) -> str:
    """Find an order."""
    return "found"


@pytest.fixture(scope="module")
def run():
    def plan(state):
        return {"messages": AIMessage("", tool_calls=[{"name": "lookup", "args": {"order": 7}, "id": "1"}])}

    steps = [("plan", plan), ("tools", ToolNode([lookup])), ("reply", lambda state: {"messages": AIMessage("Done")})]
    graph = StateGraph(MessagesState).add_sequence(steps).add_edge(START, "plan").compile()
    return kit.GraphProgram(graph, real_tools=["lookup"])(messages="Where is order 7?")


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


@pytest.mark.parametrize(
    ("tool", "args", "whole", "part", "feedback"),
    [
        ("lookup", {"order": 7}, 1, 1, "right"),
        ("lookup", '{"order": "7"}', 1, 1, "right"),
        ("lookup", {"order": 8}, 0, 1 / 2, "order is 7, but should be 8"),
        ("lookup", "{'order': 7, 'city': 'Oslo'}", 0, 2 / 3, "city='Oslo' was left out"),
        ("lookup", "", 0, 1 / 2, "order=7 should not be given"),
        ("refund", {"order": 7}, 0, 0, "refund(order=7) is missing."),
        ("refund, lookup", [{}, {"order": 7}], 0, 1 / 2, "refund is missing"),
        ("", "", 0, 0, "only: none"),
    ],
)
def test_a_tool_and_its_arguments_from_two_columns(run, tool, args, whole, part, feedback):
    example = dspy.Example(tool=tool, args=args)
    result = grade(load_metric("tool_calls:tool,args"), example, run)
    assert (result.score, result.parts) == (whole, {"tool": tool == "lookup", "call": whole})
    assert feedback in result.feedback
    partly = grade(tool_calls("tool", args="args", partial=True), example, run)
    assert (partly.score, worth_learning(partly, threshold=0.5)) == (pytest.approx(part), whole)
    assert load_metric("tool_calls:tool")(example, run, pred_name=None) == (tool in ("lookup", ""))


def test_partial_credit_takes_the_best_pairing_and_none_goes_to_a_forbidden_call():
    made = dspy.Prediction(calls=[("find", {"a": 0, "b": 0}), ("find", {"a": 1, "b": 0}), ("send", {})])
    wanted = [("find", {"a": 1, "b": 2}), "send"]
    options = [{}, {"exact": True}, {"never": ["send"]}]
    scores = [tool_calls(wanted, partial=True, field="calls", **one)(dspy.Example(), made) for one in options]
    assert scores == pytest.approx([5 / 6, 5 / 9, 0])


CALL = {"name": "lookup", "args": {"order": 7}}
OPENAI_CALL = {"type": "function", "function": {"name": "lookup", "arguments": '{"order": 7}'}}
ASKS = AIMessage("", tool_calls=[CALL | {"id": "1"}])


@pytest.mark.parametrize(
    "value",
    [
        [CALL],
        ASKS,
        [ASKS, HumanMessage("Again"), ASKS],
        {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]},
        dspy.ToolCalls.from_dict_list([CALL]),
    ],
)
def test_calls_that_were_asked_for_but_not_run(value):
    made = dspy.Prediction(plan=value)
    assert tool_calls([OPENAI_CALL], field="plan", exact=True)(dspy.Example(), made) == 1
    assert tool_calls([("lookup", {"order": 8})], field="plan")(dspy.Example(), made) == 0


@pytest.mark.parametrize(
    ("tool", "args"), [('[{"name": "a"', ""), ("a", "order=7"), ("a, b", "{}"), ([{"args": {}}], "")]
)
def test_an_unreadable_call_is_refused_before_any_run(tool, args):
    with pytest.raises(MetricError, match="row 1"):
        check_labels(tool_calls("tool", args="args"), [dspy.Example(tool=tool, args=args)])


def test_graders_say_what_the_right_outputs_are():
    example = dspy.Example(tool="lookup", args={"order": 7}, city='["NYC", "New York"]', total="2 + 3\n#### 5")
    metric = {
        "calls": kit.graders.all_of(tool=tool_calls("tool"), call=tool_calls("tool", args="args")),
        "city": kit.graders.exact_match("reply.city"),
        "total": kit.graders.numeric("total"),
        "route": path(["plan"]),
        "own": lambda example, prediction: 1,
    }
    assert targets(metric, example) == [
        Target(None, [("lookup", None)]),
        Target(None, [("lookup", {"order": 7})]),
        Target("reply.city", example.city, "NYC"),
        Target("total", "5", "5"),
    ]
