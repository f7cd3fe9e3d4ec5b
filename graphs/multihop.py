"""Search, write the next query from what was found, search again, answer.

START -> search -> write_query -> search_again -> answer -> (review) -> END
                        ^--------------'  (until `hops` searches are done)
"""

from collections.abc import Callable
from typing import Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

import kit
from programs.multihop import Answer, Review, query_writer


class State(TypedDict, total=False):
    question: str
    found: list[str]
    context: str
    searches: int
    query: str
    answer: str


def build(
    find: Callable[..., list[str]], *, hops: int = 2, best_of: int = 1, review: bool = False, checkpointer: Any = None
) -> CompiledStateGraph:
    """`find(query, skip=passages)` returns passages, as a `programs.search.Search` does."""
    if hops not in (1, 2, 3) or best_of < 1:
        raise kit.KitError(f"hops must be 1, 2 or 3 and best_of at least 1, not {hops} and {best_of}.")

    def search(state: State) -> State:
        found = find(state["question"])
        return {"found": found, "context": "\n".join(found), "searches": 1}

    def search_again(state: State) -> State:
        found = state["found"] + find(state["query"], skip=state["found"])
        return {"found": found, "context": "\n".join(found), "searches": state["searches"] + 1}

    def next_step(state: State) -> str:
        return "write_query" if state["searches"] < hops else "answer"

    builder = StateGraph(State)
    builder.add_node("search", search)
    builder.add_node("write_query", kit.node(query_writer(best_of), outputs={"name": "query"}))
    builder.add_node("search_again", search_again)
    builder.add_node("answer", kit.node(dspy.Predict(Answer)))
    builder.add_edge(START, "search")
    builder.add_conditional_edges("search", next_step, ["write_query", "answer"])
    builder.add_edge("write_query", "search_again")
    builder.add_conditional_edges("search_again", next_step, ["write_query", "answer"])
    if review:
        reads = {"context": "context", "question": "question", "draft": "answer"}
        builder.add_node("review", kit.node(dspy.Predict(Review), inputs=reads)).add_edge("answer", "review")
    builder.add_edge("review" if review else "answer", END)
    return builder.compile(checkpointer=checkpointer)
