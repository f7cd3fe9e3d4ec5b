"""The smallest graph: one DSPy module that answers a question, with or without a context.

START -> answer -> END
"""

from typing import TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

import kit


class State(TypedDict, total=False):
    context: str
    question: str
    answer: str | float


def build(module: dspy.Module) -> CompiledStateGraph:
    builder = StateGraph(State)
    builder.add_node("answer", kit.node(module, outputs=["answer"]))
    builder.add_edge(START, "answer")
    builder.add_edge("answer", END)
    return builder.compile()
