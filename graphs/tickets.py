"""A help desk that drafts and reviews a reply, sends it once a person approves, and knows when to give up.

START -> receive -> classify -> fetch_policy -> draft -> review -> send -> END
                        |                         ^--------|
                        '------------> escalate <----------'
"""

from collections.abc import Callable
from typing import Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Overwrite

import kit
from kit.runtime.exits import RUNNING, guarded, proceed
from kit.runtime.spending import Spent, budget_spent, metered, over
from kit.runtime.tools import Failure
from programs.ticket_rules import NO_OBJECTION, POLICIES, is_approved, reason_to_escalate
from programs.tickets import Draft, Review, Triage


class State(TypedDict, total=False):
    ticket: str
    category: str
    policy: str
    reply: str
    objection: str
    objections: list[str]
    spent: Spent
    status: str


def build(deliver: Callable[[str], str], *, max_tokens: int = 30_000, checkpointer: Any = None) -> CompiledStateGraph:
    """`deliver(text)` sends a reply and returns the text that it sent, which a person may have edited."""
    send_reply = kit.tool(deliver, name="send_reply", approve=True, stand_in=lambda text: text)
    reviewer = dspy.Predict(Review)

    def receive(state: State) -> dict[str, Any]:
        return {"category": "", "reply": "", "objection": NO_OBJECTION, "objections": [], "spent": Overwrite({})}

    def review(state: State) -> State:
        objection = reviewer(policy=state["policy"], draft=state["reply"]).objection
        return {"objection": objection, "objections": [*state["objections"], objection]}

    def send(state: State) -> State:
        if isinstance(sent := send_reply(state["reply"]), Failure):
            return {"status": f"not sent: {sent['error']}"}
        return {"reply": sent, "status": "sent"}

    def trouble(state: State) -> str | None:
        if state["status"] != RUNNING:
            return state["status"]
        over_cap = over(state["spent"], tokens=max_tokens) or budget_spent(reserve=1)
        return reason_to_escalate(state["category"], state["objections"], over_cap)

    def after_review(state: State) -> str:
        return "send" if is_approved(state["objections"]) else "escalate" if trouble(state) else "draft"

    draft = kit.node(dspy.Predict(Draft), inputs={"ticket": "ticket", "policy": "policy", "fault": "objection"})
    builder = StateGraph(State).add_node(receive)
    builder.add_node("classify", metered(guarded(kit.node(dspy.Predict(Triage)))))
    builder.add_node("fetch_policy", lambda state: {"policy": POLICIES[state["category"]]})
    builder.add_node("draft", metered(guarded(draft))).add_node("review", metered(guarded(review))).add_node(send)
    builder.add_node("escalate", lambda state: {"status": f"escalated: {trouble(state)}"})
    builder.add_edge(START, "receive").add_edge("receive", "classify").add_edge("fetch_policy", "draft")
    builder.add_conditional_edges(
        "classify", lambda state: "escalate" if trouble(state) else "fetch_policy", ["fetch_policy", "escalate"]
    )
    builder.add_conditional_edges("draft", proceed, {"next": "review", "exit": "escalate"})
    builder.add_conditional_edges("review", after_review, ["send", "draft", "escalate"])
    return builder.add_edge("send", END).add_edge("escalate", END).compile(checkpointer=checkpointer)
