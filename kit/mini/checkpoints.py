"""Mini LangGraph, 2 of 3: a checkpoint is the state between two supersteps, with the work that comes next."""

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1


@dataclass
class Task:
    """One run of one node. What it returned is kept here until the whole superstep is done."""

    node: str
    input: dict[str, Any] | None = None  # What a Send gave it, in place of the state.
    answers: list[Any] = field(default_factory=list)  # One for each `interrupt` that it has got past.
    paused: bool = False
    request: Any = None
    update: dict[str, Any] | None = None  # None until it has finished.
    goto: list[tuple[str, Any]] = field(default_factory=list)  # Nodes that it leads to, each with its Send input.


@dataclass
class Checkpoint:
    values: dict[str, Any]
    tasks: list[Task] = field(default_factory=list)
    arrived: dict[str, list[str]] = field(default_factory=dict)  # For each join, the nodes that have reached it.
    writers: list[str] = field(default_factory=list)  # The nodes of the superstep before.
    parent: int | None = None
    id: int | None = None


class SqliteSaver:
    """The checkpoints of a thread form a tree. The newest is where the thread stands, so a fork is just an insert."""

    def __init__(self, path: str | Path = ":memory:") -> None:
        self._db = sqlite3.connect(path, isolation_level=None)
        [version] = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            self._db.close()
            raise ValueError(f"{path} holds checkpoints of version {version}, and this code reads up to {VERSION}.")
        self._db.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA user_version = {VERSION};
            CREATE TABLE IF NOT EXISTS mini_checkpoints (id INTEGER PRIMARY KEY, thread TEXT, body TEXT);
            CREATE INDEX IF NOT EXISTS mini_checkpoints_by_thread ON mini_checkpoints (thread);
        """)

    def put(self, thread: str, checkpoint: Checkpoint) -> None:
        """Add a checkpoint, or record the progress of its tasks."""
        plain = asdict(checkpoint)
        body = json.dumps(plain)
        if json.loads(body)["values"] != plain["values"]:
            raise TypeError("The state would not come back as it is. Use lists, and dicts whose keys are text.")
        row = (checkpoint.id, thread, body)
        checkpoint.id = self._db.execute("INSERT OR REPLACE INTO mini_checkpoints VALUES (?, ?, ?)", row).lastrowid

    def get(self, thread: str, checkpoint_id: int | None = None) -> Checkpoint | None:
        """The checkpoint with that id, or the newest."""
        found = next((each for each in self.history(thread) if checkpoint_id in (None, each.id)), None)
        if found is None and checkpoint_id is not None:
            raise KeyError(f"The thread {thread!r} has no checkpoint {checkpoint_id!r}.")
        return found

    def history(self, thread: str) -> Iterator[Checkpoint]:
        """Newest first."""
        query = "SELECT id, body FROM mini_checkpoints WHERE thread = ? ORDER BY id DESC"
        for number, body in self._db.execute(query, (thread,)):
            saved = json.loads(body)
            yield Checkpoint(**saved | {"id": number, "tasks": [Task(**task) for task in saved["tasks"]]})

    def close(self) -> None:
        self._db.close()
