"""Plan, carry out each step with a bounded tool loop, review, and replan with the review in hand.

START -> begin -> plan -> execute (once a step) -> review -> finalize -> END
                   ^---------------------------------'
"""

from collections.abc import Sequence
from typing import Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

from graphs import agent
from kit.runtime.exits import RUNNING, guarded, proceed
from kit.runtime.tools import Tool
from programs.agent import transcript
from programs.planner import MAX_STEPS, Finalize, Plan, ReviewResults

MAX_REPLANS = 2


class State(TypedDict, total=False):
    question: str
    plan: list[str]
    plans: int
    results: list[str]
    steps: list[dict[str, Any]]  # Every tool call so far.
    earlier: list[dict[str, Any]]  # Those of earlier plans, whose effects a new plan must not repeat.
    complete: bool
    review: str
    answer: float | None
    status: str


def build(tools: Sequence[Tool], *, turns_a_step: int = 3, checkpointer: Any = None) -> CompiledStateGraph:
    planner, reviewer, finalizer = map(dspy.Predict, (Plan, ReviewResults, Finalize))
    worker = agent.build(tools, max_turns=turns_a_step)  # A subgraph, so that each of its turns is checkpointed.

    def plan(state: State) -> State:
        steps = planner(question=state["question"], review=state["review"]).plan[:MAX_STEPS]
        status = RUNNING if steps else "no plan"
        return {
            "plan": steps,
            "plans": state["plans"] + 1,
            "results": [],
            "earlier": state.get("steps", []),
            "status": status,
        }

    def execute(state: State) -> State:
        step = state["plan"][len(state["results"])]
        done = worker.invoke({"request": "\n".join([*state["results"], step]), "earlier": state.get("earlier", [])})
        result = done["answer"] if done["status"] == "done" else f"{done['status']}; {transcript(done['steps'][-1:])}"
        return {
            "results": [*state["results"], f"{step} Result: {result}"],
            "steps": state.get("steps", []) + done["steps"],
        }

    def review(state: State) -> State:
        verdict = reviewer(question=state["question"], results=state["results"])
        return {"complete": verdict.complete, "review": " ".join([*state["results"], verdict.missing])}

    def finalize(state: State) -> State:
        answer = finalizer(question=state["question"], results=state["results"]).answer
        return {"answer": answer, "status": "done" if state["complete"] else "out of plans"}

    def after_step(state: State) -> str:
        return "execute" if len(state["results"]) < len(state["plan"]) else "review"

    def after_review(state: State) -> str:
        if state["status"] != RUNNING:
            return END
        return "finalize" if state["complete"] or state["plans"] > MAX_REPLANS else "plan"

    builder = StateGraph(State)
    builder.add_node("begin", lambda state: {"plans": 0, "review": "none", "answer": None, "steps": []})
    builder.add_node("plan", guarded(plan)).add_node(execute)
    builder.add_node("review", guarded(review)).add_node("finalize", guarded(finalize))
    builder.add_edge(START, "begin").add_edge("begin", "plan").add_edge("finalize", END)
    builder.add_conditional_edges("plan", proceed, {"next": "execute", "exit": END})
    builder.add_conditional_edges("execute", after_step, ["execute", "review"])
    builder.add_conditional_edges("review", after_review, ["plan", "finalize", END])
    return builder.compile(checkpointer=checkpointer)
