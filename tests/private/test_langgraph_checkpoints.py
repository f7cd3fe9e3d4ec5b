"""Each test fails by name when a LangGraph upgrade moves what the checkpointer relies on."""

import time

from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.base import id as checkpoint_ids
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.types import Send

import kit
from kit.private.langgraph import checkpoints as private
from tests.runtime.checkpoints.shapes import State, chain, on, talker


def test_trigger_channels_say_whether_a_node_is_due():
    builder = StateGraph(State)
    for name in ("a", "b", "b2", "joined", "sent", "deferred", "never"):
        builder.add_node(name, lambda state: {}, defer=name == "deferred")
    builder.add_edge(START, "a").add_edge(START, "b").add_edge("b", "b2").add_edge(["a", "b2"], "joined")
    builder.add_conditional_edges("joined", lambda state: Send("sent", {})).add_edge(["a", "sent"], "deferred")
    graph = builder.add_edge(["a", "never"], "b2").compile(checkpointer=(saver := InMemorySaver()))
    graph.invoke({"left": 1}, on())
    history = list(graph.get_state_history(on()))
    assert [private.has_next_step(saver.get(state.config)) for state in history] == [False] + [True] * 6


def test_defaults_holds_the_saver_in_fifth_place():
    assert private.saver_of(chain(saver := InMemorySaver(), ("a", print)), on()) is saver


def test_only_the_outermost_call_has_no_task_id():
    def look(state, config):
        return {"value": private.outermost_config(graph, config)}

    graph = chain(None, look)
    assert private.outermost_config(graph, on())["configurable"]["thread_id"] == "t"
    assert graph.invoke({"left": 1})["value"] is None


def test_checkpoint_ids_hold_the_time_and_follow_the_last_timestamp(monkeypatch):
    assert abs(private.time_of(empty_checkpoint()["id"]) - time.time()) < 60
    graph = talker(kit.checkpointer("t.db"))
    monkeypatch.setattr(checkpoint_ids, "_last_v6_timestamp", checkpoint_ids.uuid6().time + 10**10)
    graph.invoke({"left": 1}, on())  # As from a machine whose clock is ahead.
    checkpoint_ids._last_v6_timestamp = None
    graph.invoke({"left": 1}, on())
    assert len(graph.get_state(on()).values["messages"]) == 2


def test_the_messages_delta_reducer_gives_text_a_lasting_id():
    graph = chain(InMemorySaver(), ("a", lambda state: {"messages": "text"}))
    assert graph.invoke({"messages": [("user", "pair")]}, on())["messages"] == graph.get_state(on()).values["messages"]


def test_a_stored_path_tells_a_called_task_and_an_error_handler_from_a_node():
    def fail(state):
        task(lambda: 1)().result()
        raise ValueError

    builder = StateGraph(State).add_node(fail, error_handler=lambda state: {"left": 0})
    builder.add_conditional_edges(START, lambda state: Send("fail", {}))
    builder.compile(checkpointer=(saver := kit.checkpointer("threads.db"))).invoke({"left": 1}, on())
    select = "SELECT DISTINCT channel FROM writes WHERE task_path LIKE ?"
    assert saver.query(select, f"{private.CALLED_TASK_PREFIX}%") == [("__return__",)]
    assert saver.query(select, private.ERROR_HANDLER_PATH) == [("left",)]
