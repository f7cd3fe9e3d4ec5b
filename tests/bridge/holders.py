"""A graph for each place that a predictor may be kept, and for each way that two may tie in one node."""

import asyncio
import functools
import operator
import sqlite3
import threading
from dataclasses import dataclass
from typing import Annotated, TypedDict

import dspy
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from pydantic import BaseModel

import kit
from tests.shapes import State, chain, rows

QA = "question -> answer"
GLOBAL = dspy.Predict(QA)


def ask(predictor, state):
    return {"answer": predictor(question=state["question"]).answer}


def in_a_global():
    return chain(("n", lambda state: ask(GLOBAL, state)))


def in_a_closure():
    predictor = dspy.ChainOfThought(QA)
    return chain(("n", lambda state: ask(predictor, state)))


def beside_a_connection():
    class Agent:
        def __init__(self):
            self.db, self.lock, self.qa = sqlite3.connect(":memory:"), threading.Lock(), dspy.Predict(QA)

        def answer(self, state):
            return ask(self.qa, state)

    return chain(Agent().answer)


def in_nested_containers():
    registry = {"en": [(dspy.Predict(QA),)]}
    return chain(("n", lambda state: ask(registry["en"][0][0], state)))


def in_the_run_config():
    def answer(state, config):
        return ask(config["configurable"]["qa"], state)

    return chain(answer).with_config(configurable={"qa": dspy.Predict(QA)})


def built_on_each_call():
    return chain(("n", lambda state: ask(dspy.Predict(QA), state)))


def built_lazily():
    get = functools.cache(lambda: dspy.Predict(QA))
    return chain(("n", lambda state: ask(get(), state)))


def already_compiled():
    module = dspy.BootstrapFewShot(max_labeled_demos=0).compile(dspy.ChainOfThought(QA), trainset=rows(1, 50))
    return chain(("n", lambda state: ask(module, state)))


def inside_best_of_n():
    module = dspy.BestOfN(dspy.Predict(QA), N=2, reward_fn=lambda inputs, prediction: 0.0, threshold=1)
    return chain(("n", lambda state: ask(module, state)))


def under_its_own_adapter():
    def answer(state):
        with dspy.context(adapter=dspy.JSONAdapter()):
            return ask(GLOBAL, state)

    return chain(answer)


def in_an_async_node():
    async def answer(state):
        return {"answer": (await GLOBAL.acall(question=state["question"])).answer}

    return chain(answer)


def in_a_router():
    builder = StateGraph(State).add_node("n", lambda state: {}).add_edge(START, "n")
    return builder.add_conditional_edges("n", lambda state: ask(GLOBAL, state) and END).compile()


def in_an_async_router_at_the_start():
    async def route(state):
        await GLOBAL.acall(question=state["question"])
        return "n"

    return StateGraph(State).add_node("n", lambda state: {}).add_conditional_edges(START, route).compile()


def in_a_subgraph():
    return chain(("outer", chain(("middle", in_a_closure()))))


def in_a_subgraph_called_twice():
    inner = in_a_closure()
    return chain(("outer", lambda state: inner.invoke(state) and inner.invoke(state)))


def in_a_fan_out():
    class Fan(TypedDict):
        question: str
        answers: Annotated[list, operator.add]

    builder = StateGraph(Fan).add_node("n", lambda state: {"answers": [ask(GLOBAL, state)]})
    return builder.add_conditional_edges(START, lambda state: [Send("n", state)] * 3).compile()


def in_a_batch():
    return chain(("n", lambda state: {"answer": GLOBAL.batch(rows(2))[0].answer}))


def with_pydantic_state():
    class Model(BaseModel):
        question: str
        answer: str = ""

    return chain(("n", kit.node(dspy.Predict(QA))), state=Model)


def with_dataclass_state():
    @dataclass
    class Data:
        question: str
        answer: str = ""

    return chain(("n", kit.node(dspy.Predict(QA))), state=Data)


def in_the_functional_api():
    step = task(lambda state: ask(GLOBAL, state), name="step")

    @entrypoint()
    def workflow(state):
        return step(state).result()

    return workflow


HOLDERS = [
    *(in_a_global, in_a_closure, beside_a_connection, in_nested_containers, in_the_run_config, built_on_each_call),
    *(built_lazily, already_compiled, inside_best_of_n, under_its_own_adapter, in_an_async_node, in_a_router),
    *(in_an_async_router_at_the_start, in_a_subgraph, in_a_subgraph_called_twice, in_a_fan_out, in_a_batch),
    *(with_pydantic_state, with_dataclass_state, in_the_functional_api),
]


def a_list_in_the_node():
    hops = [dspy.Predict(QA), dspy.Predict(QA)]
    return chain(("n", lambda state: [ask(hop, state) for hop in hops][-1]))


def a_list_in_a_module():
    class Hops(dspy.Module):
        def __init__(self):
            self.hops = [dspy.ChainOfThought(QA), dspy.ChainOfThought(QA)]

        def forward(self, question):
            return [hop(question=question) for hop in self.hops][-1]

    return chain(("n", lambda state: ask(Hops(), state)))


def one_for_each_turn_of_a_loop():
    hops = [dspy.Predict(QA), dspy.Predict(QA)]
    builder = StateGraph(State).add_edge(START, "n")
    builder.add_node("n", lambda state: ask(hops["answer" in state], state) | {"topic": state.get("topic", "") + "."})
    return builder.add_conditional_edges("n", lambda state: END if state["topic"] == ".." else "n").compile()


def two_built_on_each_call():
    def answer(state):
        ask(dspy.Predict(QA), state)
        return ask(dspy.Predict(QA), state)

    return chain(answer)


def two_gathered():
    one, other = dspy.Predict(QA), dspy.Predict(QA)

    async def answer(state):
        await asyncio.gather(one.acall(question="a"))
        await asyncio.gather(other.acall(question="b"))

    return chain(answer)


def two_batches():
    one, other = dspy.Predict(QA), dspy.Predict(QA)
    return chain(("n", lambda state: one.batch(rows(1)) and other.batch(rows(1, 1)) and {}))


TIES = [
    a_list_in_the_node,
    a_list_in_a_module,
    one_for_each_turn_of_a_loop,
    two_built_on_each_call,
    two_gathered,
    two_batches,
]
