"""The one patch of DSPy that tracing needs."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from dspy.utils.parallelizer import ParallelExecutor


@cache
def wrap_parallel_work(wrap: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> None:
    """Pass the function of every `.batch()` and `dspy.Parallel` through `wrap`, in the thread that starts it."""
    execute = ParallelExecutor.execute

    @wraps(execute)
    def execute_wrapped(self: ParallelExecutor, function: Callable[[Any], Any], data: Any) -> Any:
        return execute(self, wrap(function), data)

    ParallelExecutor.execute = execute_wrapped
