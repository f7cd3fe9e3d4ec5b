"""Pruning and forking threads."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING

from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple

from kit.errors import KitError
from kit.private.langgraph.checkpoints import NULL_TASK_ID, has_next_step
from kit.runtime.checkpoints.extract import Extract, address
from kit.runtime.checkpoints.index import WRITER, Writer
from kit.runtime.checkpoints.pauses import ANSWERED

if TYPE_CHECKING:
    from kit.runtime.checkpoints.saver import Checkpointer

_RECORDS_OF_TWO_KINDS = "kit_records WHERE thread_id = ? AND (key LIKE ? OR key LIKE ?)"


def prune(saver: Checkpointer, thread_ids: Sequence[str], strategy: str) -> list[str]:
    """Keep only what each thread needs to go on, or delete it. Running threads are left alone; returns the others."""
    if isinstance(thread_ids, str) or strategy not in ("keep_latest", "delete"):
        raise KitError("Pruning takes a list of thread ids, and the strategy 'keep_latest' or 'delete'.")
    pruned = [str(thread_id) for thread_id in thread_ids if _prune_one(saver, str(thread_id), strategy)]
    saver.reclaim_space()
    return pruned


def _prune_one(saver: Checkpointer, thread_id: str, strategy: str) -> bool:
    # A run that starts after this check waits for the transaction at its first write.
    writer = saver.index.writer(thread_id, uuid.uuid4().hex)
    if saver.presence.is_running(thread_id):
        return False
    with saver.transaction(flush=False):
        saver.execute("UPDATE kit_threads SET stamp = stamp WHERE thread_id = ?", thread_id)
        if not saver.index.is_current(writer):
            return False
        if strategy == "delete":
            saver.delete_thread(thread_id)
        elif head := saver.get_tuple(address(thread_id)):
            _keep_latest(saver, head, writer)
    return True


def _keep_latest(saver: Checkpointer, head: CheckpointTuple, writer: Writer) -> None:
    thread_id = writer.thread_id
    kept = extract(saver, head)
    for table in saver.checkpoint_tables:
        saver.execute(f"DELETE FROM {table} WHERE thread_id = ?", thread_id)
    kept.write_to(saver, thread_id, **{WRITER: writer})
    # The state is the same, so a run that has just read it may still write.
    saver.execute("UPDATE kit_threads SET stamp = COALESCE(?, stamp) WHERE thread_id = ?", writer.stamp, thread_id)
    if not has_next_step(head.checkpoint):
        saver.execute(f"DELETE FROM {_RECORDS_OF_TWO_KINDS}", thread_id, "step:%", f"{ANSWERED}%")


def fork(saver: Checkpointer, source: CheckpointTuple, thread_id: str) -> None:
    original = source.config["configurable"]["thread_id"]
    with saver.transaction():
        if saver.get_tuple(address(thread_id)):
            raise KitError(f"Thread {thread_id!r} already exists. Choose another name for the fork.")
        writer = Writer(thread_id, uuid.uuid4().hex, None, saver.index.writer(original, "").program)
        origin = f"{original}@{source.checkpoint['id']}"
        extract(saver, source).write_to(saver, thread_id, forked_from=origin, **{WRITER: writer})
        # The fork needs the handles to long tool outputs, and to know which pauses are answered. Effects stay behind.
        saver.execute(
            f"INSERT INTO kit_records SELECT ?, key, type, value FROM {_RECORDS_OF_TWO_KINDS} ON CONFLICT DO NOTHING",
            *(thread_id, original, "output:%", f"{ANSWERED}%"),
        )


def extract(saver: Checkpointer, source: CheckpointTuple, *, afresh: bool = False) -> Extract:
    """The thread as it stood at `source`, subgraphs included.

    At the thread's head, the step under way is kept as it is, unless `afresh`. Anywhere else it will run again.
    """
    place = source.config["configurable"]
    thread_id = place["thread_id"]
    chain = {**source.metadata.get("parents", {}), place["checkpoint_ns"]: place["checkpoint_id"]}
    latest = "SELECT checkpoint_ns, MAX(checkpoint_id) FROM checkpoints WHERE thread_id = ? {} GROUP BY checkpoint_ns"
    paths = f"""SELECT task_id, MAX(task_path) FROM {saver.writes_table}
        WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ? GROUP BY task_id"""
    with saver.transaction(write=False):
        heads = dict(saver.query(latest.format(""), thread_id))
        as_it_is = not afresh and all(heads.get(namespace) == id for namespace, id in chain.items())
        if not as_it_is:
            heads = dict(saver.query(latest.format("AND checkpoint_id <= ?"), thread_id, place["checkpoint_id"]))
        kept = Extract()
        for namespace, checkpoint_id in sorted((heads | chain).items()):
            # A namespace with no task id in it belongs to a subgraph that remembers between calls.
            is_needed = namespace in chain or ":" not in namespace
            if not (is_needed or checkpoint_id > chain[""]):
                continue
            if saved := saver.get_tuple(address(thread_id, namespace, checkpoint_id)):
                kept.add(saver, saved, with_writes=as_it_is)
                kept.task_paths.update(saver.query(paths, thread_id, namespace, checkpoint_id))
    return kept


def withdraw_edits(saver: Checkpointer, head: CheckpointTuple, keys: set[str]) -> None:
    """Drop earlier edits of these keys: LangGraph would apply them beside the new ones, and fail on two values."""
    edits = [(key, value) for task_id, key, value in head.pending_writes or () if task_id == NULL_TASK_ID]
    if not any(key in keys for key, _ in edits):
        return
    thread_id = head.config["configurable"]["thread_id"]
    delete = f"DELETE FROM {saver.writes_table} WHERE thread_id = ? AND checkpoint_id = ? AND task_id = ? AND idx >= 0"
    kept = [(key, value) for key, value in edits if key not in keys and key not in WRITES_IDX_MAP]
    with saver.transaction():
        saver.execute(delete, thread_id, head.checkpoint["id"], NULL_TASK_ID)
        saver.put_writes(head.config, kept, NULL_TASK_ID)
