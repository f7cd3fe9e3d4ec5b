"""What makes two calls of a `once` tool one intent, across retries, resumes, crashes and edits of the state.

A task keeps its id until `update_state` gives its step a new checkpoint. The step's tasks then run again under new
ids, and their subgraphs start over. So each graph around a call numbers the equal calls of its step, and after an edit
the nth takes the key that the nth had before.
"""

import itertools
import time

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from kit import context
from kit.errors import KitError
from kit.private.langgraph.node_path import node_path
from kit.private.langgraph.tasks import Task
from kit.runtime.records import ORIGIN, Records
from kit.values import digest

CHECKPOINT_WAIT_SECONDS = 30
RUN = "__kit_run"  # The setting that names a run, on a thread whose runs are all attempts at one job.


def intent_key(task: Task, records: Records, call: str) -> str:
    """The key of the task's call. It is given only once the checkpoints that it comes from are safe from a crash."""
    thread, levels = task.thread_id, task.namespace.split("|")
    known = f"key:{_digest(task.namespace, call)}"
    if key := records.get(thread, known):
        return key
    for depth in range(1, len(levels)):
        records.claim(thread, f"nested:{'|'.join(levels[:depth])}", True)
    if context.current().row:  # Its thread ends with its process, and nobody edits it.
        return _digest(thread, task.namespace, call)

    steps = sorted(task.checkpoints.items(), key=lambda step: -len(step[0]))  # The innermost first.
    origins = [_before_edits(task, records, *step) for step in steps]
    key = _own_key(task, call, steps[0][1])
    earlier = _own_key(task, call, origins[0])
    if (record := records.get(thread, f"effect:{earlier}")) and not records.get(thread, f"numbered:{record['key']}"):
        key = earlier  # Stored by release 0.1, which did not number its calls.
    records.claim(thread, f"numbered:{key}", True)

    # A subgraph that remembers may go on in place of starting over, and how far it has come tells the two apart.
    remembers = any(":" not in level and not level.isdigit() for level in levels)
    place = node_path(task.namespace), [_steps_into_call(task, *step) for step in steps[:-1]] if remembers else None
    scopes = [(checkpoint, origin) for (_, checkpoint), origin in zip(steps, origins, strict=True)]
    if run := task.settings.get(RUN):
        scopes.append((run, thread))
    for checkpoint, origin in scopes:
        number = _number(thread, records, _digest(checkpoint, place, call), key)
        key = records.claim(thread, f"intent:{_digest(origin, place, call, number)}", key) or key
    return records.claim(thread, known, key) or key


def _own_key(task: Task, call: str, checkpoint: str) -> str:
    nested = "|" in task.namespace
    place = (task.namespace,) if nested else (checkpoint, task.position)
    return _digest(_digest(task.thread_id, *place), call)


def _steps_into_call(task: Task, namespace: str, checkpoint: str) -> int | str:
    config = {"configurable": {"thread_id": task.thread_id, "checkpoint_ns": namespace}}
    start = next(task.saver.list(config, filter={"source": "input"}, limit=1), None)
    saved = _when_saved(task, namespace, checkpoint)
    return saved.metadata["step"] - start.metadata["step"] if saved and start else checkpoint


def _number(thread: str, records: Records, equal_calls: str, key: str) -> int:
    def holder(number: int) -> str:
        name = f"number:{equal_calls}:{number}"
        return records.get(thread, name) or records.claim(thread, name, key) or key

    return next(number for number in itertools.count() if holder(number) == key)


def _before_edits(task: Task, records: Records, namespace: str, checkpoint: str) -> str:
    saved = _when_saved(task, namespace, checkpoint)
    while saved and saved.parent_config and saved.metadata.get("source") == "update":
        if records.get(task.thread_id, ORIGIN + checkpoint):  # The kit's savers note it, as pruning drops parents.
            break
        checkpoint = saved.parent_config["configurable"]["checkpoint_id"]
        saved = task.saver.get_tuple(saved.parent_config)
    return records.get(task.thread_id, ORIGIN + checkpoint) or checkpoint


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


def _digest(*parts: object) -> str:
    return digest(parts, 32)
