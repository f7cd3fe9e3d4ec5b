import operator
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path
from typing import Annotated, TypedDict

import pytest

from kit.mini.agent import create_agent
from kit.mini.checkpoints import SqliteSaver
from kit.mini.graph import END, START, Command, GraphRecursionError, InvalidUpdateError, StateGraph, interrupt

THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict, total=False):
    value: object
    log: Annotated[list, operator.add]


def parallel(saver=None, **nodes):
    builder = StateGraph(State)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder.compile(saver)


def asks(request):
    return lambda state: {"log": [interrupt(request)]}


def test_two_unreduced_writes_name_the_key_and_the_nodes():
    with pytest.raises(InvalidUpdateError, match="a and b both replaced 'value'"):
        parallel(a=lambda state: {"value": 1}, b=lambda state: {"value": 1}).invoke({})


def test_a_loop_without_an_exit_stops():
    graph = StateGraph(State).add_node("a", dict).add_edge(START, "a").add_edge("a", "a").compile()
    with pytest.raises(GraphRecursionError):
        graph.invoke({}, {"recursion_limit": 5})


def test_a_pause_outlives_the_connection_and_a_finished_sibling_does_not_run_again():
    ran = []
    nodes = {"ask": asks("ok?"), "work": lambda state: ran.append(1) or {"value": 1}}
    assert parallel(SqliteSaver("t.db"), **nodes).invoke({}, THREAD)["__interrupt__"][0].value == "ok?"
    reopened = parallel(SqliteSaver("t.db"), **nodes)
    assert reopened.get_state(THREAD).next == ("ask",)
    assert reopened.invoke(Command(resume=False), THREAD) == {"log": [False], "value": 1}
    assert ran == [1]


def test_a_pause_gets_past_a_nodes_error_handling():
    def careful(state):
        try:
            return {"value": interrupt("ok?")}
        except Exception:
            return {"value": "swallowed"}

    assert "__interrupt__" in parallel(SqliteSaver(), careful=careful).invoke({}, THREAD)


def test_an_answer_goes_only_to_its_own_request():
    graph = parallel(SqliteSaver(), a=lambda state: {"log": [interrupt(1), interrupt(2)]}, b=asks(3))
    first, _ = graph.invoke({}, THREAD)["__interrupt__"]
    with pytest.raises(RuntimeError, match="2 nodes are waiting"):
        graph.invoke(Command(resume="which?"), THREAD)
    for _ in range(2):
        waiting = graph.invoke(Command(resume={first.id: "x"}), THREAD)["__interrupt__"]
        assert [pause.value for pause in waiting] == [2, 3]


def test_an_edit_and_a_fork_keep_the_past():
    builder = StateGraph(State).add_node("draft", lambda state: {"value": "rude"})
    builder.add_node("send", lambda state: {"log": [state["value"], interrupt("send?")]})
    graph = builder.add_edge(START, "draft").add_edge("draft", "send").add_edge("send", END).compile(SqliteSaver())
    graph.invoke({}, THREAD)
    before = graph.get_state(THREAD).config
    graph.update_state(THREAD, {"value": "polite"})
    graph.invoke(None, THREAD)
    assert graph.invoke(Command(resume="yes"), THREAD)["log"] == ["polite", "yes"]

    assert "__interrupt__" in graph.invoke(None, before)
    assert graph.invoke(Command(resume="no"), THREAD)["log"] == ["rude", "no"]
    assert ["polite", "yes"] in [snapshot.values["log"] for snapshot in graph.get_state_history(THREAD)]
    assert graph.get_state({"configurable": {"thread_id": "2"}}).values == {"log": []}


KILLED = """
import os, pathlib, signal, sys, typing
from kit.mini.checkpoints import SqliteSaver
from kit.mini.graph import START, StateGraph

def second(state):
    if sys.argv[1] == "start":
        os.kill(os.getpid(), signal.SIGKILL)
    return {"n": state["n"] * 10}

builder = StateGraph(typing.TypedDict("State", {"n": int})).add_node("second", second)
builder.add_node("first", lambda state: print("first", flush=True) or {"n": state["n"] + 1})
graph = builder.add_edge(START, "first").add_edge("first", "second").compile(SqliteSaver(sys.argv[2]))
print(graph.invoke({"n": 1} if sys.argv[1] == "start" else None, {"configurable": {"thread_id": "1"}}))
"""


def test_a_killed_run_carries_on(tmp_path):
    killed, resumed = (
        subprocess.run(
            [sys.executable, "-c", KILLED, verb, tmp_path / "t.db"],
            capture_output=True,
            text=True,
            cwd=Path(__file__).parents[2],
        )
        for verb in ("start", "resume")
    )
    assert (killed.returncode, killed.stdout, resumed.stdout) == (-signal.SIGKILL, "first\n", "{'n': 20}\n")


@pytest.mark.parametrize("value", [{1: "one"}, (1, 2), {1, 2}])
def test_state_that_would_change_in_storage_is_refused(value):
    with pytest.raises(TypeError):
        parallel(SqliteSaver(), a=lambda state: {"value": value}).invoke({}, THREAD)


def test_newer_checkpoints_are_refused():
    sqlite3.connect("t.db").execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(ValueError, match="version 2"):
        SqliteSaver("t.db")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: StateGraph(State).add_edge(START, "typo").compile(), "typo"),
        (lambda: StateGraph(State).add_node("a", dict).compile(), "edge from START"),
        (lambda: StateGraph(State).add_node("a", dict).add_node("a", dict), "taken"),
        (lambda: StateGraph(State).add_conditional_edges(START, lambda state: "typo").compile().invoke({}), "typo"),
        (lambda: parallel(a=dict).invoke(None, THREAD), "need a checkpointer"),
        (lambda: parallel(SqliteSaver(), a=dict).invoke({}), "Name the thread"),
        (lambda: parallel(SqliteSaver(), a=dict).invoke(None, THREAD), "has not started"),
        (lambda: parallel(SqliteSaver(), a=dict).update_state(THREAD, {}, "typo"), "as_node"),
    ],
)
def test_misuse_names_its_cause(misuse, message):
    with pytest.raises(Exception, match=message):
        misuse()


def test_the_agent_pauses_inside_a_tool_without_asking_the_model_again():
    def pay(amount):
        return "paid" if interrupt(amount) else "refused"

    def model(messages, tools):
        asked.append(len(messages))
        if messages[-1]["role"] == "tool":
            return {"role": "assistant", "content": messages[-1]["content"]}
        return {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "pay", "args": {"amount": 5}}]}

    asked = []
    agent = create_agent(model, [pay], SqliteSaver())
    assert agent.invoke({"messages": [{"role": "user", "content": "Pay."}]}, THREAD)["__interrupt__"][0].value == 5
    assert agent.invoke(Command(resume=True), THREAD)["messages"][-1]["content"] == "paid"
    assert asked == [1, 3]
