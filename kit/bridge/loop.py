"""One event loop for the async graphs that sync code runs. Async clients break when they meet a second loop."""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kit.errors import KitError

T = TypeVar("T")

_THREAD_NAME = "kit-event-loop"
_starting = threading.Lock()


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    if threading.current_thread().name == _THREAD_NAME:
        coroutine.close()
        raise KitError("An async node called a program of an async graph synchronously. Use `await program.acall()`.")
    with _starting:
        loop = _loop()
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # Sync nodes run on this pool, whose default size would cap the rows in flight at a handful.
    loop.set_default_executor(ThreadPoolExecutor(max_workers=1024))
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    return loop
