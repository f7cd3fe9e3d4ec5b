"""What the kit adds to a stock saver, written once for every database."""

import asyncio
import atexit
import os
import threading
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self
from weakref import WeakSet

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)

from kit.private.langgraph.checkpoints import DELTAS_ARE_SOUND, issue_ids_after, node_of_task, without_failed_output
from kit.runtime.checkpoints import upkeep
from kit.runtime.checkpoints.database import Database
from kit.runtime.checkpoints.errors import Unstorable
from kit.runtime.checkpoints.extract import COPIED, FOLDED
from kit.runtime.checkpoints.history import note_step
from kit.runtime.checkpoints.index import WRITER, Index, Writer, conflict
from kit.runtime.checkpoints.pauses import Pauses
from kit.runtime.checkpoints.recent import RecentHistories
from kit.runtime.checkpoints.records import Records
from kit.runtime.records import ORIGIN

_open_savers: WeakSet[Checkpointer] = WeakSet()


class Checkpointer(Database):
    """Goes ahead of a stock saver among a class's bases, and calls on it for the checkpoints themselves."""

    def _start(self) -> None:
        self.lock: Any = threading.RLock()
        self.records = Records(self)
        self.index = Index(self)
        self.pauses = Pauses(self)
        self._recent = RecentHistories(self)
        _open_savers.add(self)

    @abstractmethod
    def _connect(self) -> Any: ...

    @property
    def conn(self) -> Any:
        with self.lock:
            return self._connection or self._connect()

    @conn.setter
    def conn(self, connection: Any) -> None:
        self._connection = connection

    def setup(self) -> None:
        """Connecting creates the tables."""
        self.query("SELECT 1")

    def close(self) -> None:
        """Disconnect. The next use connects again."""
        with self.lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def before_fork(self) -> None:
        self.lock.acquire()

    def after_fork(self, *, in_child: bool) -> None:
        self.lock.release()
        if in_child:
            self.presence.forget()

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self.transaction(write=False):
            saved = super().get_tuple(_with_text_id(config))
        if saved:
            issue_ids_after(saved.checkpoint["id"])
        return saved

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        # Read to the end at once: a half-read listing would hold the connection.
        with self.transaction(write=False):
            found = super().list(config and _with_text_id(config), **options)
            return iter([saved for saved in found if FOLDED not in saved.metadata])

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        config, read = _with_text_id(config), super().get_delta_channel_history
        if not (DELTAS_ARE_SOUND or config["configurable"].get("checkpoint_id")):
            return {key: {"writes": []} for key in channels}  # It asks even for a graph that starts from nothing.
        writer, in_subgraph = config["configurable"].get(WRITER), config["configurable"].get("checkpoint_ns")
        logs = writer.message_logs if writer and not in_subgraph else {}

        def read_log(key: str) -> DeltaChannelHistory:
            return self._recent.read(config, key, logs[key], lambda: read(config=config, channels=[key])[key])

        with self.transaction(write=False):
            others = read(config=config, channels=[key for key in channels if key not in logs])
            return {**others, **{key: read_log(key) for key in channels if key in logs}}

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        config = _with_text_id(config)
        try:
            with self._turn(config, flush=True) as writer:
                if COPIED not in config["configurable"]:
                    self._follow_parent(config, checkpoint, metadata.get("source"), writer)
                stored = self._store(config, checkpoint, metadata, new_versions)
                if not config["configurable"].get("checkpoint_ns"):
                    self.index.set_head(config["configurable"]["thread_id"], checkpoint)
                    note_step(self, config["configurable"]["thread_id"], checkpoint, metadata)
                return stored
        except Unstorable as error:
            raise Unstorable(error.problem, self._bad_key(checkpoint["channel_values"].items())) from None

    def _store(self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, versions: Any) -> RunnableConfig:
        return super().put(config, checkpoint, metadata, versions)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        config = _with_text_id(config)
        try:
            # A node's output is flushed by the checkpoint that follows it; a pause or an error has none.
            with self._turn(config, flush=any(channel in WRITES_IDX_MAP for channel, _ in writes)):
                if COPIED not in config["configurable"]:
                    writes = without_failed_output(writes)
                    self.pauses.note(config, writes, task_id)
                super().put_writes(config, writes, task_id, task_path)
        except Unstorable as error:
            named = Unstorable(error.problem, self._bad_key(writes), node_of_task(task_path, self._awaited(config)))
            if writer := config["configurable"].get(WRITER):
                writer.unstorable = writer.unstorable or named
            raise named from None

    def _awaited(self, config: RunnableConfig) -> Checkpoint | None:
        """Under `durability="async"`, a task's writes can overtake the checkpoint that started it."""
        deadline = time.monotonic() + 5
        while (checkpoint := self.get(config)) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return checkpoint

    @contextmanager
    def _turn(self, config: RunnableConfig, *, flush: bool) -> Iterator[Writer | None]:
        thread_id, writer = config["configurable"]["thread_id"], config["configurable"].get(WRITER)
        if writer and writer.thread_id != thread_id:
            writer = None
        with self.lock:
            with self.transaction(flush=flush):
                self.index.advance(writer) if writer else self.index.touch(thread_id)
                yield writer
            if writer:
                writer.has_written = True

    def _follow_parent(
        self, config: RunnableConfig, checkpoint: Checkpoint, source: Any, writer: Writer | None
    ) -> None:
        place = config["configurable"]
        thread_id, parent = place["thread_id"], place.get("checkpoint_id")
        if not parent or (writer and source not in ("update", "fork")):
            return
        latest = "SELECT MAX(checkpoint_id) FROM checkpoints WHERE thread_id = ? AND checkpoint_ns = ?"
        [(head,)] = self.query(latest, thread_id, place.get("checkpoint_ns", ""))
        if not writer and source != "fork" and head not in (None, parent, checkpoint["id"]):
            raise conflict(thread_id)
        # LangGraph also forks when a run names the latest checkpoint, which is no step back in time.
        if source == "update" or (source == "fork" and parent == head):
            origin = self.records.get(thread_id, ORIGIN + parent) or parent
            self.records.claim(thread_id, ORIGIN + checkpoint["id"], origin)

    def _bad_key(self, values: Any) -> str | None:
        for key, value in values:
            try:
                self.serde.dumps_typed(value)
            except Unstorable:
                is_input = key == "__start__" and isinstance(value, dict)
                return self._bad_key(value.items()) if is_input else key
        return None

    def delete_thread(self, thread_id: str) -> None:
        with self.transaction():
            for table in ("kit_threads", "kit_records", "kit_steps", *self.checkpoint_tables):
                self.execute(f"DELETE FROM {table} WHERE thread_id = ?", str(thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest", keep: int = 1) -> None:
        upkeep.prune(self, thread_ids, strategy, keep)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for saved in await asyncio.to_thread(self.list, config, **options):
            yield saved

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await asyncio.to_thread(self.get_delta_channel_history, config=config, channels=channels)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest", keep: int = 1) -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy, keep=keep)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"checkpointer({self.location!r})"


def _with_text_id(config: RunnableConfig) -> RunnableConfig:
    place = config["configurable"]
    if isinstance(place.get("thread_id", ""), str):
        return config
    return {**config, "configurable": {**place, "thread_id": str(place["thread_id"])}}


def look_after_connections() -> None:
    """A connection must not cross a fork, and closing at exit folds SQLite's log back into its file."""
    forking = threading.local()

    def before_fork() -> None:
        forking.savers = sorted(_open_savers, key=id)
        for saver in forking.savers:
            saver.before_fork()

    def after_fork(in_child: bool) -> None:
        for saver in forking.savers:
            saver.after_fork(in_child=in_child)
        forking.savers = []

    def at_exit() -> None:
        for saver in [*_open_savers]:
            if saver.lock.acquire(blocking=False):  # A daemon thread may be mid-write; never wait for it.
                saver.close()
                saver.lock.release()

    os.register_at_fork(
        before=before_fork, after_in_parent=lambda: after_fork(False), after_in_child=lambda: after_fork(True)
    )
    atexit.register(at_exit)
