"""Answer each question of a conversation from sources that are searched in parallel, or say that search failed.

START -> listen -> understand -> search (once a source) -> merge -> answer or fallback -> reply -> END
"""

import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Send

import kit
from kit.runtime.exits import RUNNING, guarded
from programs.conversation import AnswerFromPassages, Guess, Understand, recent


class State(TypedDict, total=False):
    messages: kit.Messages
    question: str
    history: str
    query: str
    found: Annotated[dict[str, list[str] | None], operator.or_]  # By source; None for one that failed.
    passages: str
    answer: str
    sources: list[str]
    status: str


def build(sources: Mapping[str, Callable[[str], list[str]]], *, checkpointer: Any = None) -> CompiledStateGraph:
    def look_up(source: str, query: str) -> list[str]:
        return sources[source](query)

    find = kit.tool(look_up, timeout=20)  # An error or a timeout comes back as a value.

    def listen(state: State) -> State:
        return {"history": recent(state.get("messages", [])), "answer": "", "sources": []}

    def fan_out(state: State) -> list[Send] | str:
        searches = [Send("search", {"source": name, "query": state.get("query")}) for name in sources]
        return searches if state["status"] == RUNNING else "reply"

    def search(state: Any) -> State:
        return {"found": {state["source"]: result if isinstance(result := find(**state), list) else None}}

    def merge(state: State) -> State:
        hits = [(name, passage) for name in sources for passage in state["found"][name] or []]
        return {"passages": "\n".join(text for _, text in hits), "sources": [f"{name}: {text}" for name, text in hits]}

    def reply(state: State) -> dict[str, Any]:
        status, text = state["status"], f"Sorry, I could not answer ({state['status']})."
        if status == RUNNING:
            failed = [name for name in sources if state["found"][name] is None]
            status = "answered" if state["sources"] else "search failed" if failed else "nothing found"
            warning = "" if state["sources"] else f"{status.capitalize()}, so I am guessing: "
            cited = [*state["sources"], *(f"{name}: unavailable" for name in failed)]
            text = "\nSource ".join([warning + state["answer"], *cited])
        return {"status": status, "messages": [("user", state["question"]), ("assistant", text)]}

    builder = StateGraph(State).add_node(listen).add_node("understand", guarded(kit.node(dspy.Predict(Understand))))
    builder.add_node(search).add_node(merge).add_node("answer", guarded(kit.node(dspy.Predict(AnswerFromPassages))))
    builder.add_node("fallback", guarded(kit.node(dspy.Predict(Guess), outputs={"guess": "answer"}))).add_node(reply)
    builder.add_edge(START, "listen").add_edge("listen", "understand").add_edge("search", "merge")
    builder.add_conditional_edges("understand", fan_out, ["search", "reply"])
    builder.add_conditional_edges("merge", lambda s: "answer" if s["sources"] else "fallback", ["answer", "fallback"])
    builder.add_edge("answer", "reply").add_edge("fallback", "reply").add_edge("reply", END)
    return builder.compile(checkpointer=checkpointer)
