"""Where a run on a thread begins and ends.

A saver is told neither, so the graph's four entry points are wrapped. For any other saver they do nothing new.
"""

import asyncio
import threading
import uuid
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import cache
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import Command

from kit.private.langgraph import checkpoints as private
from kit.private.langgraph.answers import address_answers
from kit.runtime.checkpoints.errors import ProgramChanged, ThreadConflict, Unstorable
from kit.runtime.checkpoints.index import WRITER, Writer
from kit.runtime.checkpoints.saver import Checkpointer
from kit.runtime.messages import MessageLog


class Run:
    def __init__(self, graph: Pregel, saver: Checkpointer, config: RunnableConfig) -> None:
        self.saver = saver
        self.message_logs = {key: channel for key, channel in graph.channels.items() if type(channel) is MessageLog}
        self.thread_id = str(config["configurable"]["thread_id"])
        self.program = config["metadata"].get("kit_program")
        self.durability = private.configured_durability(config)
        self.consumer: object = None  # Who holds the run's stream while it is suspended at a yield.
        self._mutex = threading.Lock()
        self._ended = False

    def read_thread(self, caller: object) -> bool:
        """Note the version of the thread that this run starts from. True if it continues the caller's own run."""
        # Someone who answers a pause from inside the loop over a stream is not racing that stream.
        for run in self.saver.presence.runs_here(self.thread_id):
            if run.consumer is caller:
                self.writer: Writer = run.writer
                return True
        self.writer = self.saver.index.writer(self.thread_id, uuid.uuid4().hex)
        return False

    def begin(self, graph_input: Any, caller: object) -> None:
        with self._mutex:
            if self._ended:
                return
            is_resuming = graph_input is None or isinstance(graph_input, Command)
            is_own = self.read_thread(caller)
            entered = self.saver.presence.enter(self.thread_id, self, alone=is_resuming and not is_own)
            if not entered or (is_resuming and not self.saver.index.is_current(self.writer)):
                raise ThreadConflict(
                    f"Thread {self.thread_id!r} is taken by another run, so this one did not start. "
                    "Look at the thread again when that run has ended."
                )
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

    def marked(self, config: RunnableConfig | None) -> RunnableConfig:
        config = config or {}
        return {**config, "configurable": {**(config.get("configurable") or {}), WRITER: self.writer}}

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        # Under LangGraph's default a node starts before the last step is stored, or has been refused.
        unset = given.get("durability") is None and given.get("checkpoint_during") is None and not self.durability
        return {**given, "durability": "sync"} if unset else given

    @contextmanager
    def naming_the_node(self) -> Iterator[None]:
        """A bad value fails its node's write and the checkpoint in either order; only the write knows the node."""
        try:
            yield
        except Unstorable as error:
            raise (self.writer.unstorable or error) from None


def _run_of(graph: Pregel, config: RunnableConfig | None) -> Run | None:
    if not isinstance(graph.checkpointer, Checkpointer):
        return None
    merged = private.outermost_config(graph, config)
    if merged is None or merged["configurable"].get("thread_id") is None:
        return None
    return Run(graph, graph.checkpointer, merged) if isinstance(private.saver_of(graph, merged), Checkpointer) else None


def _stream(original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(graph: Pregel, input: Any, config: Any, options: dict[str, Any]) -> Iterator[Any]:
        if (run := _run_of(graph, config)) is None:
            yield from original(graph, input, config, **options)
            return
        try:
            run.begin(input, threading.current_thread())
            chunks = original(graph, input, run.marked(config), **run.options(options))
            with run.naming_the_node(), closing(chunks):
                for chunk in chunks:
                    run.consumer = threading.current_thread()
                    yield chunk
                    run.consumer = None
        finally:
            run.end()

    return _only_for_our_savers(original, guarded)


def _astream(original: Callable[..., Any]) -> Callable[..., Any]:
    async def guarded(graph: Pregel, input: Any, config: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
        if (run := _run_of(graph, config)) is None:
            async with aclosing(original(graph, input, config, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        try:
            await asyncio.to_thread(run.begin, input, asyncio.current_task())
            with run.naming_the_node():
                async with aclosing(original(graph, input, run.marked(config), **run.options(options))) as chunks:
                    async for chunk in chunks:
                        run.consumer = asyncio.current_task()
                        yield chunk
                        run.consumer = None
        finally:
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, run.end))

    return _only_for_our_savers(original, guarded)


def _only_for_our_savers(original: Callable[..., Any], guarded: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Pregel, input: Any, config: Any = None, **options: Any) -> Any:
        if isinstance(self.checkpointer, Checkpointer):
            return guarded(self, input, config, options)
        return original(self, input, config, **options)

    return method


def _update(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Pregel, config: RunnableConfig, supersteps: Any) -> Any:
        if run := _run_of(self, config):
            run.read_thread(threading.current_thread())
        return original(self, run.marked(config) if run else config, supersteps)

    return method


def _aupdate(original: Callable[..., Any]) -> Callable[..., Any]:
    async def method(self: Pregel, config: RunnableConfig, supersteps: Any) -> Any:
        if run := _run_of(self, config):
            await asyncio.to_thread(run.read_thread, asyncio.current_task())
        return await original(self, run.marked(config) if run else config, supersteps)

    return method


@cache
def install() -> None:
    private.store_in_line(lambda settings: WRITER in settings)
    # A run from a named checkpoint may ask again under new ids.
    address_answers(lambda settings, _: WRITER in settings and not settings.get("checkpoint_id"))
    private.start_subgraphs_afresh(lambda saver: isinstance(saver, Checkpointer))
    private.wrap_graph_method("stream", _stream)
    private.wrap_graph_method("astream", _astream)
    private.wrap_graph_method("bulk_update_state", _update)
    private.wrap_graph_method("abulk_update_state", _aupdate)
