"""Reflexion: act, check the attempt in code, write down a lesson, and try again with all the lessons.

START -> begin -> act -> check -> END
                   ^       |
                   '--- reflect
"""

from typing import Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

from kit.runtime.exits import RUNNING, guarded, proceed
from programs.reflexion import Attempt, Reflect, check


class State(TypedDict, total=False):
    question: str
    expression: str
    fault: str | None
    lessons: list[str]
    answer: str | None
    status: str


def build(*, max_attempts: int = 3, checkpointer: Any = None) -> CompiledStateGraph:
    actor, reflector = dspy.Predict(Attempt), dspy.Predict(Reflect)

    def act(state: State) -> State:
        lessons = "\n".join(state["lessons"]) or "none"
        return {"expression": actor(question=state["question"], lessons=lessons).expression}

    def check_attempt(state: State) -> State:
        answer, fault = check(state["question"], state["expression"])
        may_retry = len(state["lessons"]) + 1 < max_attempts
        status = "passed the check" if fault is None else RUNNING if may_retry else "out of attempts"
        return {"answer": answer, "fault": fault, "status": status}

    def reflect(state: State) -> State:
        lesson = reflector(question=state["question"], attempt=state["expression"], fault=state["fault"]).lesson
        return {"lessons": [*state["lessons"], lesson]}

    builder = StateGraph(State).add_node("begin", lambda state: {"lessons": [], "answer": None})
    builder.add_node("act", guarded(act)).add_node("check", check_attempt).add_node("reflect", guarded(reflect))
    builder.add_edge(START, "begin").add_edge("begin", "act")
    builder.add_conditional_edges("act", proceed, {"next": "check", "exit": END})
    builder.add_conditional_edges("check", proceed, {"next": "reflect", "exit": END})
    builder.add_conditional_edges("reflect", proceed, {"next": "act", "exit": END})
    return builder.compile(checkpointer=checkpointer)
