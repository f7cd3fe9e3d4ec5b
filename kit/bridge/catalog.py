"""Matching a predictor's call to the slot that tunes it."""

import hashlib
import inspect
import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kit.bridge.slots import Sighting, Slot, field_types
from kit.errors import Halt, KitError

logger = logging.getLogger(__name__)


class ProgramMismatch(KitError):
    """The graph is not the one that the program was tuned for."""


class Catalog:
    """The predictors seen in this process, shared by every copy of a program. It goes on learning as rows run."""

    def __init__(self, slots: Iterable[Slot] = ()) -> None:
        self.slots = list(slots)
        self.late: list[Slot] = []
        self.escaped: set[str] = set()
        self.visited: set[str] = set()
        self._index = {(slot.base, slot.holder): slot for slot in self.slots}
        self._lock = threading.Lock()
        self._expecting = 0

    @contextmanager
    def discovering(self) -> Iterator[None]:
        """A block in which a new predictor is no surprise, because it will be taken on."""
        self._expecting += 1
        try:
            yield
        finally:
            self._expecting -= 1

    def match(self, sighting: Sighting) -> Slot | None:
        key = (sighting.base, sighting.holder)
        with self._lock:
            if (slot := self._index.get(key)) is None:
                slot = Slot.first_seen(sighting)
                if any(other.base == slot.base for other in self._index.values()):
                    slot.name = f"{slot.base}@{slot.holder}"
                self._index[key] = slot
                self.late.append(slot)
                if self.slots and not self._expecting:
                    logger.warning("The predictor %s appeared after discovery; it is not being tuned.", slot.name)
        slot.learn(sighting)
        return slot

    def sources(self, functions: dict[str, Any]) -> dict[str, str]:
        return {node: source_hash(functions[node]) for node in sorted(self.visited & functions.keys())}


class FrozenCatalog(Catalog):
    """The predictors of a finished program. A call that differs from what was tuned is an error."""

    def __init__(self, slots: list[Slot], sources: dict[str, str], functions: dict[str, Any]) -> None:
        super().__init__(slots)
        self._sources = sources
        self._functions = functions
        self._by_base = defaultdict(list)
        for slot in slots:
            self._by_base[slot.base].append(slot)
        self._untuned: set[tuple[str, str]] = set()

    def sources(self, functions: dict[str, Any]) -> dict[str, str]:
        return self._sources

    def match(self, sighting: Sighting) -> Slot | None:
        candidates = self._by_base.get(sighting.base, [])
        if not sighting.node:  # A router that `update_state` runs belongs to no node.
            candidates = [slot for slot in self.slots if slot.base.endswith(sighting.base)]
        slot = _choose(candidates, sighting)
        if slot is None:
            self._admit_untuned(sighting)
        elif slot.types and (name := slot.retyped_field(sighting)):
            now = field_types(sighting.signature)[name]
            raise mismatch(f"Field {name} of {slot.name} was {slot.types.get(name)} and is now {now}.")
        return slot

    def _admit_untuned(self, sighting: Sighting) -> None:
        """Let through a predictor on a branch that no row took; refuse one that an edit brought."""
        if (sighting.base, sighting.holder) in self._untuned:
            return
        node = sighting.node
        neighbours = [slot for slot in self.slots if slot.node == node]
        edited = node in self._sources and self._sources[node] != source_hash(self._functions.get(node))
        if edited or any(_same_holder(slot.holder, sighting.holder) for slot in neighbours):
            saved = ", ".join(slot.name for slot in neighbours) or "none"
            raise mismatch(f"The predictor {sighting.base} is not in the program, which has for that node: {saved}.")
        self._untuned.add((sighting.base, sighting.holder))
        logger.warning("No row reached %s during the compile, so it keeps its own prompt.", sighting.base)


def _choose(candidates: list[Slot], sighting: Sighting) -> Slot | None:
    # Looking for the holder is the slow part, and only a tie needs it.
    worded_alike = [slot for slot in candidates if slot.instructions in (None, sighting.instructions)]
    if len(worded_alike) == 1 and (len(candidates) == 1 or worded_alike[0].instructions is not None):
        return worded_alike[0]
    return next((slot for slot in candidates if slot.holder == sighting.holder), None)


def _same_holder(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def mismatch(difference: str) -> Halt:
    return Halt(ProgramMismatch(f"{difference} Compile the graph again, or undo the change."))


def source_hash(function: Any) -> str:
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):
        return ""
    return hashlib.sha256("".join(source.split()).encode()).hexdigest()[:16]
