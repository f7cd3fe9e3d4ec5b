"""`kit.tool`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, overload

from langchain_core.tools import BaseTool

from kit.errors import KitError
from kit.models import hooks
from kit.models.chat_calls import ChatExchange
from kit.private.dspy import tools as dspy_tools
from kit.runtime import resuming
from kit.runtime.tools import predictions, react
from kit.runtime.tools.wrapper import Tool


@overload
def tool(function: Callable[..., Any], **options: Any) -> Tool: ...
@overload
def tool(function: None = None, **options: Any) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    *,
    once: bool = False,
    approve: bool = False,
    stand_in: Callable[..., Any] | None = None,
    **options: Any,
) -> Any:
    """Wrap a function for a plain node, `dspy.ReAct`, `ToolNode` or `create_agent`. Also works as a decorator.

    once: record the intent, then the result, so that a retry or a resume does not repeat the effect.
    approve: pause for a person before each call. Implies `once`.
    stand_in: what runs in place of a `once` tool in an evaluation, a compile or a replay.
    Further options: `timeout` (seconds), `max_output` (characters), `name`, `description` and `schema` (JSON schema,
    for a function that takes `**arguments`). A call that fails returns a `Failure`.
    """
    if function is None:
        return partial(tool, once=once, approve=approve, stand_in=stand_in, **options)
    if isinstance(function, BaseTool):
        options = {"name": function.name, "description": function.description, **options}
        function = _function_of(function)
    _install_hooks()
    return Tool.of(function, once=once, approve=approve, stand_in=stand_in, **options)


def _function_of(wrapped: BaseTool) -> Callable[..., Any]:
    if function := getattr(wrapped, "func", None) or getattr(wrapped, "coroutine", None):
        return function
    raise KitError(f"{wrapped.name} is a tool with no plain function inside. Give kit.tool a function that calls it.")


@cache
def _install_hooks() -> None:
    resuming.install()
    dspy_tools.describe_tools(react.describe)
    dspy_tools.wrap_react_calls(react.around_call)
    dspy_tools.wrap_adapters(predictions.journalled)
    hooks.install()
    ChatExchange.open_entry = predictions.chat_entry
