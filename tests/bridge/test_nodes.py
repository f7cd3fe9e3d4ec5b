import asyncio
from collections import defaultdict

import dspy
import pytest

import kit
from kit.testing import scripted_lm
from tests.shapes import chain

TEXT = "one two three four five six seven eight nine ten"


def test_fields_map_by_name_or_as_given(lm):
    by_name = kit.node(dspy.ChainOfThought("question -> topic"))
    mapped = kit.node(dspy.Predict("text -> reply"), inputs={"text": "topic"}, outputs={"reply": "answer"})
    graph = chain(("a", by_name), ("b", mapped))
    expected = {"question": "q", "topic": "q", "answer": "q"}
    assert graph.invoke({"question": "q"}) == asyncio.run(graph.ainvoke({"question": "q"})) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["text"]}, "no input 'text'. It has: question"),
        ({"inputs": []}, "needs the input 'question'"),
        ({"outputs": {"reply": "answer"}}, "no output 'reply'. It has: answer"),
    ],
)
def test_a_wrong_field_is_refused_at_once(options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.node(dspy.Predict("question -> answer"), **options)


def test_a_wrong_key_is_named_with_its_node(lm):
    with pytest.raises(kit.KitError, match="'n' reads 'topic'"):
        chain(("n", kit.node(dspy.Predict("topic -> answer")))).invoke({"question": "q"})
    with pytest.raises(kit.KitError, match="'n' writes 'reply'"):
        chain(("n", kit.node(dspy.Predict("question -> reply")))).invoke({"question": "q"})


def joined(events):
    texts = defaultdict(str)
    for event in events:
        texts[event["node"], event["field"]] += event["token"]
    return dict(texts)


@pytest.mark.parametrize("cache", [False, True])
def test_tokens_are_labelled_on_repeated_and_concurrent_runs(cache):
    graph = chain(("a", kit.node(dspy.Predict("question -> topic, answer"))))
    model = scripted_lm(lambda prompt: {"topic": TEXT, "answer": f"{prompt.inputs['question']} {TEXT}"}, cache=cache)

    def expected(question):
        return {("a", "topic"): TEXT, ("a", "answer"): f"{question} {TEXT}"}

    async def collect(question):
        return joined([event async for event in graph.astream({"question": question}, stream_mode="custom")])

    async def together():
        return await asyncio.gather(*map(collect, "xyzx"))

    with dspy.context(lm=model):
        first, second = (list(graph.stream({"question": "q"}, stream_mode="custom")) for _ in range(2))
        assert len(first) > 2 and joined(first) == joined(second) == expected("q")
        assert asyncio.run(together()) == [expected(question) for question in "xyzx"]


@pytest.mark.parametrize("awaited", [False, True])
def test_the_fields_that_a_node_writes_stream_as_messages(awaited):
    graph = chain(("outer", chain(("respond", kit.node(dspy.ChainOfThought("question -> answer"))))))
    text, options = "The capital of France is Paris, on the Seine.", {"stream_mode": "messages", "subgraphs": True}

    async def collect():
        return [event async for event in graph.astream({"question": "q"}, **options)]

    with dspy.context(lm=scripted_lm({"reasoning": "Private thoughts.", "answer": text})):
        events = asyncio.run(collect()) if awaited else list(graph.stream({"question": "q"}, **options))
    chunks = [chunk for _, (chunk, _) in events]
    assert len(chunks) > 1 and "".join(chunk.text for chunk in chunks) == text and len({c.id for c in chunks}) == 1
    assert {(about["langgraph_node"], about["field"]) for _, (_, about) in events} == {("respond", "answer")}
