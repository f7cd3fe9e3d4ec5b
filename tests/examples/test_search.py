import threading

import dspy
import pytest

import kit
from evals import search
from graphs.search import build
from kit.testing import scripted_lm

THREAD = {"configurable": {"thread_id": "1"}}
REPLY = {"query": "tea", "answer": "green", "guess": "brown"}


def down(query):
    raise ConnectionError("no route")


def ask(sources, reply=REPLY):
    with dspy.context(lm=scripted_lm(reply)):
        state = build(sources).invoke({"question": "What colour is tea?"})
    return state["status"], state["messages"][-1].text


def test_sources_are_searched_at_the_same_time_and_cited_in_order():
    both = threading.Barrier(2, timeout=10)

    def source(text):
        return lambda query: [both.wait(), f"{query} is {text}"][1:]

    assert ask({"b": source("hot"), "a": source("green")}) == (
        "answered",
        "green\nSource b: tea is hot\nSource a: tea is green",
    )


@pytest.mark.parametrize(
    ("second", "status", "text"),
    [
        (lambda query: ["Green."], "answered", "green\nSource b: Green.\nSource a: unavailable"),
        (lambda query: [], "search failed", "Search failed, so I am guessing: brown\nSource a: unavailable"),
        (down, "search failed", "Search failed, so I am guessing: brown\nSource a: unavailable\nSource b: unavailable"),
    ],
)
def test_the_reply_says_which_sources_failed(second, status, text):
    assert ask({"a": down, "b": second}) == (status, text)


def test_finding_nothing_is_not_a_failure():
    assert ask({"a": lambda query: []}) == ("nothing found", "Nothing found, so I am guessing: brown")


@pytest.mark.parametrize(("field", "found"), [("query", []), ("answer", ["Green."]), ("guess", [])])
def test_an_unreadable_reply_still_gets_the_user_a_message(field, found):
    status, text = ask({"a": lambda query: found}, lambda prompt: "???" if field in prompt.output_fields else REPLY)
    assert (status, text) == ("unreadable reply", "Sorry, I could not answer (unreadable reply).")


def test_a_later_turn_sees_the_conversation_but_not_the_old_results():
    graph = build({"a": lambda query: ["Green."] * (query == "tea")}, checkpointer=kit.checkpointer("threads.db"))
    lm = scripted_lm([REPLY, REPLY, {"query": "milk"}, REPLY])
    with dspy.context(lm=lm):
        graph.invoke({"question": "Tea?"}, THREAD)
        state = graph.invoke({"question": "And milk?"}, THREAD)
    assert lm.prompts[2].inputs == {"history": "Tea? green", "question": "And milk?"}
    assert (state["status"], state["sources"], len(state["messages"])) == ("nothing found", [], 4)


@pytest.mark.parametrize(("spoiled", "right"), [({}, 6), ({"answer": "no"}, 1), ({"query": "zzz"}, 1)])
def test_the_grader_wants_the_answer_and_its_source(spoiled, right):
    rows = search.task.test[:6]
    labels = {row.question: dict(row.items()) for row in rows}

    def reply(prompt):
        known = labels[prompt.inputs["question"]]
        return known | {"guess": known.get("answer", "?")} | spoiled

    with dspy.context(lm=scripted_lm(reply)):
        report = kit.evaluate(search.graph, search.metric, rows)
    assert (sum(row.score for row in report.rows), report.errors) == (right, 0)
