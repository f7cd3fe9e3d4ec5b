"""What a step stores, and how a retry goes on from it."""

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, interrupt

import kit
from tests.shapes import State, after_an_outage, chain


def retried(node):
    builder = StateGraph(State).add_node("only", node, retry_policy=RetryPolicy(0.01)).add_edge(START, "only")
    return builder.compile(kit.checkpointer("threads.db"))


def test_a_router_in_a_subgraph_is_asked_again(server, start):
    inner = StateGraph(State).add_node("first", lambda state: {"topic": "t"}).add_edge(START, "first")
    inner.add_node("second", lambda state: {"answer": "a"})
    inner.add_conditional_edges("first", after_an_outage(lambda state: "second"))
    assert server(start(retried(inner.compile()), {}).result()) == {"topic": "t", "answer": "a"}


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_an_answer_does_not_reach_the_next_question(server, start, in_subgraph):
    between = after_an_outage(lambda answer: answer)

    def ask(state):
        return {"answer": [between(interrupt("Draft?")), interrupt("Send?")]}

    run = start(retried(chain(ask) if in_subgraph else ask), {})
    for question, answer in (("Draft?", True), ("Send?", False)):
        [pause] = server(run.wait())
        assert pause.value == question
        server(run.answer(pause.id, answer))
    assert server(run.result()) == {"answer": [True, False]}


def test_a_subgraph_that_remembers_is_refused_even_if_found_only_at_run_time(server, start):
    agents = {"a": chain(("reply", lambda state: {"answer": "a"}), checkpointer=True)}
    run = start(retried(lambda state: agents.get("a").invoke(state)), {})
    with pytest.raises(kit.KitError, match="'only' has checkpointer=True"):
        server(run.result())
