"""ReWOO: plan once with placeholders, run independent steps in parallel with no model, then solve. Two model calls.

START -> begin -> plan -> schedule -> solve -> END
                           ^    |
                           '- work (once a ready step)
"""

import operator
from typing import Annotated, Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Overwrite, Send

from kit.runtime.exits import guarded, proceed
from kit.runtime.tools import Tool
from programs.rewoo import MAX_STEPS, PlanCalculations, SolveFromEvidence, evidence, ready


class State(TypedDict, total=False):
    question: str
    calculations: list[str]
    results: Annotated[dict[str, str | None], operator.or_]  # By placeholder; None for a step that failed.
    answer: float | None
    status: str


def build(tool: Tool, *, checkpointer: Any = None) -> CompiledStateGraph:
    planner, solver = dspy.Predict(PlanCalculations), dspy.Predict(SolveFromEvidence)

    def plan(state: State) -> State:
        return {"calculations": planner(question=state["question"]).calculations[:MAX_STEPS]}

    def dispatch(state: State) -> list[Send] | str:
        return [Send("work", step) for step in ready(state["calculations"], state["results"]).items()] or "solve"

    def work(state: Any) -> State:
        placeholder, text = state  # A Send gives this node one step in place of the whole state.
        return {"results": {placeholder: tool(text) or None}}

    def solve(state: State) -> State:
        if not (lines := evidence(state["calculations"], state["results"])):
            return {"status": "no evidence"}
        answer = solver(question=state["question"], evidence="\n".join(lines)).answer
        return {"answer": answer, "status": "solved" if len(lines) == len(state["calculations"]) else "partly solved"}

    builder = StateGraph(State).add_node("begin", lambda state: {"results": Overwrite({}), "answer": None})
    builder.add_node("plan", guarded(plan)).add_node("schedule", lambda state: None)
    builder.add_node(work).add_node("solve", guarded(solve))
    builder.add_edge(START, "begin").add_edge("begin", "plan")
    builder.add_conditional_edges("plan", proceed, {"next": "schedule", "exit": END})
    builder.add_conditional_edges("schedule", dispatch, ["work", "solve"])
    return builder.add_edge("work", "schedule").add_edge("solve", END).compile(checkpointer=checkpointer)
