import asyncio
from typing import TypedDict

import dspy
import pytest
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, RetryPolicy, interrupt

import kit
from kit.context import RunningRow, using
from kit.models.budget import BudgetExceeded
from kit.runtime.spending import Spent, budget_spent, metered, over
from kit.testing import scripted_lm


class State(TypedDict, total=False):
    topic: str
    draft: str
    status: str
    spent: Spent


def redrafting(should_stop, **model):
    write = dspy.Predict("topic -> draft")
    write.set_lm(scripted_lm({"draft": "A draft."}, **model))
    builder = StateGraph(State).add_node("write", metered(kit.node(write))).add_edge(START, "write")
    builder.add_node("give_up", lambda state: {"status": "over budget"})
    return builder.add_conditional_edges("write", lambda state: "give_up" if should_stop(state) else "write").compile()


def test_a_budget_stops_a_live_run():
    with pytest.raises(BudgetExceeded), kit.Budget(calls=3) as budget:
        redrafting(lambda state: False).invoke({"topic": "x"})
    assert budget.spent.calls == 3


@pytest.mark.parametrize(
    ("caps", "reserve", "calls"), [({"calls": 3}, 0, 3), ({"calls": 3}, 1, 2), ({"tokens": 1}, 0, 1)]
)
def test_an_edge_reaches_a_designed_exit_first(caps, reserve, calls):
    with kit.Budget(**caps):
        state = asyncio.run(redrafting(lambda state: budget_spent(reserve=reserve)).ainvoke({"topic": "x"}))
    assert (state["status"], state["spent"]["calls"]) == ("over budget", calls)


def test_an_evaluations_budget_never_changes_a_rows_route():
    with kit.Budget(calls=0):
        assert budget_spent()
        with using(row=RunningRow()):
            assert not budget_spent()


def test_a_cap_in_the_state_counts_cached_replies_too():
    graph = redrafting(lambda state: over(state["spent"], dollars=0.5), cache=True, price=(1000, 1000))
    first, again = (graph.invoke({"topic": "x"})["spent"] for _ in range(2))
    assert first == again and first["calls"] > 1 and first["dollars"] >= 0.5


def test_a_cap_that_cannot_be_kept_is_refused():
    with pytest.raises(kit.KitError, match="cannot be kept"):
        over({"calls": 1, "dollars": None}, dollars=1)
    with pytest.raises(kit.KitError, match="not on cents"):
        over({}, cents=1)


@pytest.mark.parametrize("pauses", [False, True])
def test_calls_before_a_retry_or_a_pause_count(pauses):
    write, errors = dspy.Predict("topic -> draft"), [ConnectionError()] * 2
    write.set_lm(lm := scripted_lm({"draft": "A draft."}))

    def node(state):
        write(topic="x")
        if errors:
            raise errors.pop()
        return {"status": interrupt("Well?")} if pauses else {}

    retry, thread = RetryPolicy(initial_interval=0, jitter=False), {"configurable": {"thread_id": "t"}}
    builder = StateGraph(State).add_node("write", metered(node), retry_policy=retry).add_edge(START, "write")
    graph = builder.compile(checkpointer=kit.checkpointer() if pauses else None)
    state = graph.invoke({"topic": "x"}, thread)
    state = graph.invoke(Command(resume="yes"), thread) if pauses else state
    assert state["spent"]["calls"] == len(lm.prompts) >= 3


def test_a_metered_node_keeps_its_runtime_and_its_command():
    def route(state, runtime: Runtime):
        return Command(update={"topic": runtime.context["topic"]}, goto="finish")

    builder = StateGraph(State).add_node("route", metered(route)).add_node("finish", lambda state: {"status": "done"})
    state = builder.add_edge(START, "route").compile().invoke({}, context={"topic": "x"})
    assert (state["topic"], state["status"], state["spent"]["calls"]) == ("x", "done", 0)
