"""Watching model calls: in one block of code with `meter`, or in the whole process with `observe`."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kit import context
from kit.models.hooks import install
from kit.models.usage import Call, Usage

logger = logging.getLogger(__name__)

_listeners: dict[object, Callable[[Call], None]] = {}


class Meter:
    def __init__(self, keep_calls: bool) -> None:
        self.usage = Usage()
        self.calls: list[Call] = []
        self.failures: list[BaseException] = []
        self._keep_calls = keep_calls
        self._lock = threading.Lock()

    def record(self, call: Call) -> None:
        with self._lock:
            self.usage += Usage.of([call])
            if self._keep_calls:
                self.calls.append(call)


@contextmanager
def meter(keep_calls: bool = False) -> Iterator[Meter]:
    """Count the DSPy and LangChain chat calls made in the block, and keep the errors that they finally raised."""
    install()
    reading = Meter(keep_calls)
    with context.using(meters=(*context.current().meters, reading)):
        yield reading


def observe(listener: Callable[[Call], None]) -> Callable[[], object]:
    """Run `listener` after every model call, in the caller's context. Returns the function that stops this."""
    install()
    ticket = object()
    _listeners[ticket] = listener
    return lambda: _listeners.pop(ticket, None)


def announce(call: Call) -> None:
    here = context.current()
    for budget in here.budgets:
        budget.record(call)
    for reading in here.meters:
        reading.record(call)
    for listener in list(_listeners.values()):
        try:
            listener(call)
        except Exception:  # a broken listener must not lose a reply that was paid for
            logger.exception("A listener to model calls failed.")
