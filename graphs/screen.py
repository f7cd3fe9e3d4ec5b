"""Look at a page, act, and look again. "Done" counts only if the server agrees; if not, the model hears why.

START -> begin -> observe -> decide -> act ---.
                     ^          '----> check -+-> END
                     '------------------------'
"""

from collections.abc import Callable
from typing import Any, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

import kit
from kit.models.vision import reads_images
from kit.runtime.exits import RUNNING, guarded, proceed
from programs.browser import Action, Browser, Observation, Session, Tab
from programs.screen import DONE, Operator, check_wanted, faults, refusal
from programs.settings_site import Settings


class State(TypedDict, total=False):
    request: str
    wanted: Settings  # For the check. The model sees only the request.
    layout: str
    session: Session
    seen: Observation
    action: Action
    steps: list[str]
    status: str


def build(
    browser: Browser,
    *,
    policy: Callable[..., str | None] = refusal,
    vision: bool | None = None,
    max_turns: int = 8,
    checkpointer: Any = None,
) -> CompiledStateGraph:
    """By default, the model gets a screenshot if it is known to read images, and otherwise the page's elements."""

    def begin(state: State) -> State:
        check_wanted(state.get("wanted"))
        return {"session": Session(layout=state.get("layout", "list"), actions=[]), "steps": []}

    def observe(state: State) -> State:
        picture = reads_images() if vision is None else vision
        return {"seen": browser.on(state["session"], lambda tab: tab.observe(picture))}

    def act(state: State) -> State:
        action, session = state["action"], state["session"]
        target = browser.on(session, lambda tab: tab.target(action["x"], action["y"]))
        if reason := policy(action, target, state["seen"]["size"]):
            return after(state, f"refused: {reason}")
        browser.on(session, lambda tab: tab.perform(action))
        did = f"typed {action['text']} into" if action["kind"] == "type" else "clicked"
        step = f"{did} {target['name'] if target else 'nothing'}"
        return {**after(state, step), "session": {**session, "actions": [*session["actions"], action]}}

    def check(state: State) -> State:
        wrong = faults(browser.on(state["session"], Tab.saved), state["wanted"])
        return after(state, f"not done: {'; '.join(wrong)}") if wrong else {"status": DONE}

    def after(state: State, step: str) -> State:
        steps = [*state["steps"], step]
        stuck = steps[-3:] == [step] * 3
        return {"steps": steps, "status": "stuck" if stuck else "out of turns" if len(steps) >= max_turns else RUNNING}

    def next_step(state: State) -> str:
        return END if state["status"] != RUNNING else "check" if state["action"]["kind"] == DONE else "act"

    builder = StateGraph(State).add_node(begin).add_node(observe).add_node("decide", guarded(kit.node(Operator())))
    builder.add_node(act).add_node(check).add_conditional_edges("decide", next_step, ["act", "check", END])
    for node in ("act", "check"):
        builder.add_conditional_edges(node, proceed, {"next": "observe", "exit": END})
    builder.add_edge(START, "begin").add_edge("begin", "observe").add_edge("observe", "decide")
    return builder.compile(checkpointer=checkpointer)
