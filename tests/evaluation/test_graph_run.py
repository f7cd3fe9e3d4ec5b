import copy
import operator
import pickle
import random
import sqlite3
import time
from typing import Annotated, TypedDict

import dspy
import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite import SqliteStore
from langgraph.types import CachePolicy, RetryPolicy, Send, interrupt

import kit
from kit.bridge.outcome import outcome_of
from kit.private.dspy.providers import IS_3_4
from kit.testing import scripted_lm
from tests.shapes import State, chain, exact, rows, two_steps

QA = dspy.Predict("question -> answer")


def traced(program, **inputs):
    with dspy.context(trace=[]):
        program(**inputs)
        return [given for _, given, _ in dspy.settings.trace]


def test_checkpoints_and_store_are_read_but_never_written(lm):
    db = sqlite3.connect("user.db", check_same_thread=False, isolation_level=None)
    saver, store = SqliteSaver(db), SqliteStore(db)
    saver.setup(), store.setup()
    store.put(("notes",), "old", {"text": "kept"})
    store.put(("notes",), "doomed", {"text": "gone"})
    helper = chain(("inner", lambda state: {}), checkpointer=saver)

    def remember(state, runtime):
        runtime.store.put(("notes",), state["question"], {"text": "new"})
        store.put(("notes",), "direct", {"text": "by closure"})
        runtime.store.delete(("notes",), "doomed")
        helper.invoke(state, {"configurable": {"thread_id": "its own"}})
        return {"answer": ",".join(sorted(item.key for item in runtime.store.search(("notes",))))}

    before = list(db.iterdump())
    report = kit.evaluate(chain(remember, checkpointer=saver, store=store), exact, rows(2))
    assert [row.prediction.answer for row in report.rows] == ["direct,old,word0", "direct,old,word1"]
    assert list(db.iterdump()) == before
    store.put(("notes",), "later", {})
    assert store.get(("notes",), "later")


def test_node_caching_is_off(lm):
    builder = StateGraph(State).add_node("n", kit.node(QA), cache_policy=CachePolicy()).add_edge(START, "n")
    graph = builder.compile(cache=InMemoryCache(), store=InMemoryStore())
    graph.invoke({"question": "q"})
    program = kit.GraphProgram(graph)
    program(question="q"), program(question="q")
    assert len(lm.prompts) == 3


def test_a_runaway_loop_meets_the_step_cap():
    graph = StateGraph(State).add_node("n", lambda state: {}).add_edge(START, "n").add_edge("n", "n").compile()
    with pytest.raises(GraphRecursionError, match="cap of 7 steps"):
        kit.GraphProgram(graph, max_steps=7)(question="q")


def test_an_unknown_input_is_refused_and_inputs_are_not_changed():
    with pytest.raises(kit.KitError, match=r"no input named 'text'.*question"):
        kit.evaluate(two_steps(), exact, [dspy.Example(text="a").with_inputs("text")])
    given = ["a"]
    kit.GraphProgram(chain(("n", lambda state: state["question"].append("b"))))(question=given)
    assert given == ["a"]


def approving(state):
    draft = QA(question=state["question"]).answer
    return {"answer": draft + interrupt({"draft": draft}) + interrupt("again")}


@pytest.mark.parametrize("graph", [chain(approving), chain(("outer", chain(approving)), checkpointer=InMemorySaver())])
def test_a_pause_is_answered_and_only_the_last_attempt_counts(graph, lm):
    requests = []
    program = kit.GraphProgram(graph, on_interrupt=lambda request: requests.append(request) or "!").discover(rows(1))
    assert requests == [{"draft": "WORD0"}, "again"]
    assert program(question="q").answer == "q!!"
    assert traced(program, question="q") == [{"question": "q"}]


def test_an_unanswered_pause_is_never_a_finished_run(lm):
    for graph in (chain(("n", kit.node(QA)), approving), chain(("n", kit.node(QA)), interrupt_after=["n"])):
        report = kit.evaluate(graph, lambda example, prediction: True, rows(2))
        assert (report.score, report.errors) == (0, 2) and "on_interrupt" in report.rows[0].error
        assert kit.evaluate(graph, lambda example, prediction: True, rows(2), on_interrupt=lambda r: "").score == 1


def test_parallel_pauses_each_get_their_own_answer():
    builder = StateGraph(State).add_edge(START, "a").add_edge(START, "b")
    builder.add_node("a", lambda state: {"topic": interrupt("a")}).add_node(
        "b", lambda state: {"answer": interrupt("b")}
    )
    assert kit.GraphProgram(builder.compile(), on_interrupt=str.upper)().toDict() == {"topic": "A", "answer": "B"}


def test_a_retried_attempt_and_a_losing_sample_do_not_count(lm):
    attempts = iter(range(100))

    def flaky(state):
        attempt = next(attempts)
        QA(question=f"attempt {attempt % 2}")
        if attempt % 2 == 0:
            raise ConnectionError

    retry = RetryPolicy(initial_interval=0, jitter=False)
    graph = StateGraph(State).add_node(flaky, retry_policy=retry).add_edge(START, "flaky").compile()
    assert traced(kit.GraphProgram(graph).discover(rows(1)), question="q") == [{"question": "attempt 1"}]

    best = dspy.BestOfN(QA, N=3, reward_fn=lambda inputs, prediction: float(prediction.answer), threshold=9)
    with dspy.context(lm=scripted_lm([{"answer": "1"}, {"answer": "5"}, {"answer": "2"}])):
        outcome = outcome_of(kit.GraphProgram(chain(("n", kit.node(best))))(question="q"))
    assert [call.outputs.answer for call in outcome.calls] == ["5"]


def test_the_order_of_parallel_calls_does_not_depend_on_timing(lm):
    class Fan(TypedDict):
        question: str
        answers: Annotated[list, operator.add]

    class Slow(dspy.Module):
        def forward(self, question):
            time.sleep(random.random() / 200)
            return QA(question=question)

    def branch(state):
        items = [dspy.Example(question=f"{state['question']}.{n}").with_inputs("question") for n in range(2)]
        Slow().batch(items, disable_progress_bar=True)

    builder = StateGraph(Fan).add_node("n", chain(branch))
    builder.add_conditional_edges(START, lambda state: [Send("n", {"question": str(n)}) for n in range(12)])
    builder.nodes["n"].runnable.output_channels = []
    program = kit.GraphProgram(builder.compile()).discover(rows(1))
    for _ in range(3):
        assert traced(program, question="q") == [{"question": f"{n}.{m}"} for n in range(12) for m in range(2)]


@pytest.mark.skipif(IS_3_4, reason="DSPy 3.4's bootstrap pickles the calls of a loop, and fails on tools.")
def test_react_turns_do_not_hold_their_own_future():
    def lookup(word: str) -> str:
        """Look a word up."""
        return word.upper()

    turns = [
        {"tool_calls": [{"name": "lookup", "args": {"word": "w"}}]},
        {"tool_calls": [{"name": "submit", "args": {"answer": "W"}}]},
    ]
    graph = chain(("n", kit.node(dspy.ReAct("question -> answer", [lookup]))))
    with dspy.context(lm=(model := scripted_lm(turns))):
        program = kit.GraphProgram(graph, real_tools=["lookup"]).discover(rows(1))
        assert [len(turn["history"].messages) for turn in traced(program, question="q")] == [0, 1]
        tuned = dspy.BootstrapFewShot(max_labeled_demos=0).compile(program, trainset=rows(4))
        tuned.save("p.json")
        tuned(question="q"), kit.load("p.json", graph).graph.invoke({"question": "q"})
    assert len(model.prompts[-2].messages) > len(model.prompts[0].messages)
    assert model.prompts[-2].messages == model.prompts[-4].messages


def test_a_prediction_can_be_copied_and_pickled_without_its_graph(lm):
    prediction = kit.GraphProgram(two_steps(), context=sqlite3.connect(":memory:"))(question="q")
    assert copy.deepcopy(prediction) == pickle.loads(pickle.dumps(prediction)) == prediction
