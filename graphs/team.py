"""A group chat in which a product manager, an engineer, a reviewer and a person speak in turn.

START -> open_chat -> product_manager -> engineer -> reviewer -> person -> END  (on the stop word)
                             ^               ^-----------'          |       (rejected work goes back)
                             '--------------------------------------'       (feedback starts another round)
"""

from collections.abc import Callable
from typing import Any, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import interrupt

from kit.runtime.exits import RUNNING, guarded, proceed
from programs import team
from programs.team import STOP_WORD, is_stop_word, said, unfenced


class State(TypedDict, total=False):
    request: str
    chat: list[str]
    turns: int
    code: str
    approved: bool
    status: str


def build(*, max_turns: int = 9, checkpointer: Any = None) -> CompiledStateGraph:
    """`max_turns` caps what the models say. Approved work always reaches the person."""
    specify, implement, review = team.product_manager(), team.engineer(), team.reviewer()

    def open_chat(state: State) -> State:
        return {"chat": [said("Person", state["request"])], "turns": 0, "code": "", "approved": False}

    def turn(state: State, speaker: str, text: str) -> State:
        return {"chat": [*state["chat"], said(speaker, text)], "turns": state["turns"] + 1}

    def product_manager(state: State) -> State:
        return turn(state, "Product manager", specify(chat=state["chat"]).spec)

    def engineer(state: State) -> State:
        code = unfenced(implement(chat=state["chat"]).code)
        return {**turn(state, "Engineer", code), "code": code, "approved": False}

    def reviewer(state: State) -> State:
        verdict = review(chat=state["chat"])
        text = f"{'Approved' if verdict.approved else 'Rejected'}. {verdict.comment}"
        return {**turn(state, "Reviewer", text), "approved": verdict.approved}

    def person(state: State) -> State:
        answer = interrupt({"code": state["code"], "question": f"Say {STOP_WORD} to accept this, or what to change."})
        text = STOP_WORD if answer is True else str(answer or "That is not what I need.")
        return {"chat": [*state["chat"], said("Person", text)], "status": "accepted" if is_stop_word(text) else RUNNING}

    def capped(member: Callable[[State], State]) -> Any:
        return guarded(lambda state: member(state) if state["turns"] < max_turns else {"status": "turn cap"})

    def after_review(state: State) -> str:
        return "exit" if state["status"] != RUNNING else "approved" if state["approved"] else "rejected"

    builder = StateGraph(State).add_node(open_chat).add_node(person)
    for member in (product_manager, engineer, reviewer):
        builder.add_node(member.__name__, capped(member))
    builder.add_edge(START, "open_chat").add_edge("open_chat", "product_manager")
    builder.add_conditional_edges("product_manager", proceed, {"next": "engineer", "exit": END})
    builder.add_conditional_edges("engineer", proceed, {"next": "reviewer", "exit": END})
    builder.add_conditional_edges("reviewer", after_review, {"approved": "person", "rejected": "engineer", "exit": END})
    builder.add_conditional_edges("person", proceed, {"next": "product_manager", "exit": END})
    return builder.compile(checkpointer=checkpointer)
