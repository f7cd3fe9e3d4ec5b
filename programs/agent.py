"""The model step of a tool loop."""

from collections.abc import Sequence
from typing import Any

import dspy

import kit


class Act(dspy.Signature):
    """Call the next tool for the request. When the steps have dealt with it, call submit."""

    tools: list[dspy.Tool] = dspy.InputField()
    request: str = dspy.InputField()
    steps: str = dspy.InputField()
    calls: dspy.ToolCalls = dspy.OutputField()


@kit.tool
def submit(answer: str) -> str:
    """Finish, with a short answer."""
    return answer


def actor(tools: Sequence[Any]) -> dspy.Predict:
    """With the tools as a default, demos need not repeat them."""
    offered = dspy.InputField(default=[dspy.Tool(each) for each in tools])
    return dspy.Predict(Act.delete("tools").prepend("tools", offered, list[dspy.Tool]))


def transcript(steps: Sequence[dict[str, Any]]) -> str:
    """A line a step, which is shorter than JSON and so quicker for a small model to read."""
    return "\n".join(map(_line, steps)) or "none yet"


def _line(step: dict[str, Any]) -> str:
    result = step["result"]
    failed = isinstance(result, dict) and "error" in result
    outcome = f"failed: {result.get('message', result['error'])}" if failed else f"returned: {result}"
    return f"{step['tool']}({', '.join(map(str, step['args'].values()))}) {outcome}"
