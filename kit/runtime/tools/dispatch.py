"""The tool node of a loop whose model is a DSPy predictor."""

import asyncio
from collections.abc import Iterable
from typing import Any

import dspy

from kit.errors import KitError
from kit.runtime.tools.failures import Failure, failure
from kit.runtime.tools.wrapper import Tool

Step = dict[str, Any]


def run_tools(tools: Iterable[Tool], calls: Any) -> list[Step]:
    """Run `dspy.ToolCalls`, or a list of `{"name", "args"}`, in order. Each step is `{"tool", "args", "result"}`."""
    named = _by_name(tools)
    return [
        _step(call, named[call.name].answer(**call.args) if call.name in named else _unknown(call.name, named))
        for call in dspy.ToolCalls.model_validate(calls).tool_calls
    ]


async def arun_tools(tools: Iterable[Tool], calls: Any) -> list[Step]:
    """As `run_tools`, with the calls in parallel."""
    named = _by_name(tools)

    async def run(call: Any) -> Step:
        known = named.get(call.name)
        return _step(call, await known.aanswer(**call.args) if known else _unknown(call.name, named))

    return await asyncio.gather(*map(run, dspy.ToolCalls.model_validate(calls).tool_calls))


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for each in tools:
        if not isinstance(each, Tool):
            raise KitError(f"{each!r} is not a kit tool. Wrap it in kit.tool(...).")
        if named.setdefault(each.name, each) is not each:
            raise KitError(f"Two tools are named {each.name}. Give one another name=.")
    return named


def _unknown(name: str, named: dict[str, Tool]) -> Failure:
    return failure("unknown_tool", f"There is no tool named {name}. The tools are: {', '.join(named)}.")


def _step(call: Any, result: Any) -> Step:
    return {"tool": call.name, "args": call.args, "result": dict(result) if isinstance(result, Failure) else result}
