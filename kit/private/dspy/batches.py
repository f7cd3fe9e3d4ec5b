"""Carrying context into `.batch()` and `dspy.Parallel`, whose worker threads start with none."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

from dspy.utils.parallelizer import ParallelExecutor

Work = Callable[[Any], Any]


@cache
def wrap_batches(wrap: Callable[[Work, Sequence[Any]], Work]) -> None:
    """Pass the function and the items of every batch through `wrap`, in the thread that starts it."""
    execute = ParallelExecutor.execute

    @wraps(execute)
    def execute_wrapped(self: ParallelExecutor, function: Work, data: Any) -> Any:
        return execute(self, wrap(function, data), data)

    ParallelExecutor.execute = execute_wrapped
