"""All that a thread needs to go on from one checkpoint. Pruning, forking and replay each start from this."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple, empty_checkpoint

COPIED = "__kit_copied"  # Marks writes that are stored again as they were, and come from no run.
FOLDED = "kit_folded"  # Marks the parent that stands for a dropped history. It is no state to go back to.


@dataclass
class Extract:
    """Checkpoints to store in order, each with its writes."""

    checkpoints: list[CheckpointTuple] = field(default_factory=list)
    task_paths: dict[str, str] = field(default_factory=dict)  # They order the writes of parallel nodes.

    def add(self, saver: BaseCheckpointSaver, saved: CheckpointTuple, *, with_writes: bool) -> None:
        """Take one checkpoint. `with_writes` keeps its pauses, and the output of nodes that finished beside them."""
        ancestry = _ancestry(saver, saved)
        self.checkpoints += [ancestry] if ancestry else []
        self.checkpoints.append(
            saved._replace(
                parent_config=saved.parent_config if ancestry else None,
                pending_writes=saved.pending_writes if with_writes else [],
            )
        )

    def write_to(self, saver: BaseCheckpointSaver, thread_id: str, **configurable: Any) -> None:
        for saved in self.checkpoints:
            namespace = saved.config["configurable"]["checkpoint_ns"]
            parent = saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None
            config = address(thread_id, namespace, parent, **configurable)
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


def _ancestry(saver: BaseCheckpointSaver, saved: CheckpointTuple) -> CheckpointTuple | None:
    """A delta channel lives in its ancestors' writes. Fold those into one parent, which needs no reducer."""
    values = saved.checkpoint["channel_values"]
    counters = saved.metadata.get("counters_since_delta_snapshot") or {}
    channels = [name for name in counters if name not in values]
    if not channels or not saved.parent_config:
        return None
    histories = saver.get_delta_channel_history(config=saved.config, channels=channels)
    seeds = {name: history["seed"] for name, history in histories.items() if "seed" in history}
    parent: Any = empty_checkpoint()
    parent.update(
        v=saved.checkpoint["v"],
        id=saved.parent_config["configurable"]["checkpoint_id"],
        ts=saved.checkpoint["ts"],
        channel_values=seeds,
        channel_versions={name: saver.get_next_version(None, None) for name in seeds},
    )
    writes = [("pruned", channel, value) for history in histories.values() for _, channel, value in history["writes"]]
    metadata: Any = {"step": -2, FOLDED: True}
    return CheckpointTuple(saved.parent_config, parent, metadata, None, writes)
