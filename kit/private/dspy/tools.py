"""The places inside DSPy where durable tools hook in. Each hook hands over to a function of the caller's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import dspy
from dspy.adapters.types.tool import ToolCallResults, convert_input_schema_to_tool_args

__all__ = ["Turn", "convert_input_schema_to_tool_args", "describe_tools", "wrap_adapters", "wrap_react_calls"]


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


def describe_tools(describe: Callable[[Any], dict[str, Any] | None]) -> None:
    """Let `describe` supply the fields of a `dspy.Tool`, which DSPy can otherwise only read from a signature."""
    parse = dspy.Tool._parse_function

    @wraps(parse)
    def parse_or_describe(tool: dspy.Tool, function: Any, arg_desc: Any = None) -> None:
        if (fields := describe(function)) is None:
            parse(tool, function, arg_desc)
        for name, value in (fields or {}).items():
            setattr(tool, name, getattr(tool, name) or value)

    dspy.Tool._parse_function = parse_or_describe


def wrap_adapters(wrap: Callable[[Any], Any]) -> None:
    """Pass the adapter of each prediction through `wrap`. The prediction is still traced as usual."""
    prepare = dspy.Predict._forward_preprocess

    @wraps(prepare)
    def prepare_and_wrap(predictor: dspy.Predict, inputs: dict[str, Any]) -> tuple[Any, ...]:
        adapter, *rest = prepare(predictor, inputs)
        return wrap(adapter), *rest

    dspy.Predict._forward_preprocess = prepare_and_wrap


def wrap_react_calls(around: Callable[[Turn], AbstractContextManager[None]]) -> None:
    """Make each of ReAct's tool calls inside `around`, which is outside the `except Exception` that ReAct has."""
    execute, aexecute = dspy.ReAct._execute_tool_calls, dspy.ReAct._aexecute_tool_calls

    # Both methods read only `self.tools`, so a turn can stand for `self`.
    @wraps(execute)
    def execute_each(react: dspy.ReAct, calls: dspy.ToolCalls) -> tuple[Any, Any]:
        turns = [Turn(react.tools, call) for call in calls.tool_calls]
        for turn in turns:
            with around(turn):
                if turn.outcome is None:
                    turn.take(*execute(turn, dspy.ToolCalls(tool_calls=[turn.call])))
        return _joined(turns)

    @wraps(aexecute)
    async def aexecute_each(react: dspy.ReAct, calls: dspy.ToolCalls) -> tuple[Any, Any]:
        turns = [Turn(react.tools, call) for call in calls.tool_calls]
        for turn in turns:
            with around(turn):
                if turn.outcome is None:
                    turn.take(*await aexecute(turn, dspy.ToolCalls(tool_calls=[turn.call])))
        return _joined(turns)

    dspy.ReAct._execute_tool_calls, dspy.ReAct._aexecute_tool_calls = execute_each, aexecute_each


def _joined(turns: list[Turn]) -> tuple[ToolCallResults, dict[str, Any] | None]:
    outcomes = [turn.outcome for turn in turns if turn.outcome]
    results = ToolCallResults.from_tool_calls_and_values(
        [turn.call for turn in turns], [value for value, _ in outcomes], [is_error for _, is_error in outcomes]
    )
    return results, next((turn.final_outputs for turn in reversed(turns) if turn.final_outputs is not None), None)
