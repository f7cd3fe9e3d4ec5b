"""Mini harness, 2 of 3: three ways to keep what an agent has seen. The loop needs only `append` and `view`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

Message = dict[str, Any]


class History(Protocol):
    def append(self, message: Message) -> None: ...

    def view(self) -> list[Message]:
        """What the model is shown next."""


@dataclass
class Linear:
    """The record is the prompt. Nothing is simpler to debug, and it grows until it no longer fits."""

    messages: list[Message] = field(default_factory=list)

    def append(self, message: Message) -> None:
        self.messages.append(message)

    def view(self) -> list[Message]:
        return list(self.messages)


class Condensation(NamedTuple):
    """An event that says: in the view, `summary` stands for the `length` messages after the pinned ones."""

    length: int
    summary: str


class EventLog:
    """The record only grows, and the prompt is worked out from it. Forgetting is one more event, so nothing is lost.

    Once the view is over `limit` messages, about its older half is summarized. The first `pinned` always stay.
    """

    def __init__(self, summarize: Callable[[list[Message]], str], limit: int = 20, pinned: int = 1) -> None:
        if limit < pinned + 3:
            raise ValueError(f"The limit must be at least {pinned + 3}: pinned messages, a summary, a call, a result.")
        self.summarize, self.limit, self.pinned = summarize, limit, pinned
        self.events: list[Message | Condensation] = []
        self._view: list[Message] = []
        self._subscribers: list[Callable[[Message | Condensation], object]] = []

    def subscribe(self, listener: Callable[[Message | Condensation], object]) -> None:
        """A display, a file on disk or a monitor: each hears of every event, and the loop knows none of them."""
        self._subscribers.append(listener)

    def record(self, event: Message | Condensation) -> None:
        """Recording another log's events rebuilds its view, without summarizing again."""
        self.events.append(event)
        if isinstance(event, Condensation):
            summary = {"role": "user", "content": f"Summary of earlier steps: {event.summary}"}
            self._view[self.pinned : self.pinned + event.length] = [summary]
        else:
            self._view.append(event)
        for listener in self._subscribers:
            listener(event)

    def append(self, message: Message) -> None:
        self.record(message)
        if len(self._view) > self.limit:
            self._condense()

    def view(self) -> list[Message]:
        return list(self._view)

    def _condense(self) -> None:
        # Providers refuse a tool's result without its call, so what stays never starts with one.
        cuts = [n for n in range(self.pinned + 2, len(self._view)) if self._view[n]["role"] != "tool"]
        if cuts:
            half = len(self._view) - (self.limit - self.pinned) // 2
            old = self._view[self.pinned : next((cut for cut in cuts if cut >= half), cuts[-1])]
            self.record(Condensation(len(old), self.summarize(old)))


class Entry(NamedTuple):
    parent: int | None
    message: Message


@dataclass
class Tree:
    """Each message points to the one before, and the prompt is the path to `head`. A dead end can be left behind."""

    entries: list[Entry] = field(default_factory=list)
    head: int | None = None

    def append(self, message: Message) -> None:
        self.entries.append(Entry(self.head, message))
        self.head = len(self.entries) - 1

    def view(self) -> list[Message]:
        path, at = [], self.head
        while at is not None:
            at, message = self.entries[at]
            path.append(message)
        return path[::-1]

    def branch(self, entry: int) -> None:
        """Carry on from an earlier entry, or from the end of another branch."""
        if not 0 <= entry < len(self.entries):
            raise IndexError(f"There is no entry {entry}; the tree has {len(self.entries)}.")
        self.head = entry

    def leaves(self) -> list[int]:
        return sorted(set(range(len(self.entries))) - {entry.parent for entry in self.entries})
