"""graphs/tickets.py on the minis. The state, the signatures and the rules are the real graph's own."""

from collections.abc import Callable
from typing import Any

from evals.versus.bridge import mini_signature
from graphs.tickets import State
from kit.mini.checkpoints import SqliteSaver
from kit.mini.graph import END, OVERWRITE, START, CompiledGraph, Node, StateGraph, interrupt
from kit.mini.modules import Predict
from kit.mini.signatures import ParseError
from kit.models.meter import meter
from kit.runtime.exits import RUNNING, UNREADABLE, proceed
from kit.runtime.spending import over
from programs.ticket_rules import NO_OBJECTION, POLICIES, is_approved, reason_to_escalate
from programs.tickets import Draft, Review, Triage


def build(deliver: Callable[[str], str], *, max_tokens: int, checkpointer: SqliteSaver) -> CompiledGraph:
    triage, drafter, reviewer = (Predict(mini_signature(signature)) for signature in (Triage, Draft, Review))

    def receive(state: State) -> dict[str, Any]:
        return {"category": "", "reply": "", "objection": NO_OBJECTION, "objections": [], "spent": {OVERWRITE: {}}}

    def draft(state: State) -> dict[str, Any]:
        return drafter(ticket=state["ticket"], policy=state["policy"], fault=state["objection"])

    def review(state: State) -> State:
        objection = reviewer(policy=state["policy"], draft=state["reply"]).objection
        return {"objection": objection, "objections": [*state["objections"], objection]}

    def send(state: State) -> State:
        answer = interrupt({"args": {"text": state["reply"]}})
        if answer is True or isinstance(answer, dict):
            return {"reply": deliver(state["reply"] if answer is True else answer["args"]["text"]), "status": "sent"}
        return {"status": "not sent: rejected"}

    def trouble(state: State) -> str | None:
        if state["status"] != RUNNING:
            return state["status"]
        return reason_to_escalate(state["category"], state["objections"], over(state["spent"], tokens=max_tokens))

    def after_review(state: State) -> str:
        return "send" if is_approved(state["objections"]) else "escalate" if trouble(state) else "draft"

    builder = StateGraph(State).add_node("receive", receive).add_node("send", send)
    builder.add_node("classify", _model_step(lambda state: triage(ticket=state["ticket"])))
    builder.add_node("fetch_policy", lambda state: {"policy": POLICIES[state["category"]]})
    builder.add_node("draft", _model_step(draft)).add_node("review", _model_step(review))
    builder.add_node("escalate", lambda state: {"status": f"escalated: {trouble(state)}"})
    builder.add_edge(START, "receive").add_edge("receive", "classify").add_edge("fetch_policy", "draft")
    builder.add_conditional_edges("classify", lambda state: "escalate" if trouble(state) else "fetch_policy")
    builder.add_conditional_edges("draft", proceed, {"next": "review", "exit": "escalate"})
    builder.add_conditional_edges("review", after_review)
    return builder.add_edge("send", END).add_edge("escalate", END).compile(checkpointer)


def _model_step(node: Node) -> Node:
    """What `metered(guarded(node))` is to the real graph."""

    def step(state: State) -> dict[str, Any]:
        with meter() as used:
            try:
                update = {"status": RUNNING, **node(state)}
            except ParseError:
                update = {"status": UNREADABLE}
        total = used.usage.total
        return update | {"spent": {"calls": total.calls, "tokens": total.tokens, "dollars": total.dollars}}

    return step
