"""The event loop on which sync code runs async graphs, metrics and tools.

Async clients belong to the loop that first used them. So there is one loop for the life of the process, and the
caller's own under `on_this_loop`.
"""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from kit import context
from kit.errors import Halt, KitError
from kit.private import httpcore

_ANOTHER_LOOP = ("different event loop", "attached to a different loop", "Event loop is closed")
_starting = threading.Lock()


def wait_for[T](coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Run the coroutine on the kit's loop, or on `loop`."""
    loop = loop or _own_loop()
    if is_running(loop):
        coroutine.close()
        raise KitError("Async code called an async graph synchronously. Use `await program.acall()`.")
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    if row := context.current().row:
        row.cancels.append(future.cancel)
    try:
        return future.result()
    finally:
        future.cancel()


def users_loop() -> asyncio.AbstractEventLoop:
    return context.current().loop or _own_loop()


def wait_for_users[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """`wait_for`, for the user's code. A client that belongs to another loop is no wrong answer, so it halts."""
    try:
        return wait_for(coroutine, users_loop())
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _ANOTHER_LOOP):
            raise
        mend = "From that loop, use `await kit.aevaluate(...)` or `await kit.acompile(...)`; or make the client anew."
        raise Halt(KitError(f"An async client belongs to another event loop ({error}). {mend}")) from error


async def on_this_loop[T](work: Callable[[], T]) -> T:
    """Run an evaluation or a compile in a thread, and the user's async code within it on the running loop."""
    loop, cancelled = asyncio.get_running_loop(), threading.Event()
    # Not the loop's own few threads: the work waits for nodes that need them.
    with ThreadPoolExecutor(1) as thread, context.using(loop=loop, cancelled=cancelled):
        outcome = loop.run_in_executor(thread, copy_context().run, work)
        try:
            return await asyncio.shield(outcome)
        finally:
            cancelled.set()
            while not outcome.done():  # The rows in flight need this loop in order to end.
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([outcome])
            outcome.exception()


def is_blocked(seconds: float = 2.0) -> bool:
    """Whether the loop of the user's async code gets to nothing else in that time."""
    reached = threading.Event()
    users_loop().call_soon_threadsafe(reached.set)
    return not reached.wait(seconds)


def is_running(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the calling code is on that loop."""
    with suppress(RuntimeError):
        return asyncio.get_running_loop() is loop
    return False


def _own_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _started()


@functools.cache
def _started() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # Sync nodes run on this pool, whose default size would cap the rows in flight at a handful.
    loop.set_default_executor(ThreadPoolExecutor(max_workers=1024))
    httpcore.keep_connections_apart(functools.partial(is_running, loop))
    os.register_at_fork(after_in_child=_started.cache_clear)  # A child has the loop, but not its thread.
    threading.Thread(target=_serve, args=[loop], name="kit-event-loop", daemon=True).start()
    return loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # A task's own; asyncio also hands it to whoever waits.
            loop.run_forever()
