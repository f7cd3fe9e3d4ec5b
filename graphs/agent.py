"""The loop at the heart of most agents: a model picks tools until it submits an answer, or is stopped.

START -> begin -> model -> tools -> END
                    ^--------'
"""

from collections.abc import Sequence
from typing import Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

from kit.runtime.exits import RUNNING, guarded, proceed
from kit.runtime.spending import budget_spent
from kit.runtime.stuck import stuck
from kit.runtime.tools import Tool, run_tools
from programs.agent import actor, submit, transcript


class State(TypedDict, total=False):
    request: str
    earlier: list[dict[str, Any]]  # Steps taken for this request before the run began, as by a planner's last plan.
    calls: dspy.ToolCalls
    steps: list[dict[str, Any]]
    turns: int
    answer: str
    status: str


def _failed(step: dict[str, Any]) -> bool:
    return isinstance(step["result"], dict) and "error" in step["result"]


def build(tools: Sequence[Tool], *, max_turns: int = 6, checkpointer: Any = None) -> CompiledStateGraph:
    offered = [*tools, submit]
    act = actor(offered)
    effects = {tool.name for tool in tools if tool.spec.once}

    def model(state: State) -> State:
        calls = act(request=state["request"], steps=transcript(state["steps"])).calls
        return {"calls": calls, "turns": state["turns"] + 1}

    def use_tools(state: State) -> State:
        # A model that asks for an effect again gets the first result.
        before = [*state.get("earlier", ()), *state["steps"]]
        done = [step for step in before if step["tool"] in effects and not _failed(step)]
        taken: list[Any] = []
        for call in dspy.ToolCalls.model_validate(state["calls"]).tool_calls:
            same = [step for step in done if (step["tool"], step["args"]) == (call.name, call.args)]
            taken += same[:1] or run_tools(offered, [{"name": call.name, "args": call.args}])
        steps = state["steps"] + taken
        for step in taken:
            if step["tool"] == "submit" and isinstance(step["result"], str):  # A refused call's result is a dict.
                return {"steps": steps, "answer": step["result"], "status": "done"}
        stops = {
            "no tool called": not taken,
            "stuck": stuck(steps),
            "out of turns": state["turns"] >= max_turns,
            "over budget": budget_spent(),
        }
        return {"steps": steps, "status": next((reason for reason, met in stops.items() if met), RUNNING)}

    builder = StateGraph(State).add_node("begin", lambda state: {"steps": [], "turns": 0, "answer": ""})
    builder.add_node("model", guarded(model)).add_node("tools", use_tools)
    builder.add_edge(START, "begin").add_edge("begin", "model")
    builder.add_conditional_edges("model", proceed, {"next": "tools", "exit": END})
    builder.add_conditional_edges("tools", proceed, {"next": "model", "exit": END})
    return builder.compile(checkpointer=checkpointer)
