"""Each test names something private to DSPy that durable tools rely on."""

import asyncio
import inspect

import dspy

from kit.private.dspy.tools import Turn
from tests.runtime.tools.conftest import ReAct


def test_execute_tool_calls_reads_only_the_tools():
    calls = dspy.ToolCalls.model_validate([{"name": "submit", "args": {"answer": 1}}])
    turn = Turn({"submit": dspy.Tool(lambda answer: {"answer": answer})}, calls.tool_calls[0])
    turn.take(*inspect.unwrap(ReAct._execute_tool_calls)(turn, calls))
    assert (turn.outcome, turn.final_outputs) == (({"answer": 1}, False), {"answer": 1})
    assert asyncio.run(inspect.unwrap(ReAct._aexecute_tool_calls)(turn, calls))[1] == {"answer": 1}


def test_parse_function():
    assert list(inspect.signature(dspy.Tool._parse_function).parameters) == ["self", "func", "arg_desc"]
