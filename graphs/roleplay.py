"""One agent knows the task and gives a single instruction a turn. The other sees only the chat, and solves it.

START -> brief -> instruct -> solve -> END  (on the done signal, or at the cap)
                     ^----------'
"""

from typing import Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

from kit.runtime.exits import guarded, proceed
from programs.roleplay import exchange, is_done, one_instruction


class State(TypedDict, total=False):
    task: str
    chat: list[str]
    turns: int
    instruction: str
    solution: str
    status: str


def build(
    instructor: dspy.Module, solver: dspy.Module, *, max_turns: int = 10, checkpointer: Any = None
) -> CompiledStateGraph:
    def brief(state: State) -> State:
        return {"chat": [], "turns": 0, "instruction": "", "solution": ""}

    def instruct(state: State) -> State:
        instruction = one_instruction(instructor(task=state["task"], chat=state["chat"]).instruction)
        if is_done(instruction):
            return {"status": "done" if state["turns"] else "nothing done"}
        return {"instruction": instruction} if state["turns"] < max_turns else {"status": "turn cap"}

    def solve(state: State) -> State:
        solution = solver(chat=state["chat"], instruction=state["instruction"]).solution
        chat = [*state["chat"], *exchange(state["instruction"], solution)]
        return {"solution": solution, "chat": chat, "turns": state["turns"] + 1}

    builder = StateGraph(State).add_node(brief)
    builder.add_node("instruct", guarded(instruct)).add_node("solve", guarded(solve))
    builder.add_edge(START, "brief").add_edge("brief", "instruct")
    builder.add_conditional_edges("instruct", proceed, {"next": "solve", "exit": END})
    builder.add_conditional_edges("solve", proceed, {"next": "instruct", "exit": END})
    return builder.compile(checkpointer=checkpointer)
