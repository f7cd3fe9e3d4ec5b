"""Which threads have a live run. The marks are locks, so they vanish with a process that is killed."""

import hashlib
import threading
import time
from abc import ABC, abstractmethod
from typing import Any


class Presence(ABC):
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked child must: it inherits no lock."""
        self._mutex = threading.RLock()
        self._runs: dict[str, list[Any]] = {}

    def runs_here(self, thread_id: str) -> list[Any]:
        return list(self._runs.get(thread_id, ()))

    def enter(self, thread_id: str, run: Any, *, alone: bool) -> bool:
        """Mark a run as live. With `alone`, only if no other is."""
        slot = slot_of(thread_id)
        with self._mutex:
            if thread_id not in self._runs:
                # Someone who is only looking holds the lock for an instant, so try more than once.
                if alone and not any(self._try_after(delay, slot) for delay in (0, 0.005, 0.02)):
                    return False
                self._share(slot)
            elif alone:
                return False
            self._runs.setdefault(thread_id, []).append(run)
            return True

    def leave(self, thread_id: str, run: Any) -> None:
        with self._mutex:
            if run in self._runs.get(thread_id, ()):
                self._runs[thread_id].remove(run)
                if not self._runs[thread_id]:
                    del self._runs[thread_id]
                    self._unlock(slot_of(thread_id))

    def is_running(self, thread_id: str) -> bool:
        slot = slot_of(thread_id)
        with self._mutex:
            if thread_id in self._runs or not self._try_alone(slot):
                return True
            self._unlock(slot)
            return False

    def running(self, thread_ids: list[str]) -> list[str]:
        return [thread_id for thread_id in thread_ids if self.is_running(thread_id)]

    def _try_after(self, delay: float, slot: int) -> bool:
        if delay:
            time.sleep(delay)
        return self._try_alone(slot)

    @abstractmethod
    def _try_alone(self, slot: int) -> bool:
        """Take the slot's exclusive lock if it is free."""

    @abstractmethod
    def _share(self, slot: int) -> None:
        """Hold the slot's shared lock, giving up the exclusive one."""

    @abstractmethod
    def _unlock(self, slot: int) -> None: ...


def slot_of(thread_id: str) -> int:
    return int.from_bytes(hashlib.blake2b(thread_id.encode(), digest_size=7).digest())
