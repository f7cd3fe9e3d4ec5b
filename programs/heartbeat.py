"""An assistant's one decision, and what it keeps between wakings."""

import time
from dataclasses import asdict, dataclass, field
from typing import Literal, Self

import dspy
from langgraph.store.base import BaseStore

from programs.namespaces import namespace_of

MOST_NOTES = 8
LONGEST_NOTE = 200


class Decide(dspy.Signature):
    """Notify the owner if something is broken or due, unless the notes show that they were told. Otherwise sleep."""

    notes: list[str] = dspy.InputField()
    event: str = dspy.InputField()
    action: Literal["notify", "sleep"] = dspy.OutputField()


@dataclass
class Memory:
    """It never grows past `MOST_NOTES` notes of `LONGEST_NOTE` characters, so neither does the prompt."""

    day: str = ""
    calls: int = 0
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, store: BaseStore, owner: str, today: str) -> Self:
        item = store.get(namespace_of("heartbeat", owner), "memory")
        memory = cls(**item.value) if item else cls()
        return memory if memory.day == today else cls(today, 0, memory.notes)

    def write(self, store: BaseStore, owner: str) -> None:
        self.notes = [note[:LONGEST_NOTE] for note in self.notes[-MOST_NOTES:]]
        store.put(namespace_of("heartbeat", owner), "memory", asdict(self))


def post(store: BaseStore, owner: str, event: str) -> None:
    """Leave an event for a later waking."""
    store.put(namespace_of("inbox", owner), str(time.time_ns()), {"event": event})


def oldest_event(store: BaseStore, owner: str) -> tuple[str, str]:
    """Its key and text, both empty if the inbox is."""
    waiting = store.search(namespace_of("inbox", owner), limit=10_000)
    return min(((item.key, item.value["event"]) for item in waiting), default=("", ""))


def discard(store: BaseStore, owner: str, key: str) -> None:
    store.delete(namespace_of("inbox", owner), key)
