"""One attempt at a node, and the journal that lets the next attempt skip what this one finished.

LangGraph resumes a node from its top. Finished model and tool calls are therefore noted in memory, and written out only
when the node is about to pause or to cause an effect. A node that does neither writes nothing.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kit import context
from kit.errors import KitError
from kit.private.langgraph.tasks import Task, current_task
from kit.runtime.intents import intent_key
from kit.runtime.records import Records, records_of
from kit.runtime.tools.failures import Failure
from kit.runtime.tools.running import inside_call, running_call
from kit.runtime.tools.siblings import Siblings
from kit.runtime.tools.values import digest, jsonable

FORMAT = 1
PARALLEL_START_SECONDS = 0.5

_lock = threading.Lock()


class _Memory:
    def __init__(self) -> None:
        self.occurrences: Counter[str] = Counter()
        self.names: set[str] = set()
        self.unwritten: dict[str, Callable[[], dict[str, Any]]] = {}
        self.siblings: dict[str, Siblings] = {}
        self.writing = threading.Lock()
        self.paused = False


class Attempt:
    def __init__(self, task: Task, records: Records) -> None:
        self.task, self.records = task, records
        self._memory: _Memory = task.scratch.setdefault(f"kit_attempt_{task.attempt}", _Memory())

    @property
    def siblings(self) -> Siblings:
        return self._memory.siblings.setdefault(running_call().key, Siblings())

    def name_call(self, *request: Any) -> str:
        """A key that this call gets again in every attempt, and that a second, equal call does not share."""
        same = digest(running_call().key, request)
        with _lock:
            self._memory.occurrences[same] += 1
            self._memory.names.add(name := digest(same, self._memory.occurrences[same]))
        return name

    def makes_call(self, name: str) -> bool:
        """Whether this attempt has made that call, or is about to in a parallel thread."""
        deadline = time.monotonic() + PARALLEL_START_SECONDS
        while name not in self._memory.names and time.monotonic() < deadline:
            time.sleep(0.01)
        return name in self._memory.names

    @contextmanager
    def inside(self, key: str, used: list[str]) -> Iterator[None]:
        """Calls made by a call are counted apart, so that replaying it leaves the others their keys."""
        with inside_call(key=key), self.task.counting(used):
            yield

    def recall(self, key: str) -> dict[str, Any] | None:
        return readable(self.records.get(self.task.thread_id, self.record_name(key)))

    def note(self, key: str, entry: Callable[[], dict[str, Any]]) -> None:
        self._memory.unwritten[key] = entry
        if self._memory.paused:  # a parallel call that finished after the pause
            self.write_journal()

    def pause(self) -> None:
        self._memory.paused = True
        self.write_journal()

    def write_journal(self) -> None:
        with self._memory.writing:
            for key in list(self._memory.unwritten):
                if entry := self._memory.unwritten[key]():
                    self.records.claim(self.task.thread_id, self.record_name(key), {"format": FORMAT, **entry})
                del self._memory.unwritten[key]

    def effect_key(self, name: str) -> str:
        return intent_key(self.task, self.records, name)

    def unpack(self, entry: dict[str, Any]) -> Any:
        self.task.skip(entry["used"])
        value = self.task.saver.serde.loads_typed(tuple(entry["result"]))
        return Failure(value) if entry["failed"] else value

    def record_name(self, key: str) -> str:
        return f"step:{digest(self.task.namespace, key)}"


def current_attempt() -> Attempt | None:
    """None where nothing can pause or resume: outside a graph, without records, or in a row with no effects."""
    task, row = current_task(), context.current().row
    if task is None or (row and not (row.allow_effects or row.real_tools)):
        return None
    records = records_of(task.saver)
    return None if records is None else Attempt(task, records)


def pack(saver: Any, value: Any, used: list[str]) -> dict[str, Any]:
    """A result as the saver stores it or, failing that, as a model would read it."""
    failed = isinstance(value, Failure)
    try:
        result, exact = saver.serde.dumps_typed(dict(value) if failed else value), True
    except TypeError, ValueError, KitError:
        result, exact = saver.serde.dumps_typed(jsonable(value)), False
    return {"result": list(result), "exact": exact, "failed": failed, "used": used}


def readable(record: dict[str, Any] | None) -> dict[str, Any] | None:
    if record and record["format"] > FORMAT:
        raise KitError(f"A tool record has format {record['format']}, and this kit reads {FORMAT}. Upgrade the kit.")
    return record
