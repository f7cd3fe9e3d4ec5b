"""The graph whose finished run on Temporal is stored in workflow-1.json.gz, and the values in payloads-1.json."""

import datetime
import operator
from typing import Annotated, Any, TypedDict

import dspy
from langchain_core.messages import AIMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt

import kit

VALUES = [
    {"b": [1, None], "a": {"z": 0.5, "y": "é"}},
    dspy.Prediction(answer=("a", {2}), when=datetime.date(2027, 1, 4)),
    [AIMessage("Hello.", id="1"), Send("node", {"bytes": b"\x00"})],
    "long " * 10_000,
]


class State(TypedDict, total=False):
    messages: kit.Messages
    draft: Any
    sizes: Annotated[list, operator.add]


def build(path):
    def review(state):
        return {"messages": [("user", interrupt("Send it?"))]}

    builder = StateGraph(State).add_node("measure", lambda draft: {"sizes": [len(draft)]}).add_node(review)
    builder.add_conditional_edges(START, lambda state: [Send("measure", state["draft"]), Send("measure", "short")])
    return builder.add_edge("measure", "review").compile(checkpointer=kit.checkpointer(path))
