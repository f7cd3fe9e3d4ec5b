"""Serving nearest demos and shortcuts. Every model here is simulated."""

import asyncio
import functools
import json
import threading
from pathlib import Path

import dspy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage

import kit
from kit.bridge.nearest.index import Index
from kit.bridge.nearest.texts import normalized
from kit.bridge.tuning import Pool
from kit.models import embedders, lexical
from kit.testing import scripted_chat_model
from tests.bridge import chat_shapes
from tests.bridge.chat_shapes import SHAPES, Answer, one_node
from tests.bridge.pools import Hosted, pooled
from tests.bridge.test_langchain import invoke
from tests.optimize.topics import METRIC, TOPICS, classifier, copied, copier, requests
from tests.providers import PROVIDERS, Providers

ROW = requests(2, 2)[1]
UNLIKE = requests(1, 3, language="second")[0].question


def chat_copier(prompt):
    answer = copied(prompt)
    return {"tool_calls": [{"name": "Answer", "args": {"answer": answer}}]} if "Answer" in prompt.tools else answer


@pytest.mark.parametrize("shape", SHAPES)
def test_each_way_of_calling_a_chat_model_takes_a_shortcut_or_the_nearest_demos(shape):
    model = scripted_chat_model(chat_copier)
    program = pooled(shape(model))
    loaded, asked = kit.load("p.json", shape(model)).graph, len(model.prompts)
    assert invoke(loaded, ROW.question)["answer"] == ROW.answer
    report = kit.evaluate(program, METRIC, [ROW], lm=(other := copier()))
    assert report.score == 1 and report.shortcuts and not report.usage.total.calls
    assert len(model.prompts) == asked and not other.prompts
    program(question=UNLIKE)
    tested = model.prompts[-1].messages
    invoke(loaded, UNLIKE)
    assert model.prompts[-1].messages == tested and json.dumps(tested).count(" please") == 4


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_providers_parser_reads_a_shortcuts_structured_reply(provider):
    def reply(prompt):
        return chat_copier(prompt) if prompt.tools else json.dumps({"answer": copied(prompt)})

    with Providers(reply) as server:
        asker = server.chat(provider).with_structured_output(Answer)
        graph = one_node(lambda question: asker.invoke(question).answer)
        tuned, asked = pooled(graph).graph, len(server.requests)
        assert invoke(tuned, ROW.question)["answer"] == ROW.answer and len(server.requests) == asked


def test_a_shortcuts_reply_is_streamed():
    graph = pooled(chat_shapes.with_a_system_message(scripted_chat_model(chat_copier))).graph
    chunks = graph.stream({"question": ROW.question}, stream_mode="messages")
    assert "".join(chunk.text for chunk, _ in chunks) == ROW.answer


def test_a_shortcuts_tool_call_is_streamed():
    asker = scripted_chat_model(chat_copier).with_structured_output(Answer)
    graph = pooled(one_node(lambda question: list(asker.stream(question))[-1].answer)).graph
    report = kit.evaluate(graph, METRIC, [ROW])
    assert report.score == 1 and report.shortcuts


def test_a_chat_shortcut_holds_on_another_day_but_not_after_an_edit_or_in_a_dialogue(caplog):
    model = scripted_chat_model(chat_copier)

    def graph(system, *earlier):
        return one_node(lambda q: model.invoke([("system", system), *earlier, ("user", q)]).text)

    def calls(*prompt):
        asked = len(model.prompts)
        assert invoke(kit.load("p.json", graph(*prompt)).graph, ROW.question)["answer"] == ROW.answer
        return len(model.prompts) - asked

    pooled(graph(today := chat_shapes.system()))
    assert calls(today) == calls(f"{chat_shapes.RULE}\nToday is 3 March 2031.") == 0
    assert calls(today, ("user", "Hello"), AIMessage("Yes?")) == 1 and "edited" not in caplog.text
    assert calls(f"{today}\nRefunds are now topicb.") == calls(today.replace("last", "first")) == 1
    assert "its shortcut answers nothing" in caplog.text


@pytest.mark.parametrize("edit", [{"instructions": "Name it anew."}, {"topics": [*TOPICS, "topicz"]}])
def test_a_predictors_shortcut_gives_way_to_an_edit(edit):
    pooled(classifier())
    with dspy.context(lm=(lm := copier())):
        invoke(kit.load("p.json", classifier()).graph, ROW.question)
        assert not lm.prompts
        invoke(kit.load("p.json", classifier(**edit)).graph, ROW.question)
    assert len(lm.prompts) == 1


@pytest.mark.parametrize("make", [Hosted, lambda: dspy.Embedder(Hosted().embed_documents, caching=False)])
def test_any_embedder_can_be_used_and_is_asked_for_on_loading(make):
    pooled(classifier(), embedder=make())
    assert Hosted.api_key not in Path("p.json").read_text()
    with pytest.raises(kit.KitError, match=r"needs the embedder .*embedder=\.\.\."):
        kit.load("p.json", classifier())
    for other in (lexical.embed, lambda texts: lexical.embed(texts)[:, 256:512]):
        with pytest.raises(kit.KitError, match="now gives other vectors"):
            kit.load("p.json", classifier(), embedder=other)
    graph = kit.load("p.json", classifier(), embedder=make()).graph
    assert invoke(graph, ROW.question)["answer"] == ROW.answer
    assert kit.evaluate(graph, METRIC, [ROW]).score == 1


def test_serving_outlives_its_embedder_but_an_evaluation_does_not_hide_that(caplog):
    pooled(classifier(), embedder=Hosted())
    (embedder := Hosted()).error = ValueError("Refused.")
    program = kit.load("p.json", classifier(), embedder=embedder)
    with dspy.context(lm=(lm := copier())):
        assert invoke(program.graph, ROW.question)["answer"] and not lm.prompts[-1].demos
        assert "was called without its pool" in caplog.text
        assert kit.evaluate(program, METRIC, [ROW]).errors == 1


@pytest.mark.parametrize("shape", [None, chat_shapes.a_template_awaited, chat_shapes.streamed_async])
def test_an_embedder_never_blocks_the_event_loop(shape):
    build = functools.partial(shape, scripted_chat_model(chat_copier)) if shape else classifier
    pooled(build(), embedder=Hosted())
    graph = kit.load("p.json", build(), embedder=(embedder := Hosted())).graph
    embedder.threads.clear()
    assert asyncio.run(graph.ainvoke({"question": ROW.question}))["answer"] == ROW.answer
    assert embedder.threads and threading.current_thread() not in embedder.threads


@pytest.mark.parametrize("vectors", [[[1.0]], "text", [[float("nan")]] * 60, [[1], [1, 2]] * 30])
def test_an_embedder_that_returns_something_else_is_named(vectors):
    with pytest.raises(kit.KitError, match="one list of numbers for each text"):
        pooled(classifier(), embedder=lambda texts: vectors)


@pytest.mark.parametrize(
    "damage",
    [
        lambda tuning: tuning["pool"]["vectors"].pop(),
        lambda tuning: tuning["pool"]["vectors"].__setitem__(0, "?"),
        lambda tuning: tuning["shortcut"]["weights"][1].pop(),
        lambda tuning: tuning.pop("pool"),
    ],
)
def test_a_damaged_pool_is_refused_on_loading(damage):
    pooled(classifier(), embedder=Hosted())
    data = json.loads(Path("p.json").read_text())
    damage(data["call_sites"][0]["tuning"])
    Path("p.json").write_text(json.dumps(data))
    with pytest.raises(kit.KitError, match="Restore"):
        kit.load("p.json", classifier(), embedder=Hosted())


def test_a_trace_says_which_call_a_shortcut_answered():
    import mlflow

    program = pooled(classifier())
    kit.track()
    rows = kit.evaluate(program, METRIC, [ROW, ROW.copy(question=UNLIKE)], lm=copier()).rows
    answered, asked = (mlflow.get_trace(row.trace_id).info.tags for row in rows)
    assert answered["kit.shortcut"] == "true" and float(answered["kit.shortcut.n_question_answer"]) > 0.5
    assert "kit.shortcut" not in asked


def test_a_logged_model_keeps_its_pool_and_the_tasks_embedder():
    import mlflow

    Path("app_pooled.py").write_text(
        "import kit\nfrom tests.bridge.pools import Hosted\nfrom tests.optimize.topics import classifier\n"
        "task = kit.Task(graph=classifier(), embedder=Hosted())\n"
    )
    pooled(classifier(), embedder=Hosted())
    kit.track()
    model = mlflow.pyfunc.load_model(kit.tracking.log_model("app_pooled.py:task", "p.json"))
    with dspy.context(lm=(lm := copier())):
        assert model.predict({"question": ROW.question})["answer"] == ROW.answer and not lm.prompts
        model.predict({"question": UNLIKE})
    assert len(lm.prompts[-1].demos) == 3


@given(st.lists(st.text("abAB \u4e2d", max_size=8), min_size=1, max_size=12), st.integers(1, 14), st.data())
def test_the_nearest_are_those_of_a_full_sort_without_the_texts_copies(texts, count, data):
    demos = [{"request": text, "reply": number} for number, text in enumerate(texts)]
    index, text = (
        Index(Pool(embedder="lexical", demos=demos), embedders.embedder("lexical")),
        data.draw(st.sampled_from(texts)),
    )
    similarities = index.similarities(text)
    others = [demos[at] for at in np.argsort(similarities, kind="stable") if normalized(texts[at]) != normalized(text)]
    assert index.nearest(similarities, count, apart_from=[f" {text.upper()}"]) == others[-count:]
