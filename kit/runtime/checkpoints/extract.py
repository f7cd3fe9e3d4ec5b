"""All that a thread needs to go on from one checkpoint. Pruning, forking and replay each start from this."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple, empty_checkpoint

from kit.private.langgraph.checkpoints import DeltaSnapshot
from kit.runtime.messages import MessageLog

COPIED = "__kit_copied"  # Marks writes that are stored again as they were, and come from no run.
FOLDED = "kit_folded"  # Marks the parent that stands for a dropped history. It is no state to go back to.


@dataclass
class Extract:
    """Checkpoints to store in order, each with its writes."""

    checkpoints: list[CheckpointTuple] = field(default_factory=list)
    task_paths: dict[str, str] = field(default_factory=dict)  # They order the writes of parallel nodes.

    @classmethod
    def of(cls, saver: BaseCheckpointSaver, kept: list[CheckpointTuple], message_keys: Collection[str] = ()) -> Self:
        """`kept` is oldest first. What they need of dropped ancestors goes into one parent for each."""
        ids = {saved.checkpoint["id"] for saved in kept}
        orphans = defaultdict(list)
        for saved in kept:
            if (parent := _parent_id(saved)) and parent not in ids:
                orphans[parent].append(saved)
        folded = [each for children in orphans.values() if (each := _ancestry(saver, children, message_keys))]
        ids |= {saved.checkpoint["id"] for saved in folded}
        return cls(folded + [each if _parent_id(each) in ids else each._replace(parent_config=None) for each in kept])

    def write_to(self, saver: BaseCheckpointSaver, thread_id: str, **configurable: Any) -> None:
        for saved in self.checkpoints:
            namespace = saved.config["configurable"]["checkpoint_ns"]
            config = address(thread_id, namespace, _parent_id(saved), **configurable, **{COPIED: True})
            saver.put(config, saved.checkpoint, saved.metadata, saved.checkpoint["channel_versions"])
            config = address(thread_id, namespace, saved.checkpoint["id"], **configurable, **{COPIED: True})
            by_task = groupby(saved.pending_writes or (), key=lambda write: write[0])
            for task_id, writes in by_task:
                # Pauses and answers go last, so that the outputs keep the positions they were stored under.
                ordered = sorted((write[1:] for write in writes), key=lambda write: write[0] in WRITES_IDX_MAP)
                saver.put_writes(config, ordered, task_id, self.task_paths.get(task_id, ""))


def address(thread_id: str, namespace: str = "", checkpoint_id: str | None = None, **more: Any) -> RunnableConfig:
    # With the key present, even as None, LangGraph shows a step as it began and not as it stands.
    pinned = {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, **pinned, **more}}


def _parent_id(saved: CheckpointTuple) -> str | None:
    return saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None


def _ancestry(
    saver: BaseCheckpointSaver, children: list[CheckpointTuple], message_keys: Collection[str]
) -> CheckpointTuple | None:
    """A delta channel lives in its ancestors' writes. Fold those into one parent, which needs no reducer."""
    histories: dict[str, Any] = {}
    for saved in children:
        counters = saved.metadata.get("counters_since_delta_snapshot") or {}
        if channels := [name for name in counters if name not in saved.checkpoint["channel_values"]]:
            histories |= saver.get_delta_channel_history(config=saved.config, channels=channels)
    if not histories or not saved.parent_config:
        return None
    for key in () if saved.config["configurable"]["checkpoint_ns"] else histories.keys() & message_keys:
        log = MessageLog().from_checkpoint(histories[key].get("seed"))
        log.replay_writes(histories[key]["writes"])
        histories[key] = {"seed": DeltaSnapshot(log.get()), "writes": []}  # So that a removed message leaves the disk.
    seeds = {name: history["seed"] for name, history in histories.items() if "seed" in history}
    parent: Any = empty_checkpoint()
    parent.update(
        v=saved.checkpoint["v"],
        id=_parent_id(saved),
        ts=saved.checkpoint["ts"],
        channel_values=seeds,
        channel_versions={name: saver.get_next_version(None, None) for name in seeds},
    )
    writes = [("pruned", channel, value) for history in histories.values() for _, channel, value in history["writes"]]
    metadata: Any = {"step": -2, FOLDED: True}
    return CheckpointTuple(saved.parent_config, parent, metadata, None, writes)
