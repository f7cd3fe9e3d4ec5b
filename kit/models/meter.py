"""Watching model calls: in one block of code with `meter`, or in the whole process with `observe`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kit import context
from kit.models.gateway import listeners
from kit.models.hooks import install
from kit.models.usage import Call, Usage


class Meter:
    def __init__(self, keep_calls: bool, once_each: bool) -> None:
        self.usage = Usage()
        self.calls: list[Call] = []
        self.failures: list[BaseException] = []
        self._keep_calls = keep_calls
        self._seen: set[str | None] | None = set() if once_each else None
        self._lock = threading.Lock()

    def record(self, call: Call) -> None:
        with self._lock:
            if self._seen is not None:
                if call.replayed and call.key in self._seen:
                    return
                self._seen.add(call.key)
            self.usage += Usage.of([call])
            if self._keep_calls:
                self.calls.append(call)


@contextmanager
def meter(keep_calls: bool = False, *, once_each: bool = False) -> Iterator[Meter]:
    """Count the DSPy and LangChain chat calls made in the block, and keep the errors that they finally raised.

    With `once_each`, a replay counts only if it is the request's first, so `usage.total` is what a cold cache costs.
    """
    install()
    reading = Meter(keep_calls, once_each)
    with context.using(meters=(*context.current().meters, reading)):
        yield reading


def observe(listener: Callable[[Call], None]) -> Callable[[], object]:
    """Run `listener` after every model call, in the caller's context. Returns the function that stops this."""
    install()
    ticket = object()
    listeners[ticket] = listener
    return lambda: listeners.pop(ticket, None)
