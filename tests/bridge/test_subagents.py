"""However a node calls another graph, that graph's predictors have their own names and every call of theirs counts."""

import asyncio
import time
import uuid

import dspy
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.types import interrupt

import kit
from tests.shapes import chain, mark, rows


def new_thread():
    return {"configurable": {"thread_id": uuid.uuid4().hex}}


def agent(role, checkpointer=None):
    predictor = dspy.Predict(dspy.Signature("question -> answer", f"Be the {role}."))
    model = ("model", lambda state: {"answer": predictor(question=state["question"]).answer})
    return chain(model, checkpointer=checkpointer)


def on_its_own_thread(graph):
    return lambda state: graph.invoke(state, new_thread())


def in_a_task(graph):
    return lambda state: task(name="job")(lambda: graph.invoke(state))().result()


def awaited_on_its_own_thread(graph):
    return lambda state: asyncio.run(graph.ainvoke(state, new_thread()))


CALLS = {
    "as a node": ("model", agent),
    "remembering": ("model", lambda role: agent(role, True)),
    "on its own thread": ("model", lambda role: on_its_own_thread(agent(role, InMemorySaver()))),
    "awaited on its own thread": ("model", lambda role: awaited_on_its_own_thread(agent(role))),
    "in a task": ("job/model", lambda role: in_a_task(agent(role))),
    "remembering in a task": ("job/model", lambda role: in_a_task(agent(role, True))),
    "remembering on another thread": (
        "inner/model",
        lambda role: on_its_own_thread(chain(("inner", agent(role, True)), checkpointer=InMemorySaver())),
    ),
}


def instructions_sent(lm, graph):
    lm.prompts.clear()
    graph.invoke({"question": "q"}, new_thread())
    return [prompt.instructions for prompt in lm.prompts]


def trace_of(program):
    with dspy.context(trace=[]):
        program(question="q")
        return dspy.settings.trace


@pytest.mark.parametrize("call", CALLS)
def test_two_agents_with_the_same_nodes_are_tuned_apart(lm, call):
    path, node = CALLS[call]

    def team(**options):
        return chain(("writer", node("writer")), ("critic", node("critic")), **options)

    program = mark(kit.GraphProgram(team()).discover(rows(3)))
    names = [f"{role}/{path}:question->answer" for role in ("writer", "critic")]
    assert [name for name, _ in program.named_predictors()] == names
    assert [predictor for predictor, _, _ in trace_of(program)] == program.predictors()
    program.save("p.json")
    hosts = [
        chain(("team", host), checkpointer=InMemorySaver())
        for host in (program.graph, on_its_own_thread(program.graph))
    ]
    for graph in (kit.load("p.json", team(checkpointer=InMemorySaver())).graph, *hosts):
        assert instructions_sent(lm, graph) == ["tuned0", "tuned1"]


def test_each_call_on_a_thread_of_its_own_counts_once_across_a_pause(lm):
    ask = on_its_own_thread(agent("writer"))

    def consult(state):
        answers = [ask({"question": question})["answer"] for question in "ab"]
        return {"answer": interrupt(answers)}

    program = kit.GraphProgram(chain(consult), on_interrupt=lambda request: "fine").discover(rows(1))
    assert [inputs["question"] for _, inputs, _ in trace_of(program)] == ["a", "b"]


def test_parallel_tasks_all_count_in_the_order_that_they_were_called(lm):
    writer = agent("writer")

    @task
    def job(delay):
        time.sleep(delay)
        return writer.invoke({"question": str(delay)})["answer"]

    @entrypoint()
    def graph(inputs):
        return {"answer": [future.result() for future in [job(delay) for delay in (0.04, 0.02, 0)]]}

    program = kit.GraphProgram(graph).discover(rows(1))
    assert [inputs["question"] for _, inputs, _ in trace_of(program)] == ["0.04", "0.02", "0"]
