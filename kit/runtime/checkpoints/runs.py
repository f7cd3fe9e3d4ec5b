"""Where a run on a thread begins and ends.

A saver is told neither, so the graph's four entry points are wrapped. For any other saver they do nothing new.
"""

import asyncio
import threading
import time
import uuid
import warnings
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import cache, partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import Command

from kit.private.langgraph import checkpoints as private
from kit.private.langgraph.answers import address_answers
from kit.runtime.checkpoints.errors import ProgramChanged, ThreadConflict, Unstorable
from kit.runtime.checkpoints.extract import address
from kit.runtime.checkpoints.index import WRITER, Writer
from kit.runtime.checkpoints.ownership import GraphIdentity
from kit.runtime.checkpoints.saver import Checkpointer
from kit.runtime.messages import MessageLog

ANSWERING = "__kit_answering"  # The id of a pause. The run starts only if that is still waiting.


class RunLock:
    """One run's, or one update's, hold on a thread."""

    def __init__(self, graph: Pregel, saver: Checkpointer, config: RunnableConfig) -> None:
        self.graph, self.saver = graph, saver
        self.answering = config["configurable"].get(ANSWERING)
        self.message_logs = {key: channel for key, channel in graph.channels.items() if type(channel) is MessageLog}
        self.thread_id = str(config["configurable"]["thread_id"])
        self.program = config["metadata"].get("kit_program")
        self.durability = private.configured_durability(config)
        self.consumer: object = None  # Who holds the run's stream while it is suspended at a yield.
        self._mutex = threading.Lock()
        self._ended = self._is_in_own_stream = False

    def begin(self, caller: object) -> None:
        """Take the thread, or refuse before anything is stored, so that the caller can safely try again."""
        with self._mutex:
            if self._ended:
                return
            # Someone who answers a pause from inside the loop over a stream is not racing that stream.
            own = next((run for run in self.saver.presence.runs_here(self.thread_id) if run.consumer is caller), None)
            self.writer: Writer = own.writer if own else self.saver.index.writer(self.thread_id, uuid.uuid4().hex)
            entered = self.saver.presence.enter(self.thread_id, self, alone=not own)
            if not (entered and self.saver.index.is_current(self.writer)):
                raise ThreadConflict(
                    f"Thread {self.thread_id!r} is taken by another run, so this one did not start and changed "
                    "nothing. Try again when that run has ended."
                )
            self._is_in_own_stream = own is not None

    def _wait_until_paused(self) -> None:
        """LangGraph streams a pause while it is still storing it."""
        deadline = time.monotonic() + 1  # Under `durability="exit"` it is stored only when the stream ends.
        while not self._pending() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _pending(self) -> list[str]:
        head = self.saver.get_tuple(address(self.thread_id))
        return [pause.id for pause in private.pending_pauses(head.pending_writes or ())] if head else []

    def prepare_run(self, caller: object, graph_input: Any) -> None:
        self.begin(caller)
        if self._ended:
            return
        if self._is_in_own_stream and isinstance(graph_input, Command) and graph_input.resume is not None:
            self._wait_until_paused()
        if self.answering and self.answering not in self._pending():
            raise ThreadConflict(f"Someone else answered request {self.answering[:8]} first.")
        self.writer.graph = GraphIdentity.of(self.graph).stored()
        if self.writer.stamp is not None and self.writer.program != self.program:
            before, now = (
                f"program {name}" if name else "the untuned graph" for name in (self.writer.program, self.program)
            )
            warnings.warn(
                f"Thread {self.thread_id!r} last ran with {before} and goes on with {now}.", ProgramChanged, 4
            )
        self.writer.program, self.writer.message_logs = self.program, self.message_logs

    def end(self) -> None:
        with self._mutex:
            self._ended = True
            self.saver.presence.leave(self.thread_id, self)

    async def aend(self) -> None:
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.end))

    def marked(self, config: RunnableConfig | None) -> RunnableConfig:
        config = config or {}
        return {**config, "configurable": {**(config.get("configurable") or {}), WRITER: self.writer}}

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        # Under LangGraph's default a node starts before the last step is stored, or has been refused.
        unset = given.get("durability") is None and given.get("checkpoint_during") is None and not self.durability
        # Early in 1.2, LangGraph's background writes of a delta channel can wait on each other for ever.
        may_hang = given.get("durability") == "async" and not private.DELTAS_ARE_SOUND
        return {**given, "durability": "sync"} if unset or may_hang else given

    @contextmanager
    def naming_the_node(self) -> Iterator[None]:
        """A bad value fails its node's write and the checkpoint in either order; only the write knows the node."""
        try:
            yield
        except Unstorable as error:
            raise (self.writer.unstorable or error) from None


def _lock_for(graph: Pregel, config: RunnableConfig | None) -> RunLock | None:
    if not isinstance(graph.checkpointer, Checkpointer):
        return None
    merged = private.outermost_config(graph, config)
    if merged is None or merged["configurable"].get("thread_id") is None:
        return None
    if not isinstance(private.saver_of(graph, merged), Checkpointer):
        return None
    return RunLock(graph, graph.checkpointer, merged)


def _stream(original: Any, graph: Pregel, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
    if (run := _lock_for(graph, config)) is None:
        yield from original(graph, input, config, **options)
        return
    try:
        run.prepare_run(threading.current_thread(), input)
        chunks = original(graph, input, run.marked(config), **run.options(options))
        with run.naming_the_node(), closing(chunks):
            for chunk in chunks:
                run.consumer = threading.current_thread()
                yield chunk
                run.consumer = None
    finally:
        run.end()


async def _astream(original: Any, graph: Pregel, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
    if (run := _lock_for(graph, config)) is None:
        async with aclosing(original(graph, input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk
        return
    try:
        await asyncio.to_thread(run.prepare_run, asyncio.current_task(), input)
        with run.naming_the_node():
            async with aclosing(original(graph, input, run.marked(config), **run.options(options))) as chunks:
                async for chunk in chunks:
                    run.consumer = asyncio.current_task()
                    yield chunk
                    run.consumer = None
    finally:
        await run.aend()


def _only_for_our_savers(locked: Any, original: Any, graph: Pregel, *arguments: Any, **options: Any) -> Any:
    if isinstance(graph.checkpointer, Checkpointer):
        return locked(original, graph, *arguments, **options)
    return original(graph, *arguments, **options)


def _update(original: Any, graph: Pregel, config: RunnableConfig, supersteps: Any) -> Any:
    if (run := _lock_for(graph, config)) is None:
        return original(graph, config, supersteps)
    try:
        run.begin(threading.current_thread())
        return original(graph, run.marked(config), supersteps)
    finally:
        run.end()


async def _aupdate(original: Any, graph: Pregel, config: RunnableConfig, supersteps: Any) -> Any:
    if (run := _lock_for(graph, config)) is None:
        return await original(graph, config, supersteps)
    try:
        await asyncio.to_thread(run.begin, asyncio.current_task())
        return await original(graph, run.marked(config), supersteps)
    finally:
        await run.aend()


@cache
def install() -> None:
    # A run from a named checkpoint may ask again under new ids.
    address_answers(lambda settings, _: WRITER in settings and not settings.get("checkpoint_id"))
    private.start_subgraphs_afresh(lambda saver: isinstance(saver, Checkpointer))
    streams = (partial(_only_for_our_savers, run) for run in (_stream, _astream))
    private.wrap_runs(*streams, update=_update, aupdate=_aupdate)
