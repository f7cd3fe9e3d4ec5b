"""Carries budgets and meters into threads and thread pools, which copy no context variables."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from typing import Any

from kit import context


def install() -> None:
    start = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @wraps(start)
    def start_in_context(thread: threading.Thread) -> None:
        context.pass_to(thread)
        start(thread)

    @wraps(submit)
    def submit_in_context(
        pool: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        # Subclasses that run jobs in other interpreters pickle them, which a context cannot survive.
        if type(pool).__name__ == "InterpreterPoolExecutor":
            return submit(pool, job, *args, **kwargs)
        return submit(pool, context.job_of(context.current())(job), *args, **kwargs)

    threading.Thread.start = start_in_context  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_in_context  # type: ignore[method-assign, assignment]
