import asyncio
from typing import TypedDict

import dspy
import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

import kit
from kit.runtime.exits import RUNNING, TOO_LONG, UNREADABLE, guarded, proceed
from kit.testing import scripted_lm

COUNT = dspy.Predict("text -> count: int")


class State(TypedDict, total=False):
    text: str
    count: int
    status: str


def around(node):
    builder = StateGraph(State).add_node("count", node).add_node("finish", lambda state: {"status": "done"})
    builder.add_conditional_edges("count", proceed, {"next": "finish", "exit": END})
    return builder.add_edge(START, "count").compile()


def streamed(graph, inputs):
    return [chunk for mode, chunk in graph.stream(inputs, stream_mode=["custom", "values"]) if mode == "values"][-1]


async def astreamed(graph, inputs):
    chunks = graph.astream(inputs, stream_mode=["custom", "values"])
    return [chunk async for mode, chunk in chunks if mode == "values"][-1]


WAYS = {
    "invoke": lambda graph, inputs: graph.invoke(inputs),
    "ainvoke": lambda graph, inputs: asyncio.run(graph.ainvoke(inputs)),
    "stream": streamed,
    "astream": lambda graph, inputs: asyncio.run(astreamed(graph, inputs)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("reply", "status"),
    [
        ({"count": 2}, "done"),
        ("no fields", UNREADABLE),
        ({"count": "many"}, UNREADABLE),
        ([dspy.lm15.ContextLengthError("too long")], TOO_LONG),
    ],
)
def test_the_status_says_how_the_call_went_whatever_it_was_before(way, reply, status):
    with dspy.context(lm=scripted_lm(reply)):
        assert WAYS[way](around(guarded(kit.node(COUNT))), {"text": "a b", "status": "stale"})["status"] == status


@pytest.mark.parametrize("default", [{"count": 3}, lambda state: {"count": len(state["text"])}])
def test_a_default_stands_in_and_the_status_is_left_alone(default):
    graph = around(guarded(lambda state: {"count": COUNT(text=state["text"]).count}, default))
    with dspy.context(lm=scripted_lm("no fields")):
        assert graph.invoke({"text": "a b", "status": RUNNING}) == {"text": "a b", "count": 3, "status": "done"}
    with dspy.context(lm=scripted_lm({"count": 2})):
        assert graph.invoke({"text": "a b", "status": "mine"}) == {"text": "a b", "count": 2, "status": "mine"}


@pytest.mark.parametrize(
    ("update", "status"), [(None, "done"), ({"status": "own"}, "own"), (Command(update={"count": 1}), "done")]
)
def test_a_node_keeps_its_runtime_and_may_set_its_own_status(update, status):
    graph = around(guarded(lambda state, runtime: runtime.context["update"]))
    assert graph.invoke({}, context={"update": update})["status"] == status


def test_an_outage_is_raised():
    with dspy.context(lm=scripted_lm([dspy.lm15.ServerError("down")])), pytest.raises(dspy.LMServerError):
        around(guarded(kit.node(COUNT))).invoke({"text": "a"})


def test_a_predictor_whose_replies_never_parse_is_still_found():
    with dspy.context(lm=scripted_lm("no fields")):
        program = kit.GraphProgram(around(guarded(kit.node(COUNT))))
        program.discover(kit.examples([{"text": "a"}], inputs="text"))
    assert [name for name, _ in program.named_predictors()] == ["count:text->count"]
