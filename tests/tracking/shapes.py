"""Small graphs, and a trace's shape as text."""

import operator
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph


class State(TypedDict, total=False):
    question: str
    answer: str
    notes: Annotated[list, operator.add]


def line(checkpointer=None, **nodes):
    builder = StateGraph(State).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes))).compile(checkpointer=checkpointer)


def shape(trace, parent=None):
    """Such as `graph(a(Predict) b)`, with siblings sorted by name."""
    children = [(span.name, shape(trace, span.span_id)) for span in trace.data.spans if span.parent_id == parent]
    return " ".join(f"{name}({inside})" if inside else name for name, inside in sorted(children))


def span(trace, name):
    [found] = [each for each in trace.data.spans if each.name == name]
    return found
