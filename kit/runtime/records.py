"""Where a checkpointer keeps its tools' records."""

import threading
from typing import Any, Protocol

from langgraph.checkpoint.memory import InMemorySaver

ANSWERED = "answered:"  # Before a pause's id: a node has taken its answer, and would ignore a second.
ORIGIN = "origin:"  # Before an edited checkpoint's id: the checkpoint that began its step.
_lock = threading.Lock()


class Records(Protocol):
    def get(self, thread_id: str, key: str) -> Any: ...

    def claim(self, thread_id: str, key: str, value: Any) -> Any: ...

    def swap(self, thread_id: str, key: str, old: Any, new: Any) -> bool: ...

    def items(self, thread_id: str) -> Any: ...


def records_of(saver: Any) -> Records | None:
    """None for a stock durable saver: it has no compare-and-swap, and records in memory would not last as it does."""
    return _MemoryRecords(saver) if isinstance(saver, InMemorySaver) else getattr(saver, "records", None)


class _MemoryRecords:
    """Kept among the saver's writes, so that its clones share them and deleting a thread deletes them."""

    def __init__(self, saver: InMemorySaver) -> None:
        self._writes: Any = saver.writes

    def get(self, thread_id: str, key: str) -> Any:
        return self._writes.get(_slot(thread_id), {}).get(key)

    def claim(self, thread_id: str, key: str, value: Any) -> Any:
        with _lock:
            existing = self.get(thread_id, key)
            self._writes[_slot(thread_id)].setdefault(key, value)
            return existing

    def swap(self, thread_id: str, key: str, old: Any, new: Any) -> bool:
        with _lock:
            if self.get(thread_id, key) != old:
                return False
            self._writes[_slot(thread_id)][key] = new
            return True

    def items(self, thread_id: str) -> dict[str, Any]:
        return dict(self._writes.get(_slot(thread_id), {}))


def _slot(thread_id: str) -> tuple[str, str, str]:
    return (thread_id, "kit:records", "")
