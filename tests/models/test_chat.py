"""`kit.chat_model`, and one model in the place of every other."""

import asyncio
import json

import dspy
import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from pydantic import BaseModel

import kit
from kit import context
from kit.models.factory import chat_model
from kit.models.meter import meter
from kit.models.replay import replayable
from kit.testing import scripted_lm
from tests.providers import MODELS, PROVIDERS, Error, Providers


class City(BaseModel):
    """A city."""

    name: str


def add(b: int, a: int = 0) -> int:
    """Add two numbers."""
    return a + b


def simulated(prompt):
    if "add" in prompt.tools and not prompt.tool_results:
        return {"tool_calls": [{"name": "add", "args": {"b": 2, "a": 1}}]}
    if "City" in prompt.tools:
        return {"tool_calls": [{"name": "City", "args": {"name": "Paris"}}]}
    return json.dumps({"name": "Paris"}) if "JSON" in prompt.text else f"It is {''.join(prompt.tool_results)}."


@pytest.fixture
def server():
    with Providers(simulated) as server:
        yield server


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_agent_runs_on_any_dspy_model_and_each_call_counts_once(server, provider):
    agent = create_agent(chat_model(server.lm(provider, price=(1, 1))), [add], system_prompt="Be brief.")
    with meter() as reading:
        assert agent.invoke({"messages": "1 + 2?"})["messages"][-1].text == "It is 3."
        assert asyncio.run(agent.ainvoke({"messages": "1 + 2?"}))["messages"][-1].text == "It is 3."
        streamed = [chunk.text for chunk, _ in agent.stream({"messages": "1 + 2?"}, stream_mode="messages")]
    assert "It is 3." in streamed
    assert (reading.usage.calls, reading.usage.tokens, len(server.requests)) == (6, 90, 6)
    assert reading.usage.dollars == pytest.approx(90e-6)


@pytest.mark.parametrize("method", ["function_calling", "json_schema", "json_mode"])
def test_structured_output(server, method):
    structured = chat_model(server.lm("openai", temperature=0.5)).with_structured_output(City, method=method)
    assert structured.invoke("In JSON") == list(structured.stream("In JSON"))[-1] == City(name="Paris")
    body = server.requests[0].body
    assert body["temperature"] == 0.5 and (body.get("tool_choice") or body["response_format"])


def test_it_replays_only_in_evaluations_unless_told_to(server):
    fresh, cached = chat_model(server.lm("openai")), chat_model(server.lm("openai"), cache=True)
    for model, sent in [(fresh, 2), (cached, 3)]:
        model.invoke("a"), model.invoke("a")
        assert len(server.requests) == sent
    with replayable():
        fresh.invoke("b"), fresh.invoke("b")
    assert len(server.requests) == 4


class Names(BaseCallbackHandler):
    def __init__(self):
        self.seen = set()

    def on_chat_model_start(self, *args, metadata, **kwargs):
        self.seen.add(metadata["ls_model_name"])


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_another_model_answers_an_agent_with_its_tools_and_schema(server, provider, wrapped):
    other = "openai" if provider == "anthropic" else "anthropic"
    small, names = kit.lm(server.chat(other, "small")) if wrapped else server.lm(other, "small"), Names()
    agent = create_agent(server.chat(provider), [add], response_format=ToolStrategy(City))
    with context.using(lm=small), meter() as reading:
        state = agent.invoke({"messages": "1 + 2?"}, {"callbacks": [names]})
    assert state["structured_response"] == City(name="Paris") and state["messages"][2].text == "3"
    assert {request.body["model"] for request in server.requests} == names.seen == {"small"}
    assert list(reading.usage.by_model) == [f"{other}/small"]
    tool = server.requests[0].body["tools"][0]
    schema = tool.get("input_schema") or tool["function"]["parameters"]
    assert schema["properties"]["b"]["type"] == "integer" and schema["required"] == ["b"]
    assert provider == "ollama" or server.requests[0].body["tool_choice"] in ("required", {"type": "any"})


@pytest.mark.filterwarnings("ignore:Unrecognized structured output method")
@pytest.mark.parametrize(
    ("provider", "method"),
    [(provider, method) for provider in PROVIDERS for method in ("function_calling", "json_schema")]
    + [("openai", "json_mode"), ("ollama", "json_mode")],
)
def test_another_model_answers_every_kind_of_structured_output(server, provider, method):
    structured = server.chat(provider).with_structured_output(City, method=method)

    async def asynchronously():
        return await structured.ainvoke("In JSON"), [each async for each in structured.astream("In JSON")][-1]

    with context.using(lm=server.lm("openai", "small")):
        answers = [structured.invoke("In JSON"), list(structured.stream("In JSON"))[-1], *asyncio.run(asynchronously())]
    assert answers == [City(name="Paris")] * 4
    for request in server.requests:
        assert request.body["model"] == "small"
        if method == "function_calling":
            assert request.body["tool_choice"] != "auto"
        elif method == "json_schema":
            assert list(request.body["response_format"]["json_schema"]["schema"]["properties"]) == ["name"]
        else:
            assert request.body["response_format"] == {"type": "json_object"}


def test_a_scripted_model_answers_an_agent_that_asks_the_provider_for_its_schema(server):
    agent = create_agent(server.chat("openai"), [add], response_format=ProviderStrategy(City))
    with context.using(lm=scripted_lm(simulated)):
        assert agent.invoke({"messages": "In JSON"})["structured_response"] == City(name="Paris")
    assert not server.requests


def test_another_model_answers_dspy_calls_with_its_own_settings():
    with Providers({"answer": "yes"}) as server:
        own, small = server.lm("anthropic", max_tokens=7), server.lm("openai", "small", temperature=0.5)
        ask = dspy.Predict("question -> answer", top_p=0.25)
        ask.lm = own
        with context.using(lm=small), meter() as reading:
            assert ask(question="?").answer == "yes" and own("hi") and asyncio.run(own.acall("hi"))
            small.copy(rollout_id=1, temperature=1.0)("hi")
        own("hi")
    *replaced, last = [request.body for request in server.requests]
    assert [(body["model"], body["temperature"]) for body in replaced] == [("small", 0.5)] * 3 + [("small", 1.0)]
    assert replaced[0]["top_p"] == 0.25 and "max_tokens" not in replaced[0]
    assert last["model"] == MODELS["anthropic"] and list(reading.usage.by_model) == ["openai/small"]


def test_any_conversation_that_langchain_holds_can_be_sent(server):
    call = {"name": "add", "args": {"b": 1}, "id": "1"}
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    image = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}
    conversation = [
        SystemMessage([{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]),
        HumanMessage([{"type": "text", "text": "Look."}, image], name="ann"),
        AIMessage([thinking, {"type": "tool_use", "id": "1", "name": "add", "input": {"b": 1}}], tool_calls=[call]),
        ToolMessage("", tool_call_id="1", name="add"),
        AIMessage(""),
        SystemMessage("Now answer."),
        HumanMessage("Well?"),
    ]
    chat_model(server.lm("openai")).invoke(conversation)
    sent = server.requests[0].body["messages"]
    assert sent[1]["content"][1]["image_url"]["url"] == "data:image/png;base64,aGk="
    assert [call["id"] for call in sent[2]["tool_calls"]] == [sent[3]["tool_call_id"]] and sent[-1][
        "content"
    ] == "Well?"


def test_signed_reasoning_goes_back_with_the_results_of_its_calls(server):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
    use = {"type": "tool_use", "id": "t1", "name": "add", "input": {"b": 2}}
    reply = {"id": "m", "model": "m", "role": "assistant", "content": [thinking, use], "stop_reason": "tool_use"}
    server.fail(Error("row", 200, reply), times=1)
    assert create_agent(chat_model(server.lm("anthropic")), [add]).invoke({"messages": "?"})["messages"][-1].text
    assert server.requests[1].body["messages"][1]["content"] == [thinking, use]
