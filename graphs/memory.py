"""A game character who remembers where things are, across threads. One run is one line that a player says.

START -> check_line -> understand -> remember | recall | forget | shrug -> END

`speaker`, `today` and `private` come from the game, never from the model. Run `programs.claims.consolidate(store)`
in the background now and then.
"""

from typing import Any

from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.store.base import BaseStore

import kit
from graphs.store import FileStore
from kit.runtime.exits import RUNNING, guarded
from programs.claims import Memory
from programs.memory import Line, Listener, check_line, recollection


class State(Line, total=False):
    intent: str
    thing: str
    place: str
    day: int
    places: list[str]
    reply: str
    status: str


def remember(state: State, store: BaseStore) -> dict[str, Any]:
    memory = Memory(store, state["speaker"])
    memory.remember(state["thing"], state["place"], state["day"], state["today"], private=state.get("private", False))
    return {"places": [], "reply": "I will remember that.", "status": "remembered"}


def recall(state: State, store: BaseStore) -> dict[str, Any]:
    return recollection(state["thing"], Memory(store, state["speaker"]).where(state["thing"], state["day"]))


def forget(state: State, store: BaseStore) -> dict[str, Any]:
    Memory(store, state["speaker"]).forget(state["thing"])
    return {"places": [], "reply": f"I have forgotten what you said about the {state['thing']}.", "status": "forgotten"}


def shrug(state: State) -> dict[str, Any]:
    status = "not understood" if state["status"] == RUNNING else state["status"]
    return {"places": [], "reply": "I did not follow that.", "status": status}


def build(store: BaseStore | None = None, checkpointer: Any = None) -> CompiledStateGraph:
    builder = StateGraph(State).add_node(check_line).add_node("understand", guarded(kit.node(Listener())))
    builder.add_node(remember).add_node(recall).add_node(forget).add_node(shrug)
    builder.add_edge(START, "check_line").add_edge("check_line", "understand")
    builder.add_conditional_edges(
        "understand",
        lambda state: state["intent"] if state["status"] == RUNNING else "unclear",
        {"tell": "remember", "ask": "recall", "forget": "forget", "unclear": "shrug"},
    )
    for node in ("remember", "recall", "forget", "shrug"):
        builder.add_edge(node, END)
    return builder.compile(store=store, checkpointer=checkpointer)


graph = build(FileStore(".kit/memory.db"))
