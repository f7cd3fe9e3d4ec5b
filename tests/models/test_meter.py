import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypedDict

import dspy
import pytest
from dspy import lm15
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import GenericFakeChatModel
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

from kit.errors import KitError
from kit.models.meter import meter, observe
from kit.models.replay import replayable
from kit.models.usage import Call, Usage
from kit.testing import ModelServer, scripted_chat_model, scripted_lm

counts = st.none() | st.integers(0, 999)
calls = st.builds(Call, st.sampled_from("ab"), st.sampled_from("xy"), counts, counts, counts, st.booleans())


class State(TypedDict):
    question: str


class FixedEngine:
    def __init__(self, text):
        self.text, self.count = text, 0

    def complete(self, request):
        self.count += 1
        return lm15.Response(None, request.model, lm15.Message.assistant(self.text), "stop", lm15.Usage())


@given(st.lists(calls), st.lists(calls))
def test_usage_adds_splits_and_survives_json(first, second):
    usage = Usage.of(first) + Usage.of(second)
    billed = [call.input_tokens for call in first + second if not call.replayed]
    assert usage == Usage.of(first + second) == Usage.from_dict(json.loads(json.dumps(usage.to_dict())))
    assert usage == sum(usage.by_model.values(), Usage()) == sum(usage.by_node.values(), Usage())
    assert usage.input_tokens == (None if None in billed else sum(billed))
    assert usage.total.calls == usage.calls + usage.replayed.calls == len(first + second)


def test_a_newer_usage_record_is_refused():
    with pytest.raises(KitError, match="version 2"):
        Usage.from_dict({**Usage().to_dict(), "version": 2})


@pytest.mark.parametrize("asynchronous", [False, True])
def test_calls_are_counted_once_by_model_and_node(asynchronous):
    lm, chat = scripted_lm("ok", price=(1e6, 2e6)), scripted_chat_model("a b c")
    graph = StateGraph(State)
    graph.add_node("think", lambda state: lm("hi") and {})
    graph.add_node("talk", lambda state: chat.invoke("hi") and list(chat.stream("hi")) and {})
    graph = graph.add_edge(START, "think").add_edge(START, "talk").compile()
    heard = []
    stop = observe(heard.append)
    with meter() as outer, meter(keep_calls=True) as inner:
        asyncio.run(graph.ainvoke({})) if asynchronous else list(graph.stream({}, stream_mode="messages"))
    stop()
    lm("unheard")
    assert outer.usage == inner.usage == Usage.of(heard) and outer.calls == []
    assert {node: usage.calls for node, usage in outer.usage.by_node.items()} == {"think": 1, "talk": 2}
    assert (outer.usage.by_model["scripted"].dollars, outer.usage.dollars) == (3, None)
    assert sorted(call.reply for call in inner.calls) == ["a b c", "a b c", "ok"]
    assert all(call.messages == [{"role": "user", "content": "hi"}] for call in inner.calls)


@pytest.mark.filterwarnings("ignore:.*beta")
def test_every_way_of_streaming_a_chat_model_is_counted_and_replayed():
    chat = scripted_chat_model("a b c", cache=True)

    async def astream():
        events = await chat.astream_events("four", version="v3")
        return "".join([chunk.text async for chunk in chat.astream("two")]), (await events).text

    with replayable(), meter() as reading:
        for _ in range(2):
            assert "".join(chunk.text for chunk in chat.stream("one")) == "a b c"
            assert chat.stream_events("three", version="v3").output.text == "a b c"
            assert asyncio.run(astream()) == ("a b c", "a b c")
    assert (len(chat.prompts), reading.usage.calls, reading.usage.replayed.calls) == (4, 4, 4)


def test_a_swallowed_failure_is_kept():
    with meter() as reading, contextlib.suppress(Exception):
        scripted_lm([lm15.ServerError("down")])("hi")
    assert [type(error).__name__ for error in reading.failures] == ["LMServerError"]
    assert reading.usage.calls == 0


def test_unknown_usage_is_not_zero():
    with meter() as reading:
        dspy.LM("fixed", engine=FixedEngine("ok"))("hi")
    assert (reading.usage.tokens, reading.usage.dollars) == (None, None)
    assert str(reading.usage) == "1 call, tokens unknown, cost unknown"


def test_identical_concurrent_requests_are_paid_for_once():
    lm = scripted_lm("ok", cache=True, delay=0.05, price=(1, 1))
    chat = scripted_chat_model("ok", cache=True, delay=0.05, price=(1, 1))

    async def tasks():
        await asyncio.gather(*(call("async") for call in [lm.acall, chat.ainvoke] * 8), lm.acall("sync"))

    with replayable(), meter() as reading, ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda call: call("sync"), [lm, chat.invoke] * 8))
        asyncio.run(tasks())
    assert (len(lm.prompts), len(chat.prompts), reading.usage.replayed.calls) == (2, 2, 29)
    assert reading.usage.replayed.dollars > reading.usage.dollars > 0


def test_engines_with_one_name_share_no_replies_but_equal_engines_do():
    engines = [FixedEngine("one"), FixedEngine("two"), FixedEngine("one")]
    with meter():
        replies = [dspy.LM("same", engine=engine)("hi") for engine in engines * 2]
    assert replies == [["one"], ["two"], ["one"]] * 2
    assert [engine.count for engine in engines] == [1, 1, 0]


def test_each_trial_is_sampled_once():
    lm = scripted_lm(lambda prompt: str(prompt.seed), cache=True)
    chat = scripted_chat_model(["a", "b", "c", "d"], cache=True)
    samples = []
    for trial in [0, 1, 2, 0, 1, 2]:
        with replayable(trial):
            samples.append((lm("hi")[0], chat.invoke("hi").text))
    assert samples[:3] == samples[3:]
    assert [len(set(column)) for column in zip(*samples, strict=True)] == [3, 3]


def test_chat_replies_come_back_from_disk_with_new_ids(tmp_path):
    chat = scripted_chat_model({"tool_calls": [{"name": "add", "args": {"a": 1}}]}, cache=True)
    replies = []
    for _ in range(2):
        dspy.configure_cache(disk_cache_dir=str(tmp_path / "cache"))
        with replayable():
            replies.append(chat.invoke("hi"))
    assert len(chat.prompts) == 1
    assert replies[0].tool_calls == replies[1].tool_calls and replies[0].id != replies[1].id
    with replayable():
        chat.invoke("hi", stop=["."])
    chat.invoke("hi")
    assert len(chat.prompts) == 3


def test_a_chat_model_that_is_uncached_or_plays_an_iterator_is_never_replayed():
    uncached, playing = scripted_chat_model(["a", "b"]), GenericFakeChatModel(messages=iter("cd"))
    with replayable():
        assert [model.invoke("hi").text for model in (uncached, uncached, playing, playing)] == list("abcd")


def test_a_hit_in_the_users_own_langchain_cache_is_replayed_except_in_a_later_trial():
    chat = scripted_chat_model(["a", "b"]).model_copy(update={"cache": InMemoryCache()})
    with meter() as reading:
        replies = [chat.invoke("hi").text, chat.invoke("hi").text]
        with replayable(1):
            replies.append(chat.invoke("hi").text)
    assert (replies, reading.usage.calls, reading.usage.replayed.calls) == (["a", "a", "b"], 2, 1)


def test_a_stream_that_stops_halfway_is_not_cached():
    with ModelServer("The whole reply.") as server, replayable():
        chat = ChatOpenAI(model="m", base_url=server.url, api_key="none", max_retries=0)
        server.fail("garbled")
        with suppress(Exception):
            list(chat.stream("Hi"))
        assert ["".join(chunk.text for chunk in chat.stream("Hi")) for _ in range(2)] == ["The whole reply."] * 2
        assert len(server.requests) == 2
