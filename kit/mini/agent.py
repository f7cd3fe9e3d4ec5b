"""Mini LangGraph, 3 of 3: an agent is two nodes in a loop.

START -> model -> END
          ^  |
          tools

The same loop without a graph is in harness.py. As a graph it gains checkpoints, and its tools may call `interrupt`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Annotated, TypedDict

from kit.mini.checkpoints import SqliteSaver
from kit.mini.graph import END, START, CompiledGraph, StateGraph
from kit.mini.harness import Model, run_tool
from kit.mini.histories import Message


class State(TypedDict):
    messages: Annotated[list[Message], operator.add]


def create_agent(model: Model, tools: Sequence[Callable], checkpointer: SqliteSaver | None = None) -> CompiledGraph:
    def call_tools(state: State) -> State:
        return {"messages": [run_tool(tools, call) for call in state["messages"][-1]["tool_calls"]]}

    def next_step(state: State) -> str:
        return "tools" if state["messages"][-1].get("tool_calls") else END

    builder = StateGraph(State)
    builder.add_node("model", lambda state: {"messages": [model(state["messages"], tools)]})
    builder.add_node("tools", call_tools)
    builder.add_edge(START, "model")
    builder.add_conditional_edges("model", next_step, ["tools", END])
    builder.add_edge("tools", "model")
    return builder.compile(checkpointer)
