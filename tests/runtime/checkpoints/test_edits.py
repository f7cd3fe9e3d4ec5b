"""An edit of a paused thread repeats no effect, and loses none."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

import kit
from kit.runtime.threads import Threads
from tests.runtime.checkpoints.shapes import State, ask, chain, on
from tests.stored import durable


@pytest.fixture
def charges():
    return []


@pytest.fixture
def pay(charges):
    charge = kit.tool(lambda amount: charges.append(amount), name="charge", once=True)
    return lambda state: charge(5)


def looping(pay, saver):
    """Three equal charges, with a pause after the second."""

    def step(state):
        pay(state)
        return {"left": state["left"] - 1}

    builder = StateGraph(State).add_node(step).add_node(ask).add_edge(START, "step").add_edge("ask", "step")
    return builder.add_conditional_edges("step", lambda s: [END, "ask", "step"][s["left"]]).compile(checkpointer=saver)


def finish(graph, state):
    while pauses := state.get("__interrupt__"):
        state = graph.invoke(Command(resume={pause.id: "yes" for pause in pauses}), on())


@pytest.mark.parametrize("place", ["subgraph", "deep", "called", "task", "remembering"])
@pytest.mark.parametrize("then", ["resume", "name the checkpoint", "prune", "memory"])
def test_a_subgraph_that_starts_over_gets_its_recorded_results(pay, charges, place, then):
    inner = looping(pay, True if place == "remembering" else None)
    nodes = {
        "deep": chain(None, ("middle", inner)),
        "called": lambda state: inner.invoke(state),
        "task": lambda state: task(name="job")(lambda: inner.invoke(state))().result(),
    }
    saver = InMemorySaver() if then == "memory" else kit.checkpointer("t.db")
    graph = chain(saver, ("start", lambda state: {}), ("work", nodes.get(place, inner)))
    graph.invoke({"left": 3}, on())
    for value in "ab":
        edited = graph.update_state(on(), {"value": value}, "start")
        if then == "prune":
            saver.prune(["t"])
        state = graph.invoke(None, edited if then == "name the checkpoint" else on())
        assert charges == [5, 5]
    finish(graph, state)
    assert charges == [5, 5, 5]
    finish(graph, graph.invoke({"left": 3}, on()))
    assert charges == [5] * 6


def test_an_edit_inside_the_subgraph_and_then_outside(saver, pay, charges):
    inner = chain(None, ("first", lambda state: {}), ("pay", lambda state: pay(state) or ask(state)))
    graph = chain(saver, ("start", lambda state: {}), ("work", inner))
    graph.invoke({"left": 1}, on())
    graph.update_state(graph.get_state(on()).tasks[0].state, {"value": "inner"}, "first")
    graph.invoke(None, on())
    graph.update_state(on(), {"value": "outer"}, "start")
    finish(graph, graph.invoke(None, on()))
    assert charges == [5]


@pytest.mark.parametrize("nested", [False, True])
def test_sends_that_an_edit_reorders_act_once_each(charges, nested):
    charge = kit.tool(lambda who: charges.append(who), name="charge", once=True)

    def pay(state):
        charge(state["value"])
        interrupt("Go on?")

    inner = chain(None, pay)
    builder = StateGraph(State).add_node("pay", (lambda state: inner.invoke(state) and None) if nested else pay)
    builder.add_node("start", lambda state: {}).add_edge(START, "start")
    builder.add_conditional_edges("start", lambda state: [Send("pay", {"value": who}) for who in state["value"]])
    graph = builder.compile(checkpointer=kit.checkpointer("t.db"))
    graph.invoke({"value": "abb"}, on())
    graph.update_state(on(), {"value": "bbbca"}, "start")
    finish(graph, graph.invoke(None, on()))
    assert sorted(charges) == list("abbbc")


def test_naming_the_latest_checkpoint_or_forking_it_repeats_nothing(saver, pay, charges):
    graph = chain(saver, ("pay", lambda state: pay(state) or ask(state)))
    graph.invoke({"left": 1}, on())
    graph.invoke(None, graph.get_state(on()).config)
    threads = Threads(graph)
    assert threads.answer(threads.fork("t").id, "yes").status == threads.answer("t", "yes").status == "done"
    assert charges == [5]


def test_a_thread_of_release_0_1_can_be_edited():
    with closing(sqlite3.connect("threads.db")) as db:
        db.executescript(Path(durable.__file__).with_name("threads-1.sql").read_text())
    graph = durable.build("threads.db", effects := [])
    assert [moment.next for moment in Threads(graph).history("kept")] == [("act",), ("draft",), ("__start__",)]
    graph.update_state(durable.THREAD, {"messages": ["edited"]}, "draft")
    graph.invoke(None, durable.THREAD)
    graph.invoke(Command(resume=True), durable.THREAD)
    assert effects == ["sent"]
