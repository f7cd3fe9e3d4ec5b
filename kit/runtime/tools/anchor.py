"""What makes a node's run the same intent after a retry, a resume, a crash or an edit of the state."""

import time

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from kit import context
from kit.errors import KitError
from kit.private.langgraph.tasks import Task
from kit.runtime.ledger import Records
from kit.runtime.tools.values import digest

CHECKPOINT_WAIT_SECONDS = 30


def anchor(task: Task, records: Records) -> str:
    """A name for the task, given only once the checkpoints that it comes from are safe from a crash."""
    levels = task.namespace.split("|")
    for depth in range(1, len(levels)):
        records.claim(task.thread_id, f"nested:{'|'.join(levels[:depth])}", True)
    if context.current().row:  # its thread ends with its process anyway
        return digest(task.thread_id, task.namespace)
    saved = [_when_saved(task, namespace, checkpoint) for namespace, checkpoint in task.checkpoints.items()]
    if len(levels) > 1:
        return digest(task.thread_id, task.namespace)
    return digest(task.thread_id, _before_edits(task, records, saved[0]), task.position)


def _when_saved(task: Task, namespace: str, checkpoint: str) -> CheckpointTuple | None:
    deadline = time.monotonic() + CHECKPOINT_WAIT_SECONDS
    place = {"thread_id": task.thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint}
    while (saved := task.saver.get_tuple({"configurable": place})) is None:
        if isinstance(task.saver, InMemorySaver):  # a crash would lose its records too
            break
        if time.monotonic() > deadline:
            raise KitError(
                f"The step before this one was not saved, so thread {task.thread_id!r} caused no effect. "
                "Another run may have moved the thread on, the disk may be full, or an async node may have blocked "
                "the saver by calling the tool without `await tool.acall(...)`. Resume the thread to go on."
            )
        time.sleep(0.005)
    return saved


def _before_edits(task: Task, records: Records, saved: CheckpointTuple | None) -> str:
    """`update_state` gives a paused node a new checkpoint and task id, but what the node has done stays done."""
    (own,) = task.checkpoints.values()
    if saved is None or saved.metadata.get("source") != "update":
        return own
    origin = own
    while saved and saved.metadata.get("source") == "update" and saved.parent_config:
        origin = saved.parent_config["configurable"]["checkpoint_id"]
        saved = task.saver.get_tuple(saved.parent_config)
    return records.claim(task.thread_id, f"origin:{own}", origin) or origin  # kept, since pruning may drop the parents
