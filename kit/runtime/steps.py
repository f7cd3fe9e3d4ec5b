"""An agent's history, in any of the shapes that agents keep it, as a list of actions with their results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dspy
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage


def steps_of(history: Sequence[Any] | dspy.History) -> list[Any]:
    """Messages and ReAct's history become `{"tool", "args", "result"}`; any other item is a step as it stands."""
    if isinstance(history, dspy.History):
        return [step for event in history.messages for step in _react_steps(event)]
    steps: list[Any] = []
    calls: dict[Any, Any] = {}
    for item in history:
        if isinstance(item, ToolMessage):
            call = calls.get(item.tool_call_id, {"name": item.name, "args": {}})
            steps.append({"tool": call["name"], "args": call["args"], "result": item.content})
        elif isinstance(item, AIMessage) and item.tool_calls:
            calls = {call["id"]: call for call in item.tool_calls}
        elif isinstance(item, BaseMessage):
            steps.append({"user" if isinstance(item, HumanMessage) else item.type: item.content})
        else:
            steps.append(item)
    return steps


def _react_steps(event: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    made = dspy.ToolCalls.model_validate(event.get("tool_calls")).model_dump()
    results = made.get("tool_call_results", {}).get("tool_call_results", [])
    for call, result in zip(made["tool_calls"], results, strict=False):
        yield {"tool": call["name"], "args": call["args"], "result": result["value"]}
