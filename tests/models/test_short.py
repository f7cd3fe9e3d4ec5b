import json
from typing import Literal

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit.models.short import ShortAdapter
from kit.testing import ModelServer, scripted_lm


class Route(dspy.Signature):
    """Route the ticket."""

    ticket: str = dspy.InputField()
    notes: list[str] = dspy.InputField(desc="earlier notes")
    team: Literal["billing", "tech"] = dspy.OutputField()


def test_the_prompt_is_short_and_the_schema_reaches_the_server():
    route = dspy.Predict(Route)
    route.demos = [{"ticket": "Refund", "notes": ["late"], "team": "billing"}]
    with ModelServer({"team": "tech"}) as server:
        assert route(ticket="Crash", notes=["a", "b"], lm=server.lm(adapter=ShortAdapter())).team == "tech"
    (request,) = server.requests
    assert [message["content"] for message in request.body["messages"]] == [
        "Route the ticket.\nnotes: earlier notes\nteam: One of: billing, tech.",
        "ticket: Refund\nnotes: late",
        '{"team": "billing"}',
        "ticket: Crash\nnotes: a\nb",
    ]
    assert request.body["response_format"]["json_schema"]["schema"]["properties"]["team"]["enum"] == ["billing", "tech"]


def test_a_models_format_is_its_own_and_the_users_adapter_wins():
    small, large = kit.lm(scripted_lm({"answer": "a"}), adapter=ShortAdapter()), scripted_lm({"answer": "a"})
    ask = dspy.Predict("question -> answer")
    ask(question="?", lm=small), ask(question="?", lm=large)
    with dspy.context(adapter=dspy.XMLAdapter()):
        ask(question="?", lm=small)
    prompts = (*small.prompts, *large.prompts)
    assert [prompt.text.endswith("question: ?") for prompt in prompts] == [True, False, False]
    assert "<question>" in prompts[1].text


def test_refine_keeps_the_models_format_when_it_adds_a_hint():
    reply = {"answer": "a", "plan": "p", "discussion": "d", "advice": {"self": "try harder"}}
    small = kit.lm(scripted_lm(reply), adapter=ShortAdapter())
    with dspy.context(lm=small):
        dspy.Refine(dspy.Predict("question -> answer"), N=2, reward_fn=lambda *_: 0, threshold=1)(question="?")
    assert small.prompts[-1].messages[-1]["content"].startswith("question: ?\nhint_:")


@pytest.mark.parametrize("configured", [False, True])
@given(
    st.lists(st.text('ab "\\é{}', min_size=1, max_size=4), min_size=1, max_size=5).map("\n x".join).map("a{}z".format)
)
def test_each_field_streams_as_plain_text(configured, text):
    lm = scripted_lm(json.dumps({"first": text, "numbers": [1, 2], "last": "the end"}))
    listeners = [dspy.streaming.StreamListener(name) for name in ("first", "numbers", "last")]
    predict = dspy.Predict("question -> first, numbers: list[int], last")
    settings = {"lm": lm, "adapter": ShortAdapter()} if configured else {"lm": kit.lm(lm, adapter=ShortAdapter())}
    with dspy.context(**settings):
        *chunks, prediction = dspy.streamify(predict, stream_listeners=listeners, async_streaming=False)(question="?")
    streamed = dict.fromkeys(prediction.keys(), "")
    for chunk in chunks:
        streamed[chunk.signature_field_name] += chunk.chunk
    assert streamed == {"first": text, "numbers": "[1, 2]", "last": "the end"} and prediction.first == text
