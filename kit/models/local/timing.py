"""The seconds that a reply would take on an idle machine, however busy this one is."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from kit.models.local.server import thread_count


class _CpuShares:
    """The process's CPU time, shared evenly among the replies that are being written."""

    def __init__(self) -> None:
        self._shares: dict[object, float] = {}
        self._last = 0.0
        self._lock = threading.Lock()

    def start(self, reply: object) -> None:
        with self._lock:
            self._advance()
            self._shares[reply] = 0.0

    def stop(self, reply: object) -> float:
        with self._lock:
            self._advance()
            return self._shares.pop(reply, 0.0)

    def _advance(self) -> None:
        now = time.process_time()
        for reply in self._shares:
            self._shares[reply] += (now - self._last) / len(self._shares)
        self._last = now


_cpu = _CpuShares()


def timed(events: Iterator[Any], report: Callable[[float], object]) -> Iterator[Any]:
    """Pass a reply's events on, and report its seconds before the last. Loading and queueing come before the first."""
    started = 0.0
    try:
        for event in events:
            if event.type == "start":
                started = time.perf_counter()
                _cpu.start(events)
            elif event.type == "end":
                elapsed, worked = time.perf_counter() - started, _cpu.stop(events) / _threads()
                # Other processes inflate only the first, and this one's other threads mostly the second.
                report(elapsed if _has_gpu() else min(elapsed, worked))
            yield event
    finally:
        _cpu.stop(events)


_threads = cache(thread_count)


@cache
def _has_gpu() -> bool:
    import xllamacpp

    return any("GPU" in device["type"].name for device in xllamacpp.get_device_info())
