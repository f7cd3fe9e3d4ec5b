"""An assistant that a schedule wakes. One run is one waking: it reads its memory, then acts or goes back to sleep.

START -> wake -> decide -> act -> remember -> END
           |        |'--------------^
           '--------'-> END, with nothing new or with the day's budget spent
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.store.base import BaseStore

import kit
from kit.models.budget import BudgetExceeded
from kit.runtime.exits import RUNNING, guarded, proceed
from kit.runtime.tools import Failure
from programs.heartbeat import Decide, Memory, discard, oldest_event

MOST_CALLS_A_WAKING = 8  # One decision, with its retries.
BUDGET_SPENT = "daily budget spent"


class State(TypedDict, total=False):
    owner: str
    event: str  # If none is given, the oldest in the owner's inbox.
    inbox_key: str
    action: str
    status: str


def utc_day() -> str:
    return datetime.now(UTC).date().isoformat()


def build(
    tell: Callable[[str], str],
    store: BaseStore,
    *,
    daily_calls: int = 48,
    today: Callable[[], str] = utc_day,
    checkpointer: Any = None,
) -> CompiledStateGraph:
    decider = dspy.Predict(Decide)
    notify = kit.tool(tell, name="notify", once=True, stand_in=lambda text: text)

    def wake(state: State, store: BaseStore) -> State:
        owner = state.get("owner", "me")
        key, event = ("", state["event"]) if state.get("event") else oldest_event(store, owner)
        return {"owner": owner, "inbox_key": key, "event": event, "status": RUNNING if event else "nothing new"}

    def decide(state: State, store: BaseStore) -> State:
        # The event waits in the inbox for tomorrow. Left on the thread too, it would be handled twice.
        put_off = State(status=BUDGET_SPENT, event="")
        memory = Memory.read(store, state["owner"], today())
        if (allowed := min(MOST_CALLS_A_WAKING, daily_calls - memory.calls)) <= 0:
            return put_off
        # Charged first and refunded after, so that a worker which dies in between cannot overspend.
        memory.calls += allowed
        memory.write(store, state["owner"])
        try:
            with (budget := kit.Budget(calls=allowed)):
                return {"action": decider(notes=memory.notes, event=state["event"]).action}
        except BudgetExceeded:
            return put_off
        finally:
            memory.calls -= int(budget.remaining()["calls"] or 0)
            memory.write(store, state["owner"])

    def after_deciding(state: State) -> str:
        if state["status"] == BUDGET_SPENT:
            return END
        # An event that the model could not judge goes to the owner, since it is about to leave the inbox.
        return "remember" if state["status"] == RUNNING and state["action"] == "sleep" else "act"

    def act(state: State) -> State:
        return {"status": "not notified" if isinstance(notify(state["event"]), Failure) else "notified"}

    def remember(state: State, store: BaseStore) -> State:
        status = "slept" if state["status"] == RUNNING else state["status"]
        memory, note = Memory.read(store, state["owner"], today()), f"{status}: {state['event']}"
        memory.notes = [*(each for each in memory.notes if each != note), note]
        memory.write(store, state["owner"])
        if state["inbox_key"] and status != "not notified":
            discard(store, state["owner"], state["inbox_key"])
        return {"status": status, "event": ""}

    builder = StateGraph(State).add_node(wake).add_node("decide", guarded(decide)).add_node(act).add_node(remember)
    builder.add_edge(START, "wake").add_conditional_edges("wake", proceed, {"next": "decide", "exit": END})
    builder.add_conditional_edges("decide", after_deciding, ["act", "remember", END])
    return builder.add_edge("act", "remember").add_edge("remember", END).compile(checkpointer, store=store)
