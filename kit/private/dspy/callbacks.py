"""The patches of DSPy that tracing needs."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import dspy
from dspy.utils import callback
from dspy.utils.parallelizer import ParallelExecutor


@cache
def wrap_parallel_work(wrap: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> None:
    """Pass the function of every `.batch()` and `dspy.Parallel` through `wrap`, in the thread that starts it."""
    execute = ParallelExecutor.execute

    @wraps(execute)
    def execute_wrapped(self: ParallelExecutor, function: Callable[[Any], Any], data: Any) -> Any:
        return execute(self, wrap(function), data)

    ParallelExecutor.execute = execute_wrapped


@cache
def spare_adapters(kind: type[callback.BaseCallback]) -> None:
    """Keep adapters from calling callbacks of this kind. DSPy's dispatch alone costs as much as recording a span."""
    active = callback._get_active_callbacks

    def active_for(instance: object) -> list[callback.BaseCallback]:
        callbacks = active(instance)
        if callbacks and isinstance(instance, dspy.Adapter):
            return [each for each in callbacks if not isinstance(each, kind)]
        return callbacks

    callback._get_active_callbacks = active_for
