"""Serve a saved program with nothing but DSPy and LangGraph, and print the modules that this imported."""

import sys
from typing import TypedDict

import dspy
from dspy.utils import DummyLM
from langgraph.graph import START, StateGraph

import kit

pick, respond = dspy.Predict("question -> topic"), dspy.Predict("topic -> answer")


class State(TypedDict, total=False):
    question: str
    topic: str
    answer: str


def first(state):
    return pick(question=state["question"]).toDict()


def second(state):
    return respond(topic=state["topic"]).toDict()


graph = StateGraph(State).add_sequence([first, second]).add_edge(START, "first").compile()
dspy.configure(lm=(lm := DummyLM([{"topic": "t"}, {"answer": "a"}])), adapter=dspy.ChatAdapter())
assert kit.load(sys.argv[1], graph).graph.invoke({"question": "q"})["answer"] == "a"
assert len(lm.history[-1]["messages"]) == 4, "The tuned demo was not sent."
print(*sys.modules)
