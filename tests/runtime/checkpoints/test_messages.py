from typing import Annotated, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import AgentState, create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.types import Overwrite

import kit
from kit.private.langgraph.checkpoints import DELTAS_ARE_SOUND
from kit.runtime.checkpoints import recent
from kit.runtime.threads import Threads
from tests.runtime.checkpoints.shapes import chain, on, talker, texts

WRITES = {
    "text": lambda n, ids: f"text {n}",
    "pair": lambda n, ids: [("ai", f"pair {n}"), ("user", "again")],
    "lone pair": lambda n, ids: ("ai", f"lone {n}"),
    "dict": lambda n, ids: {"role": "user", "content": f"dict {n}"},
    "chunk": lambda n, ids: [AIMessageChunk(f"chunk {n}")],
    "twice": lambda n, ids: [HumanMessage("a", id=f"id{n}"), HumanMessage("b", id=f"id{n}")],
    "replace": lambda n, ids: [AIMessage(f"replaced {n}", id=id) for id in ids[:1]],
    "remove": lambda n, ids: [RemoveMessage(id) for id in ids[-2:]],
    "clear": lambda n, ids: [HumanMessage("gone"), RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage(f"fresh {n}")],
    "overwrite": lambda n, ids: Overwrite([HumanMessage(f"only {n}", id=f"id{n}")]),
}


class Stock(TypedDict):
    messages: Annotated[list, add_messages]
    value: object


def obey(state):
    kind, number = state["value"]
    return {"messages": WRITES[kind](number, [message.id for message in state["messages"]])}


def shown(values):
    return [(type(message), message.content) for message in values["messages"]]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(sorted(WRITES)), st.sampled_from(["sync", "exit", "prune", "fork"])), max_size=8)
)
def test_it_merges_as_add_messages_does_through_pruning_and_forking(tmp_path_factory, turns):
    with kit.checkpointer(tmp_path_factory.mktemp("log") / "t.db") as saver, pytest.MonkeyPatch.context() as patch:
        patch.setattr(recent, "_SHORTEST_WORTH_KEEPING", 0)
        ours, stock, name = chain(saver, obey), chain(saver, obey, state=Stock), "ours"
        for number, (kind, then) in enumerate(turns):
            expected = stock.invoke({"value": (kind, number)}, on("stock"))
            result = ours.invoke({"value": (kind, number)}, on(name), durability="exit" if then == "exit" else None)
            if then == "prune":
                saver.prune([name])
            if then == "fork":
                name = Threads(ours).fork(name).id
            assert shown(result) == shown(expected)
            assert ours.get_state(on(name)).values["messages"] == result["messages"]


@pytest.mark.skipif(not DELTAS_ARE_SOUND, reason="this LangGraph stores the whole history at each step")
def test_a_thousand_long_messages_take_under_15_mb_and_pruning_shrinks_them(tmp_path):
    def size():
        return sum(file.stat().st_size for file in tmp_path.glob("t.db*"))

    graph = talker(saver := kit.checkpointer(tmp_path / "t.db"))
    messages = graph.invoke({"left": 1000}, on())["messages"]
    assert size() < 15e6
    saver.prune(["t"])
    assert size() < 2.5e6
    assert graph.get_state(on()).values["messages"] == messages


def test_a_trimmed_history_gets_snapshots_and_pruning_drops_what_was_removed(saver):
    def trim(state):
        return {"messages": [*(RemoveMessage(old.id) for old in state["messages"][:-2]), ("ai", str(state["left"]))]}

    graph = chain(saver, *((f"trim{n}", trim) for n in range(40)))
    for turn in range(3):
        graph.invoke({"left": turn}, on())
    saver.prune(["t"])
    history = saver.get_delta_channel_history(config=saver.get_tuple(on()).config, channels=["messages"])
    assert len(history["messages"]["writes"]) < 20
    assert texts(graph.get_state(on()).values) == ["2"] * 3


def test_the_next_turn_sees_the_database_and_not_what_the_caller_did_to_its_result(saver, location):
    graph = talker(saver, "")
    graph.invoke({"left": 20}, on())
    for meddle in (lambda m: setattr(m[0], "content", "?"), lambda m: m[1].additional_kwargs.update(a=1), list.clear):
        meddle(graph.invoke({"left": 1}, on())["messages"])
        assert graph.invoke({"left": 1}, on())["messages"] == graph.get_state(on()).values["messages"]
    talker(kit.checkpointer(location), "elsewhere").invoke({"left": 1}, on())
    assert texts(graph.invoke({"left": 1}, on()))[-2] == "1 elsewhere"


def test_it_is_a_drop_in_for_a_langchain_agent(saver):
    class State(AgentState):
        messages: kit.Messages

    agent = create_agent(GenericFakeChatModel(messages=iter(["one", "two"])), state_schema=State, checkpointer=saver)
    agent.invoke({"messages": "a"}, on())
    assert texts(agent.invoke({"messages": "b"}, on())) == ["a", "one", "b", "two"]
    assert ("messages" not in saver.get(on())["channel_values"]) is DELTAS_ARE_SOUND
