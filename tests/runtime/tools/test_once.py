import sqlite3
import threading
import time
import uuid
from datetime import datetime

import httpx
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from langgraph.types import Command, RetryPolicy, Send

import kit
from kit.context import RunningRow, using
from kit.errors import Halt
from kit.private.langgraph.checkpoints import DELTAS_ARE_SOUND
from kit.runtime import intents
from kit.runtime.tools import ToolError, attempt, effect_key, settle, unknown_effects

ANN = ("send", {"to": "ann"})
RETRY = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)


def failing_once():
    errors = [ValueError("try again")]

    def fail():
        if errors:
            raise errors.pop()

    return fail


def test_each_intent_runs_and_has_its_own_key(host):
    run = host([kit.tool(lambda: effect_key(), name="key", once=True)], [("key", {}), ("key", {})], [("key", {})])
    assert len(set(run.start().results)) == 3


@pytest.mark.parametrize("place", ["node", "subgraph", "remembering subgraph", "task"])
def test_a_retried_node_gets_the_recorded_result(parts, awaited, send, sent, place):
    once, fail = kit.tool(send, once=True), failing_once()

    def work(state):
        results = [once("ann"), once("ann")]
        fail()
        return {"results": results}

    nodes = {"node": work, "subgraph": parts.node(work).compile(), "task": lambda state: task(work)(state).result()}
    nodes["remembering subgraph"] = parts.node(work).compile(checkpointer=True)
    run = parts.run(parts.node(nodes[place], retry_policy=RETRY), awaited=awaited)
    assert run.start().results == ["sent hi to ann"] * 2
    assert len(sent) == 2
    run.start()
    assert len(sent) == 4


def test_editing_a_paused_thread_repeats_no_effect_and_asks_again(parts, send, sent):
    once, gated = kit.tool(send, once=True), kit.tool(send, approve=True)
    run = parts.run(parts.node(lambda state: {"results": [once("ann"), gated("bob"), gated(state["results"][0])]}))
    shown = run.send({"results": ["cy"]}).answer(False).request
    for name in ("di", "ed"):
        run.graph.update_state(run.config, {"results": [name]}, as_node="__start__")
    assert run.send(None).request["args"]["to"] == "bob"
    run.saver.prune(["t"])
    assert run.answer(True).answer({shown["id"]: True}).request["args"]["to"] == "ed"
    assert sent == ["ann", "bob"]


def test_parallel_branches_with_equal_arguments_are_separate_intents(parts, send, sent):
    once = kit.tool(send, once=True)
    builder = parts.node(lambda state: {}).add_node("branch", lambda state: {"turns": [once("ann")]})
    parts.run(builder.add_conditional_edges("work", lambda state: [Send("branch", {})] * 3)).start()
    assert sent == ["ann"] * 3


def test_the_functional_api(saver, send, sent):
    gated, fail = kit.tool(send, approve=True), failing_once()

    @task(retry_policy=RETRY)
    def notify(to):
        return [gated(to), fail()][0]

    @entrypoint(checkpointer=saver)
    def flow(to):
        return [notify(to).result(), gated(to)]

    thread = {"configurable": {"thread_id": "t"}}
    *_, results = (flow.invoke(given, thread) for given in ("ann", Command(resume=True), Command(resume=True)))
    assert (results, sent) == (["sent hi to ann"] * 2, ["ann"] * 2)


def test_a_failure_that_the_tool_calls_retryable_runs_again_with_the_same_key(parts):
    keys = []

    @kit.tool(once=True)
    def send() -> str:
        keys.append(effect_key())
        if len(keys) == 1:
            raise ToolError("busy", retryable=True)
        return "sent"

    def work(state):
        if not (result := send()):
            raise ValueError(result["message"])
        return {"results": [result]}

    assert parts.run(parts.node(work, retry_policy=RETRY)).start().results == ["sent"]
    assert keys == [keys[0]] * 2


def test_a_failure_that_was_already_made_good_is_not_run_again(parts, sent):
    fail = failing_once()

    @kit.tool(once=True)
    def send() -> str:
        sent.append(1)
        if len(sent) == 1:
            raise ToolError("busy", retryable=True)
        return "sent"

    def work(state):
        result = send() or send()
        fail()
        return {"results": [result]}

    assert parts.run(parts.node(work, retry_policy=RETRY)).start().results == ["sent"]
    assert len(sent) == 2


def test_a_lost_reply_is_unknown_until_a_person_settles_it(host):
    keys = []

    @kit.tool(once=True)
    def send(to: str) -> str:
        keys.append(effect_key())
        raise ConnectionResetError("no reply")

    run = host([send], [ANN]).start()
    first = run.request
    assert (first["kind"], first["key"], first["args"]) == ("unknown_effect", keys[0], {"to": "ann"})
    assert unknown_effects(run.saver, "t") == [first]
    with pytest.raises(kit.KitError, match="if it happened"):
        run.answer(True)
    assert run.send(None).request == first
    assert run.answer({"retry": True}).request["id"] != first["id"]
    assert run.answer({"result": "it arrived"}).results == ["it arrived"]
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize(("status", "pauses"), [(502, True), (504, True), (429, False), (503, False)])
def test_a_gateway_that_gave_up_leaves_the_effect_unknown(parts, status, pauses):
    @kit.tool(once=True)
    def charge():
        httpx.Response(status, request=httpx.Request("POST", "https://example.com")).raise_for_status()

    run = parts.run(parts.node(lambda state: {"results": [dict(charge())]})).start()
    assert run.request["kind"] == "unknown_effect" if pauses else run.results[0]["retryable"]


@pytest.mark.parametrize("fresh", [time.time, datetime.now, uuid.uuid4])
@pytest.mark.parametrize(("answer", "times"), [({"result": "sent"}, 1), ({"retry": True}, 2)])
def test_a_retry_whose_arguments_hold_the_time_asks_before_it_repeats(
    parts, send, sent, fresh, answer, times, monkeypatch
):
    monkeypatch.setattr(attempt, "PARALLEL_START_SECONDS", 0)
    once, failures = kit.tool(send, once=True), [ValueError()]

    def work(state):
        result = once("ann", f"At {fresh()}.")
        if failures:
            raise failures.pop()
        return {"results": [result]}

    run = parts.run(parts.node(work, retry_policy=RETRY)).start()
    assert (run.request["kind"], sent) == ("unknown_effect", ["ann"])
    assert run.answer(answer).results[0].startswith("sent") and sent == ["ann"] * times


def test_calls_that_differ_in_a_stable_uuid_all_run_without_doubt(host, send, sent):
    orders = [str(uuid.uuid4()) for _ in range(3)]
    run = host([kit.tool(send, approve=True)], [("send", {"to": order}) for order in orders]).start()
    while run.requests:
        assert {request["kind"] for request in run.requests} == {"approval"}
        run.answer({request["id"]: True for request in run.requests})
    assert sorted(sent) == sorted(orders)


def test_settling_without_running_the_graph(parts):
    @kit.tool(once=True)
    def send():
        raise TimeoutError

    run = parts.run(parts.node(lambda state: {"results": [send()]})).start()
    with pytest.raises(kit.KitError, match="0 unknown effects"):
        settle(run.saver, "t", "nothing", False)
    settle(run.saver, "t", run.request["key"][:8], "too late now")
    assert run.send(None).results[0]["message"] == "A person abandoned this call: too late now"


def test_a_result_that_comes_after_the_timeout_settles_the_effect(parts, awaited):
    go_on = threading.Event()
    slow = kit.tool(lambda: go_on.wait(20) and "late", name="slow", once=True, timeout=0.05)

    async def awork(state):
        return {"results": [await slow.acall()]}

    run = parts.run(parts.node(awork if awaited else lambda state: {"results": [slow()]}), awaited=awaited).start()
    assert "no result after 0.05 seconds" in run.request["reason"]
    go_on.set()
    while unknown_effects(run.saver, "t"):
        time.sleep(0.01)
    assert run.send(None).results == ["late"]


@pytest.mark.skipif(not DELTAS_ARE_SOUND, reason="On this LangGraph, the kit never saves a step in the background.")
def test_no_effect_until_the_step_before_is_saved(parts, saver, monkeypatch):
    def slowly(config, checkpoint, metadata, versions, put=saver.put):
        time.sleep(0.1)
        steps.append(metadata["step"])
        return put(config, checkpoint, metadata, versions)

    steps = []
    monkeypatch.setattr(saver, "put", slowly)
    look = kit.tool(lambda: list(steps), name="look", once=True)
    builder = parts.node(lambda state: {"results": look()})
    assert parts.run(builder).start(durability="async").results == [-1, 0]
    monkeypatch.setattr(intents, "CHECKPOINT_WAIT_SECONDS", 0)
    with pytest.raises(kit.KitError, match="caused no effect"):
        parts.run(builder).start(durability="async")


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_async_node_may_call_a_sync_tool_directly(parts, saver, send, in_memory):
    async def work(state):
        return {"results": [kit.tool(send, once=True)("ann")]}

    run = parts.run(parts.node(work), InMemorySaver() if in_memory else saver, awaited=True)
    assert run.start().results == ["sent hi to ann"]


def test_a_result_that_cannot_be_stored_is_still_recorded(parts, sent):
    class Receipt:
        def __str__(self):
            return "receipt 7"

    fail, send = failing_once(), kit.tool(lambda: sent.append(1) or Receipt(), name="send", once=True)
    run = parts.run(parts.node(lambda state: {"results": [str(send()), fail()]}, retry_policy=RETRY))
    assert (run.start().results, sent) == (["receipt 7", None], [1])


def test_a_newer_record_is_refused(parts, send):
    once = kit.tool(send, once=True)
    run = parts.run(parts.node(lambda state: {"results": [once("ann")]})).start()
    run.saver.records.claim("t", "effect:x", {"format": 2})
    with pytest.raises(kit.KitError, match="format 2"):
        unknown_effects(run.saver, "t")


def test_with_no_checkpointer_the_call_is_refused(host, send, sent):
    with pytest.raises(kit.KitError, match="no checkpointer"):
        host([kit.tool(send, once=True)], [ANN], saver=None).start()
    assert sent == []


def test_other_places_where_the_guarantee_cannot_be_given(parts, send, sent):
    once = kit.tool(send, once=True)
    builder = parts.node(lambda state: {"results": [once("ann")]})
    with pytest.raises(kit.KitError, match="outside a graph"):
        once("ann")
    with pytest.raises(kit.KitError, match='durability="exit"'):
        parts.run(builder).start(durability="exit")
    with pytest.raises(kit.KitError, match="SqliteSaver cannot record"):
        parts.run(builder, SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))).start()
    with pytest.raises(kit.KitError, match="only inside"):
        effect_key()
    assert sent == []


def test_a_row_runs_the_stand_in_or_halts(host, send, sent):
    with using(row=(seen := RunningRow())):
        run = host([kit.tool(send, approve=True, stand_in=lambda to, text: f"as if to {to}")], [ANN], saver=None)
        assert run.start().results == ["as if to ann"]
        assert seen.tool_calls == [ANN]
        with pytest.raises(Halt, match="Not declared: send"):
            host([kit.tool(send, once=True)], [ANN]).start()
    assert sent == []


def test_a_row_may_be_allowed_real_effects(send, sent):
    with using(row=RunningRow(allow_effects=True)):
        kit.tool(send, once=True)("ann")
    assert sent == ["ann"]


def test_an_evaluation_never_acts_unless_it_is_allowed_to(parts, send, sent):
    def score(tool, **options):
        graph = parts.node(lambda state: {"results": [tool("ann"), tool("bob")]}).compile()
        rows = kit.examples([{"results": []}], inputs="results")
        return kit.evaluate(graph, lambda example, prediction: all(prediction.results), rows, **options).score

    assert score(kit.tool(send, approve=True, stand_in=lambda to, text: "as if")) == 1
    with pytest.raises(kit.KitError, match="stand_in"):
        score(kit.tool(send, once=True))
    assert sent == []
    assert score(kit.tool(send, approve=True), allow_effects=True, on_interrupt=lambda request: True) == 1
    assert sent == ["ann", "bob"]
