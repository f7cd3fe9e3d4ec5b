"""Giving up on a row that does not return."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context

from kit import context
from kit.errors import Halt, KitError
from kit.models.budget import BudgetExceeded
from kit.models.retries import halt_if_stopped
from kit.private.threads import abandon
from kit.runtime.loop import is_blocked

POLL_SECONDS = 0.1
GRACE_SECONDS = 2.0  # A reply that is nearly here is worth waiting for: once cached, it is not paid for again.


class RowTimeout(Exception):
    """A row ran past `row_timeout`."""


class OutOfTime(BudgetExceeded):
    """A cap on seconds has passed while a row was still running."""


def within_time(work: Callable[[], None], seconds: float | None) -> None:
    """Do the current row's work, on a thread that can be left behind if there is a limit."""
    row = context.current().row
    if seconds is None or row is None:
        return work()
    result: Future[None] = Future()

    def run() -> None:
        try:
            work()
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=copy_context().run, args=[run], daemon=True)
    started = time.monotonic()
    thread.start()
    try:
        while not wait([result], POLL_SECONDS).done:
            if (halt := _reason_to_stop()) and not wait([result], GRACE_SECONDS).done:
                raise halt
            if time.monotonic() - started - row.waited > seconds and not result.done():
                raise _timed_out(seconds, is_async=bool(row.cancels))
    except BaseException:
        row.abandoned = True
        for cancel in row.cancels:
            cancel()
        abandon([thread, *context.threads_of(row)])
        raise
    return result.result()


def _reason_to_stop() -> Halt | None:
    for budget in context.current().budgets:
        if budget.seconds is not None and budget.remaining()["seconds"] == 0:
            error = OutOfTime(f"The budget of {budget.seconds:,} seconds is used up. Raise it and run again.")
            error.budget = budget
            return Halt(error)
    try:
        halt_if_stopped()
    except Halt as halt:
        return halt
    return None


def _timed_out(seconds: float, is_async: bool) -> BaseException:
    if is_async and is_blocked():  # Every other row would time out behind it, through no fault of its own.
        mend = "Move the blocking call out of `async def`, or into `asyncio.to_thread`."
        return Halt(KitError(f"An async node has blocked the event loop past the limit of {seconds:g} s a row. {mend}"))
    return RowTimeout(f"The row was still running after {seconds:g} s. Raise `row_timeout` if it needs longer.")
