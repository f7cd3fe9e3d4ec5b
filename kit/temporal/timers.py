"""A node that waits."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from langchain_core.runnables import Runnable

from kit import context
from kit.private.langgraph.graphs import sync_and_async

Seconds = Callable[[Any], float]


def timer(seconds: float | Seconds) -> Runnable[Any, Any]:
    """A node that waits for `seconds`, a number or a function of the state.

    On Temporal it is a durable timer, which holds no worker. Locally it sleeps, and in an evaluation it does not wait.
    """

    def length(state: Any) -> float:
        return 0 if context.current().row else max(0, seconds(state) if callable(seconds) else seconds)

    def wait(state: Any) -> None:
        time.sleep(length(state))

    async def await_(state: Any) -> None:
        await asyncio.sleep(length(state))

    node = sync_and_async(wait, await_, "timer")
    vars(node)["kit_timer"] = length
    return node


def length_of(node: Any) -> Seconds | None:
    """None unless the node is a timer."""
    return getattr(node, "kit_timer", None)
