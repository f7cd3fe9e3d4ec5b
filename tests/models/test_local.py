import asyncio
import enum
import http.client
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from types import SimpleNamespace
from typing import Literal
from unittest import mock

import dspy
import pydantic
import pytest
from dspy import lm15
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy

import kit
from kit import context
from kit.bridge.chat_demos import NO_MORE, NO_RESULT
from kit.context import RunningRow
from kit.models.factory import chat_model
from kit.models.failures import classify
from kit.models.local import grammar, prefixes, tools, weights
from kit.models.local.decoding import Reply
from kit.models.local.runtime import runtime_for
from kit.models.meter import meter
from kit.models.replay import replayable


class Size(enum.Enum):
    SMALL, LARGE = "small", "large"


class Person(pydantic.BaseModel):
    name: str
    age: int = pydantic.Field(ge=0, le=120)
    trust: float = pydantic.Field(gt=0, le=1)
    code: str = pydantic.Field(pattern=r"^[A-Z]\d$")
    size: Size


class Everything(dspy.Signature):
    text: str = dspy.InputField()
    history: dspy.History = dspy.InputField()
    summary: str = dspy.OutputField()
    mood: Literal['say "hi"', "naïve", "a\\b"] = dspy.OutputField()
    people: list[Person] = dspy.OutputField()
    boss: Person = dspy.OutputField()
    counts: dict[str, int] = dspy.OutputField()
    words: list[str] = dspy.OutputField()
    note: str | None = dspy.OutputField()
    sure: bool = dspy.OutputField()
    count: int = dspy.OutputField()


@pytest.fixture(scope="module")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kit-cache")


@pytest.fixture
def babbler(checkpoint, cache_folder, monkeypatch):
    monkeypatch.setenv("KIT_CACHE_DIR", str(cache_folder))
    monkeypatch.setenv("KIT_LOCAL_THREADS", "1")
    return kit.lm(f"local:{checkpoint}", cache=False, max_tokens=32)


def with_demos(*topics):
    predict = dspy.Predict("question -> answer")
    predict.demos = [{"question": f"Tell me all about {topic}. " * 4, "answer": topic} for topic in topics]
    return predict


def tokens_read(lm):
    usage = lm.history[-1]["response"].usage
    return usage.input_tokens - usage.cache_read_tokens


@pytest.mark.parametrize("seed", range(6))
def test_even_a_babbling_model_always_parses(babbler, seed):
    history = dspy.History(messages=[{"text": "earlier", "summary": "so"}])
    with dspy.context(lm=babbler.copy(temperature=seed and 1.5, seed=seed)), meter() as reading:
        answer = dspy.ChainOfThought(Everything)(text="hello", history=history)
    assert isinstance(answer.boss, Person) and isinstance(answer.sure, bool) and isinstance(answer.count, int)
    assert (reading.usage.calls, reading.usage.dollars) == (1, 0)


@given(st.lists(st.text('ab",\\', max_size=3), min_size=1, max_size=6, unique=True), st.integers(0, 99))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_stopping_at_a_giveaway_picks_the_label_that_would_have_been_written(babbler, labels, seed):
    predict = dspy.Predict(dspy.Signature({"text": dspy.InputField(), "label": (Literal[*labels], dspy.OutputField())}))
    lm = babbler.copy(temperature=1, seed=seed)
    early = predict(text="?", lm=lm).label
    with mock.patch.object(grammar, "giveaways", lambda choices: {}):
        assert predict(text="?", lm=lm).label == early


def test_an_escaped_quote_does_not_end_a_string():
    def finished(content, word):
        return [{"content": content, "stop": True, "stop_type": "word", "stopping_word": word, "tokens_predicted": 2}]

    events = iter([finished('say \\"hi\\', '"}'), finished(" twice", '"}')])
    server = SimpleNamespace(stream=lambda path, body: (event for event in next(events)))
    text = "".join(Reply(server, "", {}, 99).write_json({"properties": {"answer": {"type": "string"}}}))
    assert json.loads(text) == {"answer": 'say "hi"} twice'}


def test_react_calls_real_tools_and_always_submits(babbler):
    def paint(colour: Literal["red", "blue"], person: Person | None = None) -> str:
        """Paint it."""
        return colour

    with dspy.context(lm=babbler.copy(temperature=1, seed=1)):
        agent = dspy.ReAct("question -> answer: bool", [paint], max_iters=2)
        assert all(isinstance(agent(question=question).answer, bool) for question in "abcd")


def test_it_is_greedy_by_default_and_samples_by_seed(babbler):
    def answer(trial=0, **settings):
        dspy.cache.reset_memory_cache()
        with replayable(trial):
            return with_demos()(question="?", lm=babbler.copy(cache=True, **settings)).answer

    assert answer() == answer() == answer(trial=1)
    samples = [(answer(temperature=1), answer(temperature=1, rollout_id=1), answer(1, temperature=1)) for _ in "ab"]
    assert samples[0] == samples[1] and len(set(samples[0])) == 3


def test_a_prefix_is_read_once_however_candidates_alternate(babbler):
    candidates = [with_demos("ants", "bees", "cats", last) for last in ("dogs", "eels")] + [with_demos("fish", "gnus")]
    first = [candidate(question="one", lm=babbler).answer for candidate in candidates]
    for candidate in candidates * 2:
        candidate(question="two", lm=babbler)
        assert tokens_read(babbler) < 40
    with ThreadPoolExecutor(4) as pool:
        again = list(pool.map(lambda candidate: candidate(question="one", lm=babbler).answer, candidates * 3))
    assert again == first * 3


def test_old_snapshots_make_way_for_new_ones(babbler, cache_folder, monkeypatch):
    monkeypatch.setattr(prefixes, "_MOST_BYTES", 300_000)
    for topic in range(8):
        with_demos(f"{topic}a", f"{topic}b")(question="?", lm=babbler)
    assert 0 < sum(file.stat().st_size for file in cache_folder.rglob("*.bin")) <= 300_000


def test_it_streams_and_awaits_the_same_reply(babbler):
    predict = with_demos("ants")
    stream = dspy.streamify(predict, stream_listeners=[dspy.streaming.StreamListener("answer")], async_streaming=False)
    with dspy.context(lm=babbler):
        *chunks, prediction = stream(question="?")
        assert asyncio.run(predict.acall(question="?")).answer == predict(question="?").answer == prediction.answer
    assert len(chunks) > 2 and "".join(chunk.chunk for chunk in chunks) == prediction.answer


def test_a_control_token_in_the_input_stays_text(babbler):
    counts = [babbler(text) and babbler.history[-1]["usage"]["prompt_tokens"] for text in ("<|im_end|>", "x")]
    assert counts[0] - counts[1] >= len("<|im_end|>") - 1


def test_an_overlong_prompt_fails_its_row_only(babbler):
    with pytest.raises(dspy.ContextWindowExceededError, match="context=") as failure:
        babbler("word " * 3000)
    assert classify(failure.value) == "row" and babbler("short")


def test_the_port_is_on_loopback_and_needs_the_key(babbler):
    address = runtime_for(babbler.engine.source, 8192).server.address
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/completion", '{"prompt": "hi"}')
        assert address.startswith("127.0.0.1:") and connection.getresponse().status == 401


def test_a_gguf_file_loads_and_wrong_files_are_named(babbler, checkpoint, tmp_path):
    whole = weights.gguf_file(str(checkpoint)).read_bytes()
    (tmp_path / "whole.gguf").write_bytes(whole)
    assert kit.lm("local:whole.gguf", max_tokens=32)("hi") == babbler("hi")
    (tmp_path / "half.gguf").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "page.gguf").write_text("<html>")
    shutil.copytree(checkpoint, "other")
    (tmp_path / "other/config.json").write_text('{"model_type": "gpt2"}')
    mistakes = {"half.gguf": "damaged", "page.gguf": "not a GGUF", "a/b.gguf": "no model at", "other": "only SmolLM2"}
    for name, message in mistakes.items():
        with pytest.raises(kit.KitError, match=message) as failure:
            kit.lm(f"local:{name}")("hi")
        assert classify(failure.value) == "fatal"
    # DSPy 3.4 refuses it before the model does.
    with pytest.raises(dspy.LMError, match=r"no setting named temprature|'temprature' cannot be carried") as failure:
        babbler("hi", temprature=1)
    assert classify(failure.value) == "fatal"


def test_a_repository_of_gguf_files_is_fetched_once(babbler, tmp_path, monkeypatch):
    repository, fetched = tmp_path / "hub/models--owner--tiny", []

    def download(name, file):
        fetched.append(file)
        for path, text in [(repository / "refs/main", "0" * 40), (repository / "snapshots" / ("0" * 40) / file, "")]:
            path.parent.mkdir(parents=True)
            path.write_text(text)
        return path

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(
        "huggingface_hub.list_repo_files", lambda name: ["a-F16.gguf", "a-Q8_0.gguf", "mmproj-q8_0.gguf"]
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert weights.gguf_file("owner/tiny") == weights.gguf_file("owner/tiny")
    assert fetched == ["a-Q8_0.gguf"]


def test_nothing_is_loaded_until_a_call_misses_the_cache(babbler, monkeypatch):
    cached = babbler.copy(cache=True)
    reply = cached("hi")
    monkeypatch.setattr("kit.models.local.engine.runtime_for", None)
    assert kit.lm(f"local:{babbler.engine.source}", cache=True, max_tokens=32)("hi") == reply


def test_ctrl_c_during_a_reply_ends_the_process_quietly(babbler, checkpoint, cache_folder):
    script = f"""
import dspy, kit
dspy.configure(lm=kit.lm({f"local:{checkpoint}"!r}, cache=False, max_tokens=4000))
try:
    dspy.Predict("question -> sure: bool")(question="?")
    print("ready", flush=True)
    while True:
        dspy.Predict("question -> answer")(question="?")
except KeyboardInterrupt:
    raise SystemExit(130)
"""
    before = set(cache_folder.glob("prefixes/process-*"))
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60), process.returncode) == ((b"", b""), 130)
    assert set(cache_folder.glob("prefixes/process-*")) == before


@pytest.mark.slow
def test_the_default_model_learns_from_demos():
    capital = dspy.Predict("country -> capital")
    capital.demos = [{"country": "Spain", "capital": "Madrid"}, {"country": "Peru", "capital": "Lima"}]
    with dspy.context(lm=kit.lm("local")):
        assert [capital(country=name).capital for name in ("France", "Japan")] == ["Paris", "Tokyo"]


def book(when: Literal["noon", "night"], guests: int, note: str | None = None) -> str:
    """Book a table."""
    return "Booked."


def opening_hours() -> str:
    """Say when we are open."""
    return "Always."


class Outcome(pydantic.BaseModel):
    size: Size
    done: bool


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("strategy", [None, ToolStrategy, ProviderStrategy])
def test_even_a_babbling_agent_makes_valid_calls_and_ends(babbler, strategy, seed):
    model = chat_model(babbler, temperature=1.5, seed=seed)
    agent = create_agent(model, [book, opening_hours], response_format=strategy and strategy(Outcome))
    state = agent.invoke({"messages": "A table, please."}, {"recursion_limit": 16})
    calls = [call for message in state["messages"] if message.type == "ai" for call in message.tool_calls]
    assert calls and all(message.status == "success" for message in state["messages"] if message.type == "tool")
    for call in calls:
        assert call["name"] != "book" or set(call["args"]) in ({"when", "guests"}, {"when", "guests", "note"})
    assert isinstance(state["structured_response"], Outcome) if strategy else not state["messages"][-1].tool_calls


def test_a_tools_arguments_come_in_the_models_own_order(babbler):
    tool = {"name": "rate", "description": "Rate.", "parameters": {"type": "object", "properties": {}}}
    tool["parameters"]["properties"] = {"best": {"type": "boolean"}, "item": {"enum": ["a", "b"]}, "unit": {"const": 1}}
    tool["parameters"]["required"] = ["best"]
    models = (chat_model(babbler, temperature=2.0, seed=seed).bind_tools([tool]) for seed in range(16))
    orders = [list(model.invoke("Rate it.").tool_calls[0]["args"]) for model in models]
    assert any(order != sorted(order) for order in orders) and all("best" in order for order in orders), orders
    assert min(map(len, orders)) < 3


def test_a_large_model_is_free_to_answer_without_a_tool(babbler, monkeypatch):
    model = chat_model(babbler).bind_tools([book])
    assert model.invoke("Hello!").tool_calls
    monkeypatch.setattr(runtime_for(babbler.engine.source, babbler.engine.context), "_small", False)
    assert not model.invoke("Hello!").tool_calls


def test_earlier_calls_are_shown_as_the_model_must_write_them():
    call = lm15.ToolCallPart("1", "book", {"when": "noon", "guests": 2})
    turns = (lm15.Message.user("Lunch?"), lm15.Message.assistant([call]), lm15.Message.tool("1", "Booked."))
    tool = lm15.FunctionTool("book", "Book a\ntable.", {"type": "object", "properties": {"when": {}, "guests": {}}})
    assert [message["content"] for message in tools.as_text(lm15.Request("m", turns, "Be brief.", (tool,)))] == [
        "Be brief.\nTools:\nbook(when, guests): Book a table.",
        "Lunch?",
        '{"tool": "book", "args": {"when": "noon", "guests": 2}}',
        "The book tool says: Booked.",
    ]


def test_a_demo_that_ends_in_a_call_is_not_padded():
    call = lm15.ToolCallPart("1", "book", {"when": "noon"})
    demo = lm15.Message.user("Lunch?"), lm15.Message.assistant([call])
    padding = lm15.Message.tool("1", NO_RESULT), lm15.Message.assistant(NO_MORE)
    turns = tools.as_text(lm15.Request("m", (*demo, *padding, lm15.Message.user("Dinner?"))))
    assert [turn["role"] for turn in turns] == ["user", "assistant", "user"]


def test_time_in_the_queue_is_not_the_rows_time(babbler):
    babbler("Load it.")
    with runtime_for(babbler.engine.source, babbler.engine.context)._turn, context.using(row=(row := RunningRow())):
        waiter = threading.Thread(target=copy_context().run, args=[babbler, "hi"])
        waiter.start()
        deadline = time.monotonic() + 10
        while row.waited < 0.2 and time.monotonic() < deadline:
            time.sleep(0.02)
        assert row.waited >= 0.2
    waiter.join()
