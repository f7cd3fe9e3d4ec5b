"""The tool call that the calling code is inside."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from kit import context


class RunningCall(NamedTuple):
    name: str = ""
    key: str = ""  # Its name in the node's journal.
    effect_key: str = ""


def running_call() -> RunningCall:
    return context.current().tool or RunningCall()


def inside_call(**changes: str) -> AbstractContextManager[Any]:
    return context.using(tool=running_call()._replace(**changes))


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
