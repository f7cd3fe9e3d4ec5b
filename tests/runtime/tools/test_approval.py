import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import dspy
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from packaging.version import Version

import kit
from kit.runtime.tools import FromContext
from kit.testing import scripted_chat_model, scripted_lm

ANN, BOB = ("send", {"to": "ann"}), ("send", {"to": "bob"})


def test_each_call_is_approved_edited_or_rejected_on_its_own(host, send, sent):
    run = host([kit.tool(send, approve=True)], [ANN], [ANN], [BOB]).start()
    first = run.request
    assert first == {"kind": "approval", "id": first["id"], "tool": "send", "args": {"to": "ann", "text": "hi"}}
    assert sent == []

    second = run.answer(True).request
    assert (sent, second["args"]) == (["ann"], first["args"])
    # Neither the answer that LangGraph was given before, nor one addressed to the old request, covers the new one.
    assert run.send(None).request == second
    assert run.answer({first["id"]: True}).request == second
    assert sent == ["ann"]

    run.answer({"args": {"text": "bye"}}).answer("wrong person")
    rejected = {"error": "rejected", "message": "A person rejected this call: wrong person", "retryable": False}
    assert run.results == ["sent hi to ann", "sent bye to ann", rejected]
    assert sent == ["ann", "ann"]


def test_parallel_calls_get_their_own_answers_and_siblings_run_once(host, send, sent):
    looks = []

    # Before 1.2.16, LangGraph itself runs a subgraph's finished tasks again on resuming. Only `once` holds there.
    @kit.tool(once=Version(version("langgraph")) < Version("1.2.16"))
    def look() -> str:
        time.sleep(0.03)
        looks.append(1)
        return "looked"

    run = host([kit.tool(send, approve=True), look], [ANN, ("look", {}), BOB]).start()
    while run.requests:
        run.answer({run.requests[0]["id"]: run.requests[0]["args"]["to"] == "bob"})
    assert (sent, looks) == (["bob"], [1])
    assert run.results[0]["error"] == "rejected"
    assert run.results[1:] == ["looked", "sent hi to bob"]


def test_a_changed_draft_asks_again(parts, send, sent):
    drafts = ["first"]
    gated = kit.tool(send, approve=True)
    run = parts.run(parts.node(lambda state: {"results": [gated("ann", drafts[-1])]})).start()
    drafts.append("second")
    assert run.answer(True).request["args"]["text"] == "second"
    assert sent == []
    assert run.answer(True).results == ["sent second to ann"]


def test_the_draft_that_was_shown_is_the_one_sent_though_the_model_would_write_another(parts, send):
    write, gated = dspy.ChainOfThought("topic -> text"), kit.tool(send, approve=True)
    write.set_lm(lm := scripted_lm([{"reasoning": "So.", "text": f"draft {n}"} for n in range(2)]))
    run = parts.run(parts.node(lambda state: {"results": [gated("ann", write(topic="x").text)]})).start()
    assert run.answer(True).results == ["sent draft 0 to ann"]
    assert len(lm.prompts) == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_langchain_draft_is_not_written_again(parts, send, sent, awaited, streamed):
    gated, chat = kit.tool(send, approve=True), scripted_chat_model(["draft 0", "draft 1", "draft 2"])

    def work(state):
        drafts = ["".join(c.text for c in chat.stream("x")) if streamed else chat.invoke("x").text for _ in range(2)]
        return {"results": [gated("ann", " and ".join(drafts))]}

    async def awork(state):
        async def draft():
            return "".join([c.text async for c in chat.astream("x")]) if streamed else (await chat.ainvoke("x")).text

        return {"results": [await gated.acall("ann", f"{await draft()} and {await draft()}")]}

    run = parts.run(parts.node(awork if awaited else work), awaited=awaited).start()
    assert run.answer(True).results == ["sent draft 0 and draft 1 to ann"]
    assert len(chat.prompts) == 2


def test_another_sender_asks_again(parts, sent):
    @kit.tool(approve=True)
    def pay(to: str, sender: FromContext[str]) -> None:
        sent.append(sender)

    run = parts.run(parts.node(lambda state: {"results": [pay("bob")]})).start(context={"sender": "ann"})
    assert run.request["context"] == {"sender": "ann"}
    assert run.answer(True, context={"sender": "eve"}).request["context"] == {"sender": "eve"}
    assert sent == []


def test_a_bad_answer_or_edit_loses_nothing(parts, send, sent):
    gated = kit.tool(send, approve=True)
    run = parts.run(parts.node(lambda state: {"results": [gated("ann")]})).start()
    for answer in ("Yes", 1, {"approve": True}, {}, {"args": "bob"}):
        with pytest.raises(kit.KitError, match="Answer True to approve"):
            run.answer(answer)
    assert "to: Input should be a valid string" in run.answer({"args": {"to": 5}}).request["problem"]
    assert run.answer(False).results[0]["message"] == "A person rejected this call."
    assert sent == []


def test_approvals_and_the_nodes_own_interrupts_do_not_take_each_others_answers(parts, send):
    gated = kit.tool(send, approve=True)
    run = parts.run(parts.node(lambda state: {"results": [interrupt("a?"), gated("ann"), interrupt("b?")]})).start()
    assert run.answer(True).request["kind"] == "approval"
    assert run.send(None).request["kind"] == "approval"
    assert run.answer(True).request == "b?"
    assert run.answer("b").results == [True, "sent hi to ann", "b"]


def test_two_approvers_at_once_cause_one_effect(parts, sent):
    both_resumed = threading.Barrier(2, timeout=20)

    @kit.tool(approve=True)
    def send() -> str:
        sent.append(1)
        time.sleep(0.1)
        return "sent"

    def work(state):
        if resuming:
            both_resumed.wait()
        results.append(send())

    results, resuming = [], False
    # The kit's own checkpointer would turn the second approver away before the tool is reached.
    run = parts.run(parts.node(work), InMemorySaver()).start()
    resuming = True
    with ThreadPoolExecutor() as pool:
        list(pool.map(run.answer, [True, True]))
    assert (sent, results) == ([1], ["sent", "sent"])


def test_a_pause_waits_for_an_async_effect_under_way(parts, send, sent):
    @kit.tool(once=True)
    async def slow() -> str:
        await asyncio.sleep(0.1)
        sent.append("slow")
        return "slow"

    async def work(state):
        return {"results": await asyncio.gather(gated.acall("ann"), slow())}

    gated = kit.tool(send, approve=True)
    run = parts.run(parts.node(work), awaited=True).start()
    assert sent == ["slow"]
    assert run.answer(True).results == ["sent hi to ann", "slow"]
    assert sent == ["slow", "ann"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from("ab"), max_size=4), st.lists(st.sampled_from([True, False, None, "stale"])))
def test_the_effects_are_exactly_the_approved_requests(parts, recipients, moves):
    sent, approved, answered = [], [], []
    gated = kit.tool(lambda to: sent.append(to), name="send", approve=True)
    run = parts.run(parts.node(lambda state: {"results": [gated(to) for to in recipients]}), InMemorySaver()).start()
    for move in itertools.takewhile(lambda _: run.requests, moves):
        if move in (None, "stale"):
            run.send(Command(resume=dict.fromkeys(answered, True)) if move and answered else None)
        else:
            answered.append(run.request["id"])
            approved += [run.request["args"]["to"]] * move
            run.answer(move)
        assert sent == approved
    assert bool(run.requests) == (len(answered) < len(recipients))
