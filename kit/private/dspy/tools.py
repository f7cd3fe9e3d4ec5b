"""The places inside DSPy where durable tools hook in. Each hook hands over to a function of the caller's."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import dspy
from dspy.adapters.types.tool import ToolCallResults, convert_input_schema_to_tool_args

from kit.private.patching import patch

__all__ = ["Escape", "Turn", "convert_input_schema_to_tool_args", "describe_tools", "wrap_adapters", "wrap_react_calls"]


@dataclass
class Turn:
    """One tool call of ReAct's. If `outcome` is set beforehand, the tool is not called."""

    tools: dict[str, Any]
    call: Any
    outcome: tuple[Any, bool] | None = None
    """The value, and whether it is an error."""
    final_outputs: dict[str, Any] | None = field(default=None, init=False)

    def take(self, results: ToolCallResults, final_outputs: dict[str, Any] | None) -> None:
        (result,) = results.tool_call_results
        self.outcome, self.final_outputs = (result.value, result.is_error), final_outputs


Around = Callable[[Turn], AbstractContextManager[None]]


class Escape(BaseException):
    """Carries an error past ReAct's `except Exception`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def describe_tools(describe: Callable[[Any], dict[str, Any] | None]) -> None:
    """Let `describe` supply the fields of a `dspy.Tool`, which DSPy can otherwise only read from a signature."""

    @patch(dspy.Tool, "_parse_function", takes=["func", "arg_desc"])
    def parse_or_describe(parse: Any, tool: dspy.Tool, function: Any, arg_desc: Any = None) -> None:
        if (fields := describe(function)) is None:
            parse(tool, function, arg_desc)
        for name, value in (fields or {}).items():
            setattr(tool, name, getattr(tool, name) or value)


def wrap_adapters(wrap: Callable[[Any], Any]) -> None:
    """Pass the adapter of each prediction through `wrap`. The prediction is still traced as usual."""

    @patch(import_module("dspy.predict.predict"), "resolve_adapter", takes=["lm", "adapter"])
    def resolve_and_wrap(resolve: Any, *args: Any, **kwargs: Any) -> Any:
        return wrap(resolve(*args, **kwargs))


def wrap_react_calls(around: Around) -> None:
    """Make each of ReAct's tool calls inside `around`, which is outside the `except Exception` that ReAct has."""
    if hasattr(dspy.ReAct, "_execute_tool_calls"):
        _wrap_turns(dspy.ReAct, around)
    else:  # In DSPy 3.4, that class is named ReActV2, and ReAct is an older loop.
        _wrap_turns(dspy.ReActV2, around)
        _wrap_older_loop(dspy.ReAct, around)


def _wrap_turns(kind: Any, around: Around) -> None:
    # Both methods read only `self.tools`, so a turn can stand for `self`.
    @patch(kind, "_execute_tool_calls", takes=["tool_calls"])
    def execute_each(execute: Any, react: dspy.ReAct, calls: dspy.ToolCalls) -> tuple[Any, Any]:
        turns = [Turn(react.tools, call) for call in calls.tool_calls]
        for turn in turns:
            with around(turn):
                if turn.outcome is None:
                    turn.take(*execute(turn, dspy.ToolCalls(tool_calls=[turn.call])))
        return _joined(turns)

    @patch(kind, "_aexecute_tool_calls", takes=["tool_calls"])
    async def aexecute_each(aexecute: Any, react: dspy.ReAct, calls: dspy.ToolCalls) -> tuple[Any, Any]:
        turns = [Turn(react.tools, call) for call in calls.tool_calls]
        for turn in turns:
            with around(turn):
                if turn.outcome is None:
                    turn.take(*await aexecute(turn, dspy.ToolCalls(tool_calls=[turn.call])))
        return _joined(turns)


def _wrap_older_loop(kind: Any, around: Around) -> None:
    @contextmanager
    def with_wrapped_tools(react: Any) -> Iterator[Any]:
        wrapped = copy.copy(react)
        wrapped.tools = {name: _ToolOfOlderLoop(react.tools, name, around) for name in react.tools}
        try:
            yield wrapped
        except Escape as escape:
            raise escape.error from escape.error.__cause__

    @patch(kind, "forward")
    def forward_wrapped(forward: Any, react: Any, /, **inputs: Any) -> Any:
        with with_wrapped_tools(react) as wrapped:
            return forward(wrapped, **inputs)

    @patch(kind, "aforward")
    async def aforward_wrapped(aforward: Any, react: Any, /, **inputs: Any) -> Any:
        with with_wrapped_tools(react) as wrapped:
            return await aforward(wrapped, **inputs)


@dataclass
class _ToolOfOlderLoop:
    tools: dict[str, Any]
    name: str
    around: Around

    def __call__(self, /, **args: Any) -> Any:
        with self._turn(args) as turn:
            turn.outcome = turn.outcome or (turn.tools[self.name](**args), False)
        return turn.outcome[0]

    async def acall(self, /, **args: Any) -> Any:
        with self._turn(args) as turn:
            turn.outcome = turn.outcome or (await turn.tools[self.name].acall(**args), False)
        return turn.outcome[0]

    @contextmanager
    def _turn(self, args: dict[str, Any]) -> Iterator[Turn]:
        turn = Turn(self.tools, SimpleNamespace(name=self.name, args=args))
        try:
            with self.around(turn):
                try:
                    yield turn
                except Exception as error:
                    account = import_module("dspy.predict.react").format_error_for_lm(error, traceback_frames=5)
                    turn.outcome = (f"Execution error in {self.name}: {account}", True)
        except Exception as error:
            raise Escape(error) from None


def _joined(turns: list[Turn]) -> tuple[ToolCallResults, dict[str, Any] | None]:
    outcomes = [turn.outcome for turn in turns if turn.outcome]
    results = ToolCallResults.from_tool_calls_and_values(
        [turn.call for turn in turns], [value for value, _ in outcomes], [is_error for _, is_error in outcomes]
    )
    return results, next((turn.final_outputs for turn in reversed(turns) if turn.final_outputs is not None), None)
