"""Running blocking work inside an activity."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

BEAT_SECONDS = 1.0


async def in_thread[T](work: Callable[[], T], context: Context, on_cancel: Callable[[], object] = lambda: None) -> T:
    """Send heartbeats until `work` ends. Its thread is a daemon, so a hung call cannot hold up the worker's exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=context.copy().run, args=(run,), daemon=True).start()
    finished = asyncio.wrap_future(outcome)
    try:
        while not (await asyncio.wait([finished], timeout=BEAT_SECONDS))[0]:
            activity.heartbeat()
    except asyncio.CancelledError:
        finished.cancel()
        on_cancel()
        if (why := activity.cancellation_details()) and not why.cancel_requested:  # Routine, so not for the log.
            raise ApplicationError("The worker gave it up.", category=ApplicationErrorCategory.BENIGN) from None
        raise
    return finished.result()
