"""Each provider's errors, through its real client in both libraries."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from email.utils import formatdate
from importlib.metadata import version
from typing import TypedDict

import anyio
import dspy
import pytest
from langchain_core.caches import InMemoryCache
from langgraph.graph import StateGraph

import kit
from kit import context
from kit.context import RunningRow
from kit.errors import Halt, halts_as_errors
from kit.models import failures
from kit.models.budget import BudgetExceeded
from kit.models.factory import chat_model
from kit.models.meter import meter
from kit.models.replay import replayable
from kit.models.retries import ModelRefused, ModelUnavailable, supervised, with_retries
from tests.providers import ERRORS, PROVIDERS, Providers, gemini_error, openai_error

pytestmark = pytest.mark.usefixtures("quick_retries")

UNEXPLAINED = openai_error("row", 400, "Something is wrong with request 81ab.")


@pytest.fixture
def server():
    with Providers("Paris") as server:
        yield server


def client(server, provider, library, **settings):
    """A function from a question to the reply's text."""
    if library == "dspy":
        lm = server.lm(provider, **settings)
        return lambda question: lm(question)[0]
    if library == "dspy stream":
        lm = server.lm(provider, **settings)

        async def read(question):
            sender, receiver = anyio.create_memory_object_stream(100)
            with sender, receiver, dspy.context(send_stream=sender):
                return (await lm.acall(question))[0]

        return lambda question: asyncio.run(read(question))
    chat = chat_model(server.lm(provider)) if library == "chat_model stream" else server.chat(provider, **settings)
    if library == "wrapped":
        lm = kit.lm(chat)
        return lambda question: lm(question)[0]
    if library.endswith("stream"):
        return lambda question: "".join(chunk.text for chunk in chat.stream(question))
    return lambda question: chat.invoke(question).text


def row(ask, question="?", running=None):
    """A row whose node swallows every error."""

    def attempt():
        with context.using(row=running or RunningRow(question)), suppress(Exception):
            return ask(question)

    with replayable():
        return with_retries(attempt)


def outcome(ask):
    try:
        with supervised():
            return row(ask) or "row"
    except Halt as halt:
        return "outage" if isinstance(halt.error, ModelUnavailable) else "fatal"


def skip_if_it_retries_unseen(provider, library, error):
    if (provider, error.status) == ("gemini", 503) and library != "dspy" and version("langchain-google-genai") < "4":
        pytest.skip("Before version 4, Google's client retries a 503 by itself for ten minutes.")


CASES = [
    (provider, name, library)
    for provider, errors in ERRORS.items()
    for name, error in errors.items()
    for library in ("dspy", "langchain", "wrapped", "stream")
] + [("openai", name, library) for name in ERRORS["openai"] for library in ("dspy stream", "chat_model stream")]


@pytest.mark.parametrize(("provider", "name", "library"), CASES)
def test_an_error_is_sorted_alike_in_every_client_and_never_cached(server, provider, name, library):
    error, ask = ERRORS[provider][name], client(server, provider, library)
    skip_if_it_retries_unseen(provider, library, error)
    server.fail(error)
    assert outcome(ask) == error.kind
    assert error.kind == "outage" or len(server.requests) == 1
    server.fail(None)
    assert outcome(ask) == "Paris"


@pytest.mark.parametrize("library", ["dspy", "wrapped"])
@pytest.mark.parametrize("name", ["overflow", "vllm_overflow", "llama_overflow"])
def test_an_overlong_prompt_is_one_that_dspy_can_shorten(server, name, library):
    server.fail(ERRORS["openai"][name])
    with pytest.raises(dspy.ContextWindowExceededError):
        client(server, "openai", library)("?")


@pytest.mark.parametrize("library", ["dspy", "langchain", "wrapped"])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_budget_sees_the_retries_of_a_providers_client(server, provider, library, monkeypatch):
    monkeypatch.setattr("kit.models.sending._BACKOFF", (0.001,))
    ask = client(server, provider, library)
    skip_if_it_retries_unseen(provider, library, error := ERRORS[provider]["overloaded"])
    server.fail(error)
    with pytest.raises(BudgetExceeded), kit.Budget(calls=2):
        for _ in range(3):
            with suppress(Exception):
                ask("?")
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("provider", "library"),
    [
        ("openai", "dspy"),
        ("openai", "wrapped"),
        ("openai", "stream"),
        ("anthropic", "langchain"),
        ("bedrock", "langchain"),
    ],
)
def test_retry_after_is_waited_out_and_is_not_the_rows_time(server, provider, library):
    error, running = ERRORS[provider]["throttled"], RunningRow()
    server.fail(replace(error, headers={**error.headers, "Retry-After": "0.3"}), times=1)
    with supervised():
        assert row(client(server, provider, library), running=running) == "Paris"
    first, second = server.requests
    assert second.time - first.time >= 0.3 and running.waited >= 0.29


def test_a_wait_is_read_from_a_date_or_from_the_message(server):
    dated = replace(ERRORS["openai"]["throttled"], headers={"Retry-After": formatdate(time.time() + 21, usegmt=True)})
    worded = gemini_error("outage", 429, "RESOURCE_EXHAUSTED", "Quota exceeded. Please retry in 20.5s.")
    for error, ask in [
        (dated, client(server, "openai", "langchain", max_retries=0)),
        (worded, client(server, "gemini", "dspy", num_retries=0)),
    ]:
        server.fail(error)
        with pytest.raises(Exception, match=r"limit|Quota") as raised:
            ask("?")
        assert 10 < failures.retry_after(raised.value) <= 21


def test_a_wait_of_hours_stops_the_run_at_once(server):
    server.fail(replace(ERRORS["openai"]["throttled"], headers={"Retry-After": "7200"}))
    with pytest.raises(ModelUnavailable, match="in 120 minutes"), halts_as_errors(), supervised():
        row(client(server, "openai", "langchain"))
    assert len(server.requests) == 1


@pytest.mark.parametrize("library", ["dspy", "langchain"])
@pytest.mark.parametrize(("rows", "sent"), [(50, 5), (2, 2), (1, 1)])
def test_a_run_stops_when_its_first_rows_all_meet_one_refusal(server, library, rows, sent):
    ask = client(server, "openai", library)
    server.fail(UNEXPLAINED)
    with pytest.raises(ModelRefused, match="Something is wrong"), halts_as_errors(), supervised(rows=rows):
        for number in range(rows):
            with supervised():  # as a search runs each batch
                row(ask, str(number))
    assert len(server.requests) == sent


def test_a_worker_counts_the_first_rows_of_each_run(server):
    ask = client(server, "openai", "dspy")
    server.fail(UNEXPLAINED)
    with pytest.raises(ModelRefused), halts_as_errors():
        for number in range(50):
            with supervised(part_of=f"{server.url} {number % 2}"):
                row(ask, str(number))
    assert len(server.requests) == 9


def test_an_error_stays_out_of_the_users_own_cache(server):
    chat = server.chat("openai", cache=InMemoryCache())
    server.fail(ERRORS["openai"]["finish_error"], times=1)
    assert outcome(lambda question: chat.invoke(question).text) == chat.invoke("?").text == "Paris"
    assert len(server.requests) == 2


def test_a_refusal_is_the_rows_own_once_the_model_has_answered_or_if_it_names_the_row(server):
    ask = client(server, "openai", "langchain")
    with supervised(rows=20):
        server.fail(ERRORS["openai"]["moderation"], times=6)
        assert [row(ask, f"a{number}") for number in range(7)] == [None] * 6 + ["Paris"]
        server.fail(UNEXPLAINED)
        assert [row(ask, f"b{number}") for number in range(7)] == [None] * 7


def test_an_overflow_that_a_shorter_prompt_mends_does_not_stop_a_run(server):
    ask = client(server, "openai", "dspy")
    server.refuse = lambda request: ERRORS["openai"]["overflow"] if "long" in request.prompt.text else None

    def shortening(question):
        with suppress(dspy.ContextWindowExceededError):
            ask(f"long {question}")
        return ask(question)

    with supervised(rows=2):
        assert [row(shortening, question) for question in "ab"] == ["Paris"] * 2


SENT_AS = {
    "openai": lambda body: [body["temperature"], body["max_tokens"], body["seed"]],
    "anthropic": lambda body: [body["temperature"], body["max_tokens"], body.get("seed", 7)],
    "gemini": lambda body: [
        body["generationConfig"].get(name, 7) for name in ("temperature", "maxOutputTokens", "seed")
    ],
    "bedrock": lambda body: [body["inferenceConfig"].get(name, 7) for name in ("temperature", "maxTokens", "seed")],
    "ollama": lambda body: [body["options"][name] for name in ("temperature", "num_predict", "seed")],
}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_settings_reach_a_wrapped_chat_model_under_its_own_names(server, provider):
    chat = server.chat(
        provider, "gemma-3-27b-it" if provider == "gemini" else None
    )  # Gemini's own has one temperature.
    assert kit.lm(chat, temperature=0.5, max_tokens=30, seed=7)("?") == ["Paris"]
    assert SENT_AS[provider](server.requests[0].body) == [0.5, 30, 7]


def test_max_tokens_holds_on_a_server_of_your_own(server):
    lm = kit.lm("llama3.2", base_url=server.url, api_key="none", max_tokens=30)
    lm("?"), list(chat_model(lm).stream("?"))
    limits = [(each.body.get("max_tokens"), each.body.get("max_completion_tokens")) for each in server.requests]
    assert limits == [(30, None)] * 2


@pytest.mark.parametrize(
    ("provider", "usage"),
    [
        ("anthropic", {"cache_creation_input_tokens": 9000, "cache_read_input_tokens": 4000}),
        ("anthropic", {"input_tokens": 300_000}),
        ("openai", {"prompt_tokens": 9000, "total_tokens": 9005, "prompt_tokens_details": {"cached_tokens": 8000}}),
        ("gemini", {"thoughtsTokenCount": 500, "totalTokenCount": 515}),
    ],
)
def test_a_reply_costs_the_same_in_both_libraries(server, provider, usage):
    server.usage = usage
    with meter(keep_calls=True) as reading:
        for library in ("dspy", "langchain", "wrapped"):
            client(server, provider, library)("?")
    by_dspy, *others = [call.dollars for call in reading.calls]
    assert by_dspy > 0 and others == pytest.approx([by_dspy] * 2)


class State(TypedDict):
    question: str
    answer: str


@pytest.mark.parametrize("optimizer", ["evaluate", "race", "bootstrap", "mipro"])
def test_no_score_is_given_when_every_row_is_refused(server, optimizer):
    ask = dspy.Predict("question -> answer")
    ask.lm = server.lm("openai")

    def forgiving(state):
        with suppress(Exception):
            return {"answer": ask(question=state["question"]).answer}
        return {"answer": "unknown"}

    graph = StateGraph(State).add_node(forgiving).set_entry_point("forgiving").compile()
    rows = [dspy.Example(question=f"Q{number}", answer="Paris").with_inputs("question") for number in range(30)]
    metric = kit.graders.exact_match("answer")
    server.fail(UNEXPLAINED)
    with pytest.raises(ModelRefused, match="Something is wrong"), dspy.context(lm=ask.lm):
        if optimizer == "evaluate":
            kit.evaluate(graph, metric, rows[:2])
        else:
            kit.compile(graph, metric, train=rows[:10], val=rows[10:20], test=rows[20:], optimizer=optimizer)
    assert len(server.requests) < 30
