"""Puts every call of a DSPy tool to a guard."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import dspy

from kit.private.patching import patch
from kit.private.tools import Guard, wrap_in_all_subclasses
from kit.values import signature_of


def guard_tools(guard: Guard) -> None:
    plain_call, plain_acall = dspy.Tool.__call__, dspy.Tool.acall

    def sync(name: str, method: Any, tool: dspy.Tool, /, *args: Any, **given: Any) -> Any:
        if not guard.watches(tool.func) or is_ending(tool):
            return method(tool, *args, **given)
        with guard.call(tool.name, given, tool.args) as stand_in:
            return plain_call(_running(tool, stand_in.run), **given) if stand_in else method(tool, *args, **given)

    async def awaited(name: str, method: Any, tool: dspy.Tool, /, *args: Any, **given: Any) -> Any:
        if not guard.watches(tool.func) or is_ending(tool):
            return await method(tool, *args, **given)
        with guard.call(tool.name, given, tool.args) as stand_in:
            if stand_in:
                return await plain_acall(_running(tool, stand_in.arun), **given)
            return await method(tool, *args, **given)

    wrap_in_all_subclasses(dspy.Tool, {"__call__": sync, "acall": awaited})

    @patch(dspy.ToolCalls.ToolCall, "execute", takes=["functions"])  # It calls a tool's function, and not the tool.
    def guarded_execute(execute: Any, call: Any, functions: Any = None) -> Any:
        if functions is None:  # DSPy would look in its caller's frame, which is now this one.
            caller = sys._getframe(2)
            functions = {call.name: caller.f_locals.get(call.name) or caller.f_globals.get(call.name)}
        function = functions.get(call.name) if isinstance(functions, dict) else None
        parameters = None
        if isinstance(functions, list) and (tool := next((t for t in functions if t.name == call.name), None)):
            function, parameters = None if is_ending(tool) else tool.func, tool.args
        if function is None or isinstance(function, dspy.Tool) or not guard.watches(function):
            return execute(call, functions)
        with guard.call(call.name, call.args or {}, parameters or signature_of(function).parameters) as stand_in:
            if stand_in:
                answer = stand_in.arun if inspect.iscoroutinefunction(function) else stand_in.run
                functions = {call.name: _in_place_of(function, answer)}
            return execute(call, functions)


def is_ending(tool: dspy.Tool) -> bool:
    """Whether it is the tool with which one of DSPy's agents ends its loop."""
    is_dspys = inspect.isfunction(tool.func) and str(tool.func.__module__).startswith("dspy.predict.")
    return is_dspys and tool.name in ("submit", "finish")


def offered_tools() -> Iterator[dspy.Tool]:
    """The tools of the agents that are running, and those given to a predictor so far."""
    groups = [getattr(module, "tools", None) for module in dspy.settings.caller_modules or ()]
    groups += [value for _, inputs, _ in dspy.settings.trace or () for value in inputs.values()]
    for group in groups:
        members = group.values() if isinstance(group, dict) else group if isinstance(group, list | tuple) else [group]
        yield from (tool for tool in members if isinstance(tool, dspy.Tool))


def _running(tool: dspy.Tool, answer: Callable[..., Any]) -> dspy.Tool:
    return tool.model_copy(update={"func": _in_place_of(tool.func, answer)})


def _in_place_of(function: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
    """Takes the arguments that `function` takes, with its defaults, and refuses those that it would refuse."""

    def call(**given: Any) -> Any:
        signature = signature_of(function)
        signature.bind(**given)
        defaults = {name: each.default for name, each in signature.parameters.items() if each.default is not each.empty}
        return answer(given, defaults)

    return call
