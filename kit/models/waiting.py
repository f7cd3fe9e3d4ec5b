"""Waiting for a model: it ends when the run is stopped, and does not count towards a row's timeout."""

import asyncio
import threading
import time
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from kit import context
from kit.errors import Halt, KitError

STEP_SECONDS = 0.05

_credited_until: WeakKeyDictionary[context.RunningRow, float] = WeakKeyDictionary()
_lock = threading.Lock()


class Stopped(KitError):
    """The evaluation that this row belongs to has ended."""


def halt_if_stopped() -> None:
    here = context.current()
    stopped = (here.supervision and here.supervision.stop.is_set()) or (here.cancelled and here.cancelled.is_set())
    if stopped or (here.row and here.row.abandoned):
        raise Halt(Stopped("The run was stopped."))


def credit(since: float) -> None:
    """Add the time since then to what the row has waited. Branches that wait together count once."""
    if row := context.current().row:
        with _lock:
            now = time.monotonic()
            row.waited += now - max(since, _credited_until.get(row, since))
            _credited_until[row] = now


def wait(seconds: float) -> None:
    for step in _steps(seconds):
        time.sleep(step)


async def await_for(seconds: float) -> None:
    for step in _steps(seconds):
        await asyncio.sleep(step)


def _steps(seconds: float) -> Iterator[float]:
    end = time.monotonic() + seconds
    while (now := time.monotonic()) < end:
        halt_if_stopped()
        yield min(STEP_SECONDS, end - now)
        credit(now)
