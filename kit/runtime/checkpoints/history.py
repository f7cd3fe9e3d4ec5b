"""A line about each checkpoint of a thread, kept apart so that listing them opens no state."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from langgraph.checkpoint.base import Checkpoint
from langgraph.pregel import Pregel

from kit.private.langgraph.checkpoints import due_triggers, sent_nodes
from kit.runtime.checkpoints.database import Database
from kit.runtime.checkpoints.extract import FOLDED, address

_LINES = """SELECT c.checkpoint_id, summary FROM checkpoints c
    LEFT JOIN kit_steps s ON s.thread_id = c.thread_id AND s.checkpoint_id = c.checkpoint_id
    WHERE c.thread_id = ? AND checkpoint_ns = '' ORDER BY c.checkpoint_id DESC"""


@dataclass(frozen=True)
class Moment:
    """A checkpoint in a thread's history, with the nodes that were due at it."""

    checkpoint: str
    step: int
    time: datetime
    source: str
    next: tuple[str, ...]


def note_step(database: Database, thread_id: str, checkpoint: Checkpoint, metadata: Any) -> None:
    upsert = "INSERT INTO kit_steps VALUES (?, ?, ?) ON CONFLICT (thread_id, checkpoint_id) DO UPDATE SET summary = ?"
    summary = json.dumps(_summary(checkpoint, metadata))
    database.execute(upsert, thread_id, checkpoint["id"], summary, summary)


def history(database: Database, thread_id: str, graph: Pregel, limit: int | None = None) -> list[Moment]:
    """Latest first."""
    moments: list[Moment] = []
    with database.transaction(write=False):
        for checkpoint_id, stored in database.query(_LINES, thread_id):
            if len(moments) == limit:
                break
            if stored is None and (saved := database.get_tuple(address(thread_id, "", checkpoint_id))):
                stored = json.dumps(_summary(saved.checkpoint, saved.metadata))  # Another saver wrote it.
            if summary := json.loads(stored):
                step, time, source, sent, triggers = summary
                due = [name for name, node in graph.nodes.items() if not set(triggers).isdisjoint(node.triggers)]
                moments.append(Moment(checkpoint_id, step, datetime.fromisoformat(time), source, (*sent, *due)))
    return moments


def _summary(checkpoint: Checkpoint, metadata: Any) -> list[Any] | None:
    if FOLDED in metadata:
        return None
    step, source = metadata.get("step", -1), metadata.get("source", "input")
    return [step, checkpoint["ts"], source, sent_nodes(checkpoint), due_triggers(checkpoint)]
