from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

import kit
from kit.private.langgraph.checkpoints import DELTAS_ARE_SOUND
from kit.runtime.checkpoints import ThreadConflict
from kit.runtime.threads import Threads
from tests.runtime.checkpoints.shapes import State, ask, chain, on, talker, texts


class Mailer:
    def __init__(self, saver):
        self.sent, self.dies = [], False
        send = kit.tool(self.send, approve=True)
        self.threads = Threads(chain(saver, ("mail", lambda state: {"left": send(to=state["value"])})))

    def send(self, to: str):
        self.sent.append(to)
        if self.dies:
            raise KeyboardInterrupt
        return "sent"


def test_approve_reject_and_edit_a_tool_call(saver):
    threads = (mailer := Mailer(saver)).threads
    for name in "abc":
        assert threads.run({"value": name}, name).waiting[0].value["args"] == {"to": name}
    assert threads.approve("a").values["left"] == "sent"
    assert "too early" in threads.reject("b", "too early").values["left"]["message"]
    assert threads.edit("c", {"to": "d"}).status == "done"
    assert mailer.sent == ["a", "d"]
    with pytest.raises(kit.KitError, match="not waiting"):
        threads.approve("a")


def test_a_state_edit_asks_again_and_the_old_request_is_void(saver):
    threads = (mailer := Mailer(saver)).threads
    old = threads.run({"value": "a"}, "t").waiting[0]
    threads.update("t", {"value": "b", "messages": ["one"]})
    assert threads.update("t", {"value": "c", "messages": ["two"]}).waiting[0].value["args"] == {"to": "c"}
    with pytest.raises(kit.KitError, match="no single request"):
        threads.approve("t", old.id)
    with pytest.raises(kit.KitError, match="reducer of 'messages'"):
        threads.update("t", {"messages": [RemoveMessage("absent")]})
    saver.prune(["t"])
    assert (texts(threads.approve("t").values), mailer.sent) == (["one", "two"], ["c"])


def test_an_answer_that_comes_second_is_told_so(saver, monkeypatch):
    threads = Threads(chain(saver, ask, ("again", ask)))
    seen = threads.run({"left": 1}, "t").waiting[0]
    threads.answer("t", "first")
    monkeypatch.setattr(threads, "request", lambda *_: seen)
    with pytest.raises(ThreadConflict, match="Someone else answered"):
        threads.answer("t", "second")
    assert texts(threads.get("t").values) == ["first"]


@pytest.mark.parametrize(("answer", "calls"), [({"result": "it went"}, 1), ({"retry": True}, 2), (False, 1)])
def test_an_unknown_effect_is_settled(saver, answer, calls):
    threads = (mailer := Mailer(saver)).threads
    threads.run({"value": "a"}, "t")
    mailer.dies = True
    with pytest.raises(KeyboardInterrupt):
        threads.approve("t")
    mailer.dies = False
    assert [request.kind for request in threads.get("t").waiting] == ["unknown_effect"]
    with pytest.raises(kit.KitError, match="Settle it"):
        threads.approve("t")
    assert (threads.settle("t", answer).status, len(mailer.sent)) == ("done", calls)


def test_a_call_that_was_approved_before_a_failure_cannot_be_rejected_after_it(saver):
    send = kit.tool(lambda: "sent", name="send", approve=True)
    threads = Threads(chain(saver, ("mail", lambda state: send() and 1 / 0)))
    with pytest.raises(ZeroDivisionError):
        threads.approve(threads.run({"left": 1}, "t").id)
    with pytest.raises(kit.KitError, match="not waiting"):
        threads.reject("t")


def test_langchains_review_middleware_is_answered_in_its_own_terms(saver):
    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    def pay(amount: int):
        """Pay."""
        paid.append(amount)

    def replies():
        while True:
            yield AIMessage("", tool_calls=[{"name": "pay", "args": {"amount": 5}, "id": "1"}])
            yield "ok"

    paid, review = [], HumanInTheLoopMiddleware({"pay": True})
    threads = Threads(create_agent(Model(messages=replies()), [pay], middleware=[review], checkpointer=saver))
    for answer in (threads.approve, lambda name: threads.reject(name, "no"), lambda n: threads.edit(n, {"amount": 7})):
        assert answer(threads.run({"messages": "go"}).id).status == "done"
    assert paid == [5, 7]


def test_each_status_is_listed(saver):
    def look(state):
        return {"value": [(thread.id, thread.status) for thread in threads.list()]}

    threads = Threads(chain(saver, look))
    threads.run({"left": 1}, "done")
    chain(saver, ask).invoke({"left": 1}, on("waiting"))
    chain(saver, ask, interrupt_before=["ask"]).invoke({"left": 1}, on("stopped"))
    with pytest.raises(ZeroDivisionError):
        chain(saver, ("look", lambda state: 1 / 0)).invoke({"left": 1}, on("failed"))
    seen = threads.run({"left": 1}, "running").values["value"]
    assert seen == [(status, status) for status in ("running", "failed", "stopped", "waiting", "done")]
    assert "look: ZeroDivisionError" in threads.get("failed").error
    assert [thread.id for thread in threads.list("done")] == ["running", "done"]
    assert threads.resume("failed").status == "done"
    with pytest.raises(kit.KitError, match="node that this graph lacks"):
        threads.approve("waiting")


@pytest.mark.parametrize("remembers", [None, True])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_pruning_and_forking_keep_a_pause_in_a_subgraph_beside_a_finished_node(saver, remembers, durability):
    calls = []

    def say(name):
        return name, lambda state: calls.append(name) or {"messages": [("ai", name)]}

    builder = StateGraph(State).add_node("a", chain(remembers, say("early"), ask)).add_node(*say("z"))
    threads = Threads(builder.add_edge(START, "a").add_edge(START, "z").compile(checkpointer=saver))
    for name in ("t", "untouched"):
        threads.graph.invoke({"messages": ["go"]}, on(name), durability=durability)
        threads.answer(name, "yes")
        threads.graph.invoke({"messages": ["again"]}, on(name), durability=durability)
    assert threads.prune(["t"]) == ["t"]
    threads.fork("t", name="fork")
    assert len(threads.history("t")) == 1
    assert saver.query("SELECT COUNT(*) FROM checkpoints WHERE thread_id = 't'") == [(4 if DELTAS_ARE_SOUND else 2,)]
    expected = texts(threads.answer("untouched", "no").values)
    for name in ("t", "fork"):
        assert texts(threads.answer(name, "no").values) == texts(threads.get(name).values) == expected
    assert len(calls) == 8


def test_a_fork_from_any_checkpoint_finishes_and_leaves_the_original_alone(saver):
    threads = Threads(chain(saver, ("first", talker(None, "")), ("last", lambda state: {"messages": ["end"]})))
    expected = texts(threads.run({"left": 2}, "t").values)
    before = list(saver.list(on()))
    for saved in before:
        fork = threads.fork("t", saved.checkpoint["id"][-8:])
        assert texts(threads.resume(fork.id).values) == expected
    assert threads.fork("t", 1).next == ("last",)
    assert list(saver.list(on())) == before
    with pytest.raises(kit.KitError, match="already exists"):
        threads.fork("t", name="t")
    with pytest.raises(kit.KitError, match="no single checkpoint 99"):
        threads.fork("t", 99)


def test_a_running_thread_is_not_pruned(saver):
    threads = Threads(chain(saver, ("work", lambda state: {"value": threads.prune(["t"], delete=True)})))
    assert threads.run({"left": 1}, "t").values["value"] == []
    assert (threads.prune(["t"], delete=True), threads.list()) == (["t"], [])


def test_parallel_requests_are_answered_one_by_one_in_an_async_graph(saver):
    async def other(state):
        return {"value": interrupt("And?")}

    builder = StateGraph(State).add_node(ask).add_node(other).add_edge(START, "ask").add_edge(START, "other")
    threads = Threads(builder.compile(checkpointer=saver))
    first, _ = threads.run({"left": 1}, "t").waiting
    with pytest.raises(kit.KitError, match="has 2 requests"):
        threads.approve("t")
    assert [request.node for request in threads.answer("t", "one", first.id[:8]).waiting] == ["other"]
    with pytest.raises(kit.KitError, match="a rejection is False"):
        threads.reject("t", "any text is true")
    assert threads.reject("t").values["value"] is False


def test_mistakes_are_explained():
    threads = Threads(chain(InMemorySaver(), ask))
    threads.run({"left": 1}, "t")
    assert Path(".kit/threads.db").exists()
    with pytest.raises(kit.KitError, match="'t' is not finished"):
        threads.run({"left": 1}, "t")
    with pytest.raises(kit.KitError, match="no input 'lefty'"):
        threads.run({"lefty": 1})
    with pytest.raises(kit.KitError, match="no thread 'absent'"):
        threads.resume("absent")
    with SqliteSaver.from_conn_string(":memory:") as stock, pytest.raises(kit.KitError, match=r"kit\.checkpointer"):
        Threads(chain(stock, ask))
