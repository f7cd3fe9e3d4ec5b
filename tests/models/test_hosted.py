import asyncio
import copy
import itertools
import sys

import dspy
import pydantic
import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_openai import ChatOpenAI

import kit
from kit.models.budget import Budget, BudgetExceeded
from kit.models.factory import describe, suggested_workers
from kit.models.failures import classify
from kit.models.meter import meter
from kit.models.prices import set_price
from kit.models.replay import replayable
from kit.testing import ModelServer, scripted_chat_model, scripted_lm

ask = dspy.Predict("question -> answer")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("dspy.clients.execution._delay", lambda error, attempt: 0)
    monkeypatch.delenv("KIT_API_KEY", raising=False)
    with ModelServer({"answer": "one two"}) as server:
        yield server


def chat_openai(server, model="scripted", **settings):
    return ChatOpenAI(model=model, base_url=server.url, api_key="none", max_retries=0, **settings)


def streamed(lm):
    listener = dspy.streaming.StreamListener("answer")
    with dspy.context(lm=lm):
        *chunks, _ = dspy.streamify(ask, stream_listeners=[listener], async_streaming=False)(question="stream")
    return "".join(chunk.chunk for chunk in chunks)


@pytest.mark.parametrize(
    ("name", "sent"),
    [("llama3.2:3b",) * 2, ("Qwen/Qwen3-8B",) * 2, ("openai/x", "x"), ("ollama_chat/x", "x"), ("vllm/a/b", "a/b")],
)
def test_a_chat_only_server_is_reached_by_name_and_base_url(server, name, sent):
    for url in (server.url, server.url.removesuffix("v1"), f"{server.url}/chat/completions"):
        assert ask(question="?", lm=kit.lm(name, base_url=url, cache=False)).answer == "one two"
    assert asyncio.run(ask.acall(question="?", lm=kit.lm(f"{name}@{server.url}"))).answer == "one two"
    assert streamed(kit.lm(name, api_base=server.url)) == "one two"
    assert [request.body["model"] for request in server.requests] == [sent] * 5


@pytest.mark.parametrize("provider", ["openai", "groq", "anthropic"])
def test_a_providers_key_never_goes_to_another_server(server, monkeypatch, provider):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "the-providers-key")
    name = f"{provider}/model"
    for model, settings in [(name, {}), (name, {"api_key": ""}), (dspy.LM(name, api_key="the-old-key"), {})]:
        try:
            kit.lm(model, base_url=server.url, cache=False, **settings)("hi")
        except dspy.LMError:
            assert provider == "anthropic"  # whose protocol this server lacks
    monkeypatch.setenv("KIT_API_KEY", "the-servers-key")
    kit.lm("model", base_url=server.url)("hi")
    assert [request.key for request in server.requests] == ["none", "none", "none", "the-servers-key"]


def test_two_servers_with_one_model_name_share_no_replies(server):
    with ModelServer({"answer": "other"}) as other, replayable():
        assert [ask(question="?", lm=each.lm()).answer for each in (server, other)] == ["one two", "other"]
        assert len({chat_openai(each).invoke("hi").text for each in (server, other)}) == 2
        assert ask(question="?", lm=server.lm()).answer == "one two" and chat_openai(server).invoke("hi")
    assert len(server.requests) == 2


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("fault", [429, 503, "hang", "cut", "garbled"])
def test_an_outage_is_retried_and_then_named(server, fault, wrapped):
    timeout = 0.3 if fault == "hang" else 30
    lm = kit.lm(chat_openai(server, timeout=timeout)) if wrapped else server.lm(timeout=timeout)
    server.fail(fault)
    with meter() as reading:
        assert ask(question="?", lm=lm).answer == "one two"
    assert (reading.usage.calls, reading.failures) == (1, [])
    server.fail(fault, times=None)
    with pytest.raises(dspy.LMError) as failure:
        lm.copy(num_retries=0)("again")
    assert classify(failure.value) == "outage"


@pytest.mark.parametrize(("fault", "kind"), [(401, "fatal"), (404, "fatal"), (400, "row"), (500, "outage")])
def test_every_client_agrees_on_whose_fault_it_is(server, fault, kind):
    server.fail(fault, times=None)
    for call in (server.lm(), chat_openai(server).invoke, kit.lm(chat_openai(server))):
        with pytest.raises(Exception, match="Injected") as failure:
            call("hi")
        assert classify(failure.value) == kind


def test_a_nodes_own_errors_belong_to_the_row_and_a_missing_model_is_fatal():
    with pytest.raises(ValueError, match="No LM") as no_model, dspy.context(lm=None):
        ask(question="?")
    with pytest.raises(dspy.AdapterParseError) as unparseable:
        ask(question="?", lm=scripted_lm("nonsense"))
    errors = [no_model.value, unparseable.value, TimeoutError(), dspy.ContextWindowExceededError()]
    assert [classify(error) for error in errors] == ["fatal", "row", "row", "row"]


def test_an_unreachable_server_is_named():
    with ModelServer("unused") as gone:
        lm = gone.lm(num_retries=0)
    with pytest.raises(dspy.LMError, match=r"connect to 127\.0\.0\.1") as failure:
        lm("hi")
    assert classify(failure.value) == "outage"


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("opnai/gpt-4o", {}, "names no provider"),
        ("openai/", {}, "no model id"),
        ("", {}, "is not a model"),
        ("x", {"base_url": "localhost:8000"}, "is not a base URL"),
        ("x", {"base_url": "http://me:hunter2@127.0.0.1/v1"}, "cannot hold credentials"),
        ("local", {"base_url": "http://127.0.0.1/v1"}, "takes no base URL"),
        ("local", {"price": 3}, "per million"),
        (scripted_chat_model("x") | StrOutputParser(), {}, "not a chat model"),
    ],
)
def test_a_wrong_model_is_refused_with_the_mend(model, settings, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "litellm", None)  # It knows more providers, and comes with DSPy 3.4.
    with pytest.raises(kit.KitError, match=message):
        kit.lm(model, **settings)


def test_listed_and_stated_prices_agree_between_the_libraries(server):
    set_price("openai/mine", 1e6, 0)
    with meter(keep_calls=True) as reading, Budget(dollars=100):
        for model in ("gpt-4o-mini", "mine"):
            server.lm(model)("hi"), chat_openai(server, model).invoke("hi")
        server.lm("other", price=(2e6, 0))("hi")
    listed, by_langchain, *stated = [call.dollars for call in reading.calls]
    assert 0 < reading.calls[0].input_dollars < listed == pytest.approx(by_langchain)
    assert stated == [1, 1, 2]
    with pytest.raises(kit.KitError, match="price of openai/unlisted"), Budget(dollars=100):
        server.lm("unlisted")("hi")


def test_a_server_never_sees_more_requests_than_the_cap(server):
    server.fail(500, times=2)
    with pytest.raises(BudgetExceeded), Budget(calls=4):
        for number in itertools.count():
            server.lm()(str(number))
    assert len(server.requests) == 4


def test_a_langchain_model_works_as_a_dspy_model_and_is_counted_once(server):
    lm = copy.deepcopy(kit.lm(chat_openai(server, "gpt-4o-mini", temperature=0.3, stream_usage=True)))
    with replayable(), meter() as reading, Budget(calls=3, dollars=1):
        assert ask(question="?", lm=lm).answer == ask(question="?", lm=lm).answer == "one two"
        assert asyncio.run(ask.acall(question="!", lm=lm.copy(temperature=0.9))).answer == "one two"
        assert streamed(lm) == "one two"
    assert (reading.usage.calls, reading.usage.replayed.calls) == (3, 1)
    assert list(reading.usage.by_model) == ["openai/gpt-4o-mini"] and reading.usage.dollars > 0
    assert [prompt.temperature for prompt in server.prompts] == [0.3, 0.9, 0.3]


def test_structured_output_replays_and_a_changed_schema_does_not(server):
    def schema(description):
        return pydantic.create_model("Reply", answer=(str, pydantic.Field(description=description)))

    with replayable():
        answers = [chat_openai(server).with_structured_output(schema(text)).invoke("hi").answer for text in "aab"]
    assert (answers, len(server.requests)) == (["one two"] * 3, 2)


def test_each_trial_moves_a_fixed_seed(server):
    for trial in (0, 1):
        with replayable(trial):
            server.lm(seed=7)("hi"), chat_openai(server, seed=7).invoke("hi")
    assert [prompt.seed == 7 for prompt in server.prompts] == [True, True, False, False]


def test_a_description_holds_settings_and_no_credentials(server):
    lm = server.lm(api_key="hunter2-hunter2", max_tokens=9, extra_headers={"X-Auth": "hunter3"})
    assert describe(lm) == {"model": "openai/scripted", "max_tokens": 9, "api_base": server.url, "cache": True}
    assert suggested_workers(None) == suggested_workers(lm) > suggested_workers(kit.lm("local"))
