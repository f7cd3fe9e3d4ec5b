"""One row a thread: its version, which makes every write a compare and swap, and what a listing shows."""

import itertools
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from kit.private.langgraph.checkpoints import CALLED_TASK_PREFIX, has_next_step, time_of
from kit.runtime.checkpoints.database import Database
from kit.runtime.checkpoints.errors import ThreadConflict, Unstorable

WRITER = "__kit_writer"
STATUSES = ("running", "waiting", "failed", "stopped", "done")

_writes = itertools.count()
# Hops along the index from one id to the next, so its cost follows the threads and not their checkpoints.
_EVERY_ID = """SELECT MIN(thread_id) FROM checkpoints
    UNION ALL SELECT (SELECT MIN(thread_id) FROM checkpoints WHERE thread_id > id) FROM ids WHERE id IS NOT NULL"""
_SUMMARIES = """WITH RECURSIVE ids(id) AS ({ids}), heads AS MATERIALIZED (
        SELECT id, (SELECT MAX(checkpoint_id) FROM checkpoints WHERE thread_id = id AND checkpoint_ns = '') AS latest
        FROM ids)
    SELECT id, latest, program, CASE WHEN head = latest THEN unfinished END, {paused}, {failed}
    FROM heads LEFT JOIN kit_threads ON thread_id = id WHERE latest IS NOT NULL ORDER BY latest DESC"""
# A pause or an error stays stored after its node has got past it, or an error handler has taken over: any other
# write of that task shows this. Those of a called task count only once they reach the node that called it.
_HAS_OPEN = f"""EXISTS (SELECT 1 FROM {{writes}} w
    WHERE w.thread_id = id AND w.checkpoint_ns = '' AND w.checkpoint_id = latest AND w.channel = '{{channel}}'
    AND substr(w.task_path, 1, {len(CALLED_TASK_PREFIX)}) <> '{CALLED_TASK_PREFIX}'
    AND NOT EXISTS (SELECT 1 FROM {{writes}} o WHERE o.thread_id = w.thread_id AND o.checkpoint_ns = ''
        AND o.checkpoint_id = w.checkpoint_id AND o.task_id = w.task_id AND o.idx >= 0))"""
_ADVANCE = """UPDATE kit_threads SET writer = ?, stamp = ?, program = ?, graph = COALESCE(?, graph)
    WHERE thread_id = ? AND (writer = ? OR stamp = ?)"""
_BEGIN = """INSERT INTO kit_threads (writer, stamp, program, graph, thread_id) VALUES (?, ?, ?, ?, ?)
    ON CONFLICT DO NOTHING"""


@dataclass(eq=False)
class Writer:
    """A run's right to write: it lasts until anyone else writes to the thread."""

    thread_id: str
    id: str
    stamp: str | None
    program: str | None
    graph: str | None = None
    has_written: bool = False
    unstorable: Unstorable | None = None
    message_logs: dict[str, Any] = field(default_factory=dict)  # The `kit.Messages` channels of the run's graph.


@dataclass(frozen=True)
class ThreadSummary:
    id: str
    status: str
    updated: datetime
    program: str | None


class Index:
    def __init__(self, saver: Database) -> None:
        self._saver = saver

    def graph_of(self, thread_id: str) -> str | None:
        """The stored identity of the graph that last ran the thread."""
        rows = self._saver.query("SELECT graph FROM kit_threads WHERE thread_id = ?", thread_id)
        return rows[0][0] if rows else None

    def writer(self, thread_id: str, writer_id: str) -> Writer:
        rows = self._saver.query("SELECT stamp, program FROM kit_threads WHERE thread_id = ?", thread_id)
        return Writer(thread_id, writer_id, *(rows[0] if rows else (None, None)))

    def is_current(self, writer: Writer) -> bool:
        rows = self._saver.query("SELECT writer, stamp FROM kit_threads WHERE thread_id = ?", writer.thread_id)
        return not rows or rows[0][0] == writer.id or rows[0][1] == writer.stamp

    def advance(self, writer: Writer) -> None:
        """Within a transaction: take the thread for this write, or refuse it."""
        mark = (writer.id, f"{writer.id}-{next(_writes)}", writer.program, writer.graph, writer.thread_id)
        if self._saver.execute(_ADVANCE, *mark, writer.id, writer.stamp):
            return
        is_new = writer.stamp is None and not writer.has_written  # Otherwise a missing row means a deleted thread.
        if not (is_new and self._saver.execute(_BEGIN, *mark)):
            raise conflict(writer.thread_id)

    def touch(self, thread_id: str) -> None:
        """Within a transaction: take the thread for a write that belongs to no run."""
        self._saver.execute(
            "INSERT INTO kit_threads (thread_id, writer, stamp) VALUES (?, '', ?) "
            "ON CONFLICT (thread_id) DO UPDATE SET writer = '', stamp = excluded.stamp",
            thread_id,
            uuid.uuid4().hex,
        )

    def set_head(self, thread_id: str, checkpoint: Checkpoint) -> None:
        update = "UPDATE kit_threads SET head = ?, unfinished = ? WHERE thread_id = ?"
        self._saver.execute(update, checkpoint["id"], int(has_next_step(checkpoint)), thread_id)

    def summaries(self, thread_id: str | None = None) -> list[ThreadSummary]:
        """Every thread, or just one, latest first. No checkpoint is opened, unless a stock saver wrote it."""
        ids, parameters = (_EVERY_ID, ()) if thread_id is None else ("SELECT CAST(? AS TEXT)", (thread_id,))
        paused, failed = (
            _HAS_OPEN.format(writes=self._saver.writes_table, channel=name) for name in (INTERRUPT, ERROR)
        )
        rows = self._saver.query(_SUMMARIES.format(ids=ids, paused=paused, failed=failed), *parameters)
        statuses = {name: self._status(name, *flags) for name, _, _, *flags in rows}
        running = self._saver.presence.running([name for name, status in statuses.items() if status != "done"])
        statuses |= dict.fromkeys(running, "running")
        return [
            ThreadSummary(name, statuses[name], datetime.fromtimestamp(time_of(head), UTC), program)
            for name, head, program, *_ in rows
        ]

    def _status(self, thread_id: str, unfinished: int | None, paused: bool, failed: bool) -> str:
        if unfinished is None:
            head = self._saver.get({"configurable": {"thread_id": thread_id}})
            unfinished = head is not None and has_next_step(head)
        if not (unfinished or paused):
            return "done"
        return "failed" if failed else "waiting" if paused else "stopped"


def conflict(thread_id: str) -> ThreadConflict:
    return ThreadConflict(
        f"Thread {thread_id!r} was changed by another run after this one read it, so this write was refused and "
        "the other run's work is kept. Earlier steps of this run are stored, so read the thread before sending "
        "its input again."
    )
