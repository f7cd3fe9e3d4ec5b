import sqlite3
import threading
import time

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import RetryPolicy

import kit
from kit.errors import Halt
from kit.runtime.rehearsal import rehearsal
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


@pytest.mark.parametrize("nested", [False, True])
def test_a_retried_node_gets_the_recorded_result(parts, awaited, send, sent, nested):
    once, fail = kit.tool(send, once=True), failing_once()

    def work(state):
        results = [once("ann"), once("ann")]
        fail()
        return {"results": results}

    run = parts.run(parts.node(parts.node(work).compile() if nested else work, retry_policy=RETRY), awaited=awaited)
    assert run.start().results == ["sent hi to ann"] * 2
    assert len(sent) == 2
    run.start()
    assert len(sent) == 4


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


def test_no_effect_until_the_step_before_is_saved(parts, monkeypatch):
    class Slow(InMemorySaver):
        def put(self, config, checkpoint, metadata, versions):
            time.sleep(0.05)
            steps.append(metadata["step"])
            return super().put(config, checkpoint, metadata, versions)

    steps = []
    look = kit.tool(lambda: list(steps), name="look", once=True)
    builder = parts.node(lambda state: {"results": look()})
    assert parts.run(builder, Slow()).start().results == [-1, 0]
    monkeypatch.setattr(attempt, "CHECKPOINT_WAIT_SECONDS", 0)
    with pytest.raises(kit.KitError, match="caused no effect"):
        parts.run(builder, Slow()).start()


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


def test_a_rehearsal_runs_the_stand_in_or_halts(host, send, sent):
    with rehearsal() as seen:
        run = host([kit.tool(send, approve=True, stand_in=lambda to, text: f"as if to {to}")], [ANN], saver=None)
        assert run.start().results == ["as if to ann"]
        assert seen.tool_calls == [ANN]
        with pytest.raises(Halt, match="Give it a stand_in"):
            host([kit.tool(send, once=True)], [ANN]).start()
    assert sent == []


def test_a_rehearsal_may_be_allowed_real_effects(send, sent):
    with rehearsal(allow_effects=True):
        kit.tool(send, once=True)("ann")
    assert sent == ["ann"]
