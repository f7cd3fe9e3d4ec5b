"""The graph whose paused thread is stored in threads-1.sql."""

from typing import Any, TypedDict

import dspy

import kit
from tests.shapes import chain

THREAD = {"configurable": {"thread_id": "kept"}}


class State(TypedDict):
    messages: kit.Messages
    draft: Any


def build(path, effects):
    @kit.tool(once=True)
    def reserve(text: str) -> str:
        """Reserve."""
        effects.append("reserved")
        return f"reserved {text}"

    @kit.tool(approve=True)
    def send(text: str) -> str:
        """Send."""
        effects.append("sent")
        return f"sent {text}"

    def draft(state):
        return {"draft": dspy.Prediction(text="A"), "messages": [("ai", "drafted")]}

    def act(state):
        text = state["draft"].text
        return {"messages": [("ai", f"{reserve(text=text)}, {send(text=text)}")]}

    return chain(draft, act, state=State, checkpointer=kit.checkpointer(path))
