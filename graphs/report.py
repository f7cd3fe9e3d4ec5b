"""A report that survives flaky searches and a dead worker, and is sent once. It runs locally or on Temporal.

START -> plan -> search (twice, at once) -> summarize -> hold -> send -> END
                   '-> archive, if every attempt fails ---^
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, Overwrite, RetryPolicy, Send

import kit
from kit.runtime.exits import RUNNING, guarded, proceed
from kit.runtime.tools import Failure
from kit.temporal import timer
from programs.report import Plan, Summarize

RETRIES = RetryPolicy(initial_interval=0.05, max_attempts=3, jitter=False, retry_on=ConnectionError)
Lookup = Callable[[str], str]


class State(TypedDict, total=False):
    request: str
    hold_seconds: float
    queries: list[str]
    findings: Annotated[list[str], operator.add]
    summary: str
    status: str


class Query(TypedDict):
    query: str


def build(
    live: Lookup, archived: Lookup, deliver: Callable[[str], str], checkpointer: Any = None
) -> CompiledStateGraph:
    """`live` may fail, and `archived` is asked in its place. `deliver` sends a message."""
    planner, writer = dspy.Predict(Plan), dspy.Predict(Summarize)
    send_report = kit.tool(deliver, name="send_report", once=True, stand_in=lambda text: text)

    def plan(state: State) -> dict[str, Any]:
        names = planner(request=state["request"])
        return {"queries": [names.first, names.second], "findings": Overwrite([])}

    def search(state: Query) -> State:
        return {"findings": [live(state["query"])]}

    def archive(state: Query) -> Command:
        return Command(update={"findings": [archived(state["query"])]}, goto="summarize")

    def summarize(state: State) -> State:
        return {"summary": writer(findings=sorted(state["findings"])).summary}

    def send(state: State) -> State:
        sent = send_report(state["summary"])
        return {"status": f"not sent: {sent['error']}" if isinstance(sent, Failure) else "sent"}

    def searches(state: State) -> list[Send]:
        return [Send("search", {"query": query}) for query in state["queries"]] if state["status"] == RUNNING else []

    builder = StateGraph(State).add_node("plan", guarded(plan)).add_node("summarize", guarded(summarize))
    builder.add_node(search, retry_policy=RETRIES, error_handler=archive)
    builder.add_node("hold", timer(lambda state: state.get("hold_seconds", 0))).add_node(send)
    builder.add_edge(START, "plan").add_conditional_edges("plan", searches, ["search"]).add_edge("search", "summarize")
    builder.add_conditional_edges("summarize", proceed, {"next": "hold", "exit": END})
    return builder.add_edge("hold", "send").add_edge("send", END).compile(checkpointer=checkpointer)
