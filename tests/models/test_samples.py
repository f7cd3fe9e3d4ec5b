"""Which replies are replayed: a row gets what production would, and a key covers the whole request."""

import asyncio
import itertools
import stat
from dataclasses import dataclass, replace
from typing import TypedDict

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.language_models import SimpleChatModel
from langgraph.graph import StateGraph

import kit
from kit import context
from kit.context import RunningRow
from kit.models.identity import fingerprint
from kit.models.replay import replayable
from kit.models.retries import supervised, with_retries
from tests.providers import ERRORS, KEY, Providers


@pytest.fixture
def server():
    numbers = itertools.count()
    with Providers(lambda prompt: {"answer": str(next(numbers))}) as server:
        yield server


def five(ask):
    return [ask("Pick a number") for _ in range(5)]


def in_a_row(work, key="a"):
    with replayable(), context.using(row=RunningRow(key)):
        return work()


def text(model):
    return lambda question: model.invoke(question).text


def first(lm):
    return lambda question: lm(question)[0]


CLIENTS = {
    "LangChain": (lambda server: text(server.chat("openai", temperature=1)), 5),
    "LangChain at the provider's temperature": (lambda server: text(server.chat("openai")), 5),
    "a stream": (lambda server: lambda q: "".join(chunk.text for chunk in server.chat("openai").stream(q)), 5),
    "async": (lambda server: lambda q: asyncio.run(server.lm("openai").acall(q))[0], 5),
    "kit.lm": (lambda server: first(server.lm("openai", temperature=1)), 5),
    "kit.lm around LangChain": (lambda server: first(kit.lm(server.chat("openai"))), 5),
    "kit.lm told to cache": (lambda server: first(server.lm("openai", temperature=1, cache=True)), 1),
    "one call told to cache": (lambda server: lambda q: server.lm("openai")(q, cache=True)[0], 1),
    "dspy.LM": (lambda server: first(dspy.LM("openai/m", "chat", 1.0, api_base=server.url, api_key=KEY)), 1),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_row_gets_as_many_samples_as_production_and_replays_each(server, name):
    make, samples = CLIENTS[name]
    ask = make(server)
    replies = in_a_row(lambda: five(ask))
    assert in_a_row(lambda: five(ask)) == replies
    assert len(set(replies)) == len(server.requests) == len(set(five(ask))) == samples
    assert (in_a_row(lambda: five(ask), key="b") == replies) == (samples == 1)


def test_calls_that_do_not_sample_are_paid_for_once(server):
    for ask in (first(server.lm("openai", temperature=0)), text(server.chat("openai", temperature=0))):
        in_a_row(lambda ask=ask: five(ask), "a"), in_a_row(lambda ask=ask: five(ask), "b")
    assert len(server.requests) == 2


def test_a_metric_that_polls_a_judge_gets_samples_too(server):
    ask = first(server.lm("openai", temperature=1))
    with supervised(), replayable():
        votes, again = (with_retries(lambda: five(ask)) for _ in range(2))
    assert len(set(votes)) == len(server.requests) == 5 and votes == again


def test_a_call_that_is_told_not_to_cache_is_not_replayed(server):
    lm = server.lm("openai")
    with replayable():
        assert lm("?", cache=False) != lm("?", cache=False)


def test_a_node_sees_the_same_usage_when_its_reply_is_replayed(server):
    with dspy.context(lm=server.lm("openai"), track_usage=True):
        sent, replayed = (in_a_row(lambda: dspy.Predict("q -> answer")(q="?").get_lm_usage()) for _ in range(2))
    assert sent == replayed and sent["openai/gpt-4o-mini"]["total_tokens"] == 15 and len(server.requests) == 1


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_setting_changed_on_a_model_in_use_makes_a_new_request(server, wrapped):
    chat = server.chat("openai")
    ask = first(kit.lm(chat)) if wrapped else text(chat)
    with replayable():
        for effort in (None, "high", "high", None):
            chat.reasoning_effort = effort
            ask("?")
    assert [request.body.get("reasoning_effort") for request in server.requests] == [None, "high"]


@dataclass
class Style:
    word: str


class Counting(SimpleChatModel):
    style: Style
    calls: int = 0

    @property
    def _llm_type(self):
        return "counting"

    def _call(self, *args, **kwargs):
        self.calls += 1
        return self.style.word


def test_what_a_model_changes_in_itself_is_no_setting():
    model = Counting(style=Style("a"))
    with replayable():
        assert [model.invoke(question).text for question in "xyxy"] == ["a"] * 4 and model.calls == 2
        model.style.word = "b"
        assert model.invoke("x").text == "b"


@given(st.lists(st.sampled_from([lambda v: {"k": v}, lambda v: [0, v], Style]), max_size=30))
def test_a_difference_at_any_depth_is_another_request(layers):
    values = [1, 1, 2]
    for wrap in layers:
        values = list(map(wrap, values))
    one, same, other = map(fingerprint, values)
    assert one == same != other


def test_a_schema_in_another_order_is_another_request(server):
    lm, chat = server.lm("openai"), server.chat("openai")
    with replayable():
        for names in ("ab", "ba", "ab"):
            schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
            tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
            lm("?", tools=tools), chat.invoke("?", tools=tools)
    assert len(server.requests) == 4


def test_cached_replies_are_private(server, tmp_path):
    dspy.configure_cache(disk_cache_dir=str(folder := tmp_path / "replies"))
    with replayable():
        server.lm("openai")("?")
    paths = [folder, *folder.rglob("*")]
    assert len(paths) > 30 and not [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


class Vote(TypedDict):
    question: str
    answer: str


@pytest.mark.parametrize("replaced", [False, True])
def test_a_vote_is_evaluated_as_it_is_invoked_and_a_wait_is_no_timeout(server, replaced):
    chat = server.chat("anthropic" if replaced else "openai", temperature=1)
    graph = StateGraph(Vote).add_node("vote", lambda state: {"answer": str(len(set(five(text(chat)))))})
    rows = [dspy.Example(question="?", answer="5").with_inputs("question")]
    settings = {"lm": server.lm("openai") if replaced else None, "row_timeout": 2}
    server.fail(replace(ERRORS["openai"]["throttled"], headers={"Retry-After": 2.5 * replaced}), times=1)
    for sent in (5, 0):
        report = kit.evaluate(
            graph.set_entry_point("vote").compile(), kit.graders.exact_match("answer"), rows, **settings
        )
        assert (report.score, report.usage.calls, list(report.usage.by_model)) == (1, sent, ["openai/gpt-4o-mini"])
