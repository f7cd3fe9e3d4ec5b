"""Tools that behave alike in a plain node, in `dspy.ReAct` and in LangGraph's tool node."""

from kit.runtime.tools.arguments import FromContext
from kit.runtime.tools.call import effect_key
from kit.runtime.tools.dispatch import arun_tools, run_tools
from kit.runtime.tools.effects import settle, unknown_effects
from kit.runtime.tools.factory import tool
from kit.runtime.tools.failures import Failure, ToolError
from kit.runtime.tools.reader import read_output
from kit.runtime.tools.wrapper import Tool

__all__ = [
    "Failure",
    "FromContext",
    "Tool",
    "ToolError",
    "arun_tools",
    "effect_key",
    "read_output",
    "run_tools",
    "settle",
    "tool",
    "unknown_effects",
]
