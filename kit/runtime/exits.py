"""Ending a run with a named `status`, also when a model's reply cannot be parsed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import dspy
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.types import Command

from kit.private.langgraph.graphs import sync_and_async
from kit.private.langgraph.tasks import as_runnable

RUNNING = "running"
UNREADABLE = "unreadable reply"
TOO_LONG = "prompt too long"

Default = Mapping[str, Any] | Callable[[Any], Any]
_NO_USABLE_REPLY = (dspy.AdapterParseError, dspy.ContextWindowExceededError)


def guarded(node: Any, default: Default | None = None) -> Runnable[Any, Any]:
    """The same node, which also sets `status`: `RUNNING`, or `UNREADABLE` or `TOO_LONG` in place of raising.

    With a `default`, an update or a function of the state, it returns that on failure and leaves `status` alone, as
    parallel nodes must. An outage is still raised, since the run can be resumed once it has passed.
    """
    inner = as_runnable(node)

    def succeeded(update: Any) -> Any:
        return _still_running(update) if default is None else update

    def failed(state: Any, error: Exception) -> Any:
        if default is None:
            return {"status": UNREADABLE if isinstance(error, dspy.AdapterParseError) else TOO_LONG}
        return default(state) if callable(default) else dict(default)

    def run(state: Any, config: RunnableConfig) -> Any:
        try:
            return succeeded(inner.invoke(state, config))
        except _NO_USABLE_REPLY as error:
            return failed(state, error)

    async def arun(state: Any, config: RunnableConfig) -> Any:
        try:
            return succeeded(await inner.ainvoke(state, config))
        except _NO_USABLE_REPLY as error:
            return failed(state, error)

    return sync_and_async(run, arun, inner.get_name())


def proceed(state: Any) -> Literal["next", "exit"]:
    """A router that exits once any node has set a `status` other than `RUNNING`."""
    status = state["status"] if isinstance(state, Mapping) else state.status
    return "next" if status == RUNNING else "exit"


def _still_running(update: Any) -> Any:
    if isinstance(update, Command):
        return replace(update, update=_still_running(update.update))
    return {"status": RUNNING, **dict(update or {})}
