import asyncio

import dspy
import pydantic
import pytest
from langchain.agents import create_agent

from kit.testing import scripted_chat_model, scripted_lm

ADAPTERS = [None, dspy.JSONAdapter(), dspy.ChatAdapter()]


class Place(pydantic.BaseModel):
    city: str


class Locate(dspy.Signature):
    """Find the place.

    Be brief."""

    question: str = dspy.InputField()
    hints: list[str] = dspy.InputField()
    place: Place = dspy.OutputField()
    steps: list[int] = dspy.OutputField()
    sure: bool = dspy.OutputField()
    note: str | None = dspy.OutputField()


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_prompt_is_read_back_and_typed_replies_parse(adapter):
    lm = scripted_lm({"place": Place(city="Oslo"), "steps": [1, 2], "sure": True, "note": None, "unasked": 1})
    predict = dspy.Predict(Locate)
    predict.demos = [{"question": "007", "hints": ["a"], "place": Place(city="X"), "steps": [3], "sure": False}]
    with dspy.context(lm=lm, adapter=adapter):
        answer = predict(question="Where?\n\nExactly.", hints=["north", "fjord"])
    assert (answer.place.city, answer.steps, answer.sure, answer.note) == ("Oslo", [1, 2], True, None)
    (prompt,) = lm.prompts
    assert prompt.instructions == "Find the place.\n\nBe brief."
    assert prompt.inputs == {"question": "Where?\n\nExactly.", "hints": ["north", "fjord"]}
    assert prompt.output_fields == ["place", "steps", "sure", "note"]
    assert [(demo["question"], demo["steps"], demo["sure"]) for demo in prompt.demos] == [("007", [3], False)]


def test_a_list_plays_in_turn_across_copies_and_async():
    lm = scripted_lm([{"answer": "one"}, {"reasoning": "so", "answer": "two"}])
    think = dspy.ChainOfThought("question -> answer")
    think.set_lm(lm)
    first, second = think(question="?"), asyncio.run(think.deepcopy().acall(question="?"))
    assert (first.answer, second.answer, second.reasoning, len(lm.prompts)) == ("one", "two", "so", 2)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_it_drives_react(adapter):
    def agent(prompt):
        if results := prompt.tool_results:
            return {"tool_calls": [{"name": "submit", "args": {"answer": f"{prompt.inputs['question']} {results}"}}]}
        return {"tool_calls": [{"name": "add", "args": {"a": 20, "b": 22}}]}

    with dspy.context(lm=scripted_lm(agent), adapter=adapter):
        answer = dspy.ReAct("question -> answer", [add])(question="sum").answer
    assert answer.startswith("sum") and "42" in answer


def test_a_function_that_counts_is_cached_only_for_its_own_model():
    def counting():
        numbers = iter("abc")
        return scripted_lm(lambda prompt: next(numbers), cache=True)

    first, second = counting(), counting()
    assert [first("x"), first("y"), first("x"), second("y")] == [["a"], ["b"], ["a"], ["a"]]


def test_it_streams_word_by_word():
    listener = dspy.streaming.StreamListener("answer")
    stream = dspy.streamify(dspy.Predict("question -> answer"), stream_listeners=[listener], async_streaming=False)
    with dspy.context(lm=scripted_lm({"answer": "one two three four"})):
        *chunks, _ = stream(question="?")
    assert len(chunks) > 2 and "".join(chunk.chunk for chunk in chunks) == "one two three four"


def test_the_chat_model_calls_tools():
    model = scripted_chat_model([{"tool_calls": [{"name": "add", "args": {"a": 1, "b": 2}}]}, "It is three."])
    messages = create_agent(model, [add]).invoke({"messages": "sum"})["messages"]
    assert [message.text for message in messages] == ["sum", "", "3", "It is three."]
    assert model.prompts[1].messages[-1]["role"] == "tool"
