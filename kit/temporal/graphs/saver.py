"""A checkpointer that can be moved to another process, as the list of what was written to it."""

import asyncio
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from kit.private.langgraph.checkpoints import without_failed_output
from kit.runtime.checkpoints.decoding import decode
from kit.runtime.checkpoints.encoding import encode
from kit.runtime.checkpoints.serde import Serializer
from kit.runtime.records import Records
from kit.temporal.graphs.errors import NoMemoryBetweenSteps


class TemporalHistory(BaseCheckpointSaver[str]):
    """`keep(number, entry)` sees each write before it counts. `records` are those of `once` tools, if there are any."""

    def __init__(
        self,
        log: Iterable[bytes] = (),
        keep: Callable[[int, bytes], None] | None = None,
        records: Records | None = None,
    ) -> None:
        super().__init__(serde=Serializer())
        self.log, self.records, self._keep = list(log), records, keep
        self.results: list[Any] = []
        self._memory = InMemorySaver(serde=self.serde)
        self._lock = threading.Lock()
        for entry in self.log:
            self._apply(*decode(entry))

    def put(self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any) -> RunnableConfig:
        # Only such a subgraph has no task id in its namespace. `check` misses one that a node looks up as it runs.
        if (namespace := config["configurable"].get("checkpoint_ns")) and ":" not in namespace:
            raise NoMemoryBetweenSteps(namespace.replace("|", "/"))
        changed = {key: value for key, value in checkpoint["channel_values"].items() if key in new_versions}
        return self._write("put", _place(config), {**checkpoint, "channel_values": changed}, metadata, new_versions)

    def put_writes(self, config: RunnableConfig, writes: Sequence[Any], task_id: str, task_path: str = "") -> None:
        self._write("writes", _place(config), list(without_failed_output(writes)), task_id, task_path)

    def finish(self, result: Any) -> None:
        self._write("result", result)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self._lock:
            return self._memory.get_tuple(config)

    def get_next_version(self, current: str | None, channel: None) -> str:
        return self._memory.get_next_version(current, channel)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(self, config: RunnableConfig, checkpoint: Any, metadata: Any, new_versions: Any) -> RunnableConfig:
        return await self._soon(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = "") -> None:
        await self._soon(self.put_writes, config, writes, task_id, task_path)

    def shortest_log(self, config: RunnableConfig, deltas: Collection[str]) -> list[bytes]:
        """The last checkpoint, and what the channels in `deltas` need of earlier ones to be rebuilt."""
        chain, wanted = [], set(deltas)
        saved = self.get_tuple(config)
        while saved:
            chain.append(saved)
            wanted -= saved.checkpoint["channel_values"].keys()
            saved = self.get_tuple(saved.parent_config) if wanted and saved.parent_config else None
        short = TemporalHistory()
        for saved in reversed(chain):
            versions = {
                k: v for k, v in saved.checkpoint["channel_versions"].items() if saved is chain[0] or k in deltas
            }
            root: Any = {"configurable": {"thread_id": config["configurable"]["thread_id"], "checkpoint_ns": ""}}
            short.put(root if saved is chain[-1] else saved.parent_config, saved.checkpoint, saved.metadata, versions)
            writes = [each for each in saved.pending_writes or () if saved is chain[0] or each[1] in deltas]
            for number, task in enumerate(dict.fromkeys(task for task, _, _ in writes)):
                own = [(channel, value) for writer, channel, value in writes if writer == task]
                short.put_writes(saved.config, own, task, f"{number:08}")
        return short.log

    async def _soon(self, write: Callable[..., Any], *arguments: Any) -> Any:
        """A workflow has no threads, and an event loop must not wait for a disk."""
        return await asyncio.to_thread(write, *arguments) if self._keep else write(*arguments)

    def _write(self, *entry: Any) -> Any:
        encoded = encode(list(entry))
        with self._lock:
            if self._keep:
                self._keep(len(self.log), encoded)
            self.log.append(encoded)
            return self._apply(*entry)

    def _apply(self, kind: str, *arguments: Any) -> Any:
        writers: Any = {"put": self._memory.put, "writes": self._memory.put_writes, "result": self.results.append}
        return writers[kind](*arguments)


def _place(config: RunnableConfig) -> dict[str, Any]:
    settings = config["configurable"]
    return {"configurable": {key: settings[key] for key in _PLACE if key in settings}}


_PLACE = ("thread_id", "checkpoint_ns", "checkpoint_id")
