"""Carries the kit's context into threads and thread pools, which copy no context variables, and lets go of threads."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import InterpreterPoolExecutor, ThreadPoolExecutor
from concurrent.futures.thread import _threads_queues
from typing import Any

from kit import context
from kit.private.patching import patch


class Abandoned(BaseException):
    """Raised in a thread that nobody waits for any more."""


@functools.cache
def install() -> None:
    @patch(threading.Thread, "start")
    def start(original: Any, thread: threading.Thread) -> None:
        context.pass_to(thread)
        original(thread)

    @patch(ThreadPoolExecutor, "submit", takes=["fn"])
    def submit(original: Any, pool: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_here = not isinstance(pool, InterpreterPoolExecutor)  # It pickles jobs, which a context cannot survive.
        return original(pool, context.job_of(context.current())(job) if is_here else job, *args, **kwargs)


def abandon(threads: Iterable[threading.Thread]) -> None:
    """End each at its next line of Python. One that is stuck in a system call no longer holds up Python's exit."""
    for thread in threads:
        _threads_queues.pop(thread, None)  # type: ignore[attr-defined]
        if thread.ident and thread.is_alive():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Abandoned))
