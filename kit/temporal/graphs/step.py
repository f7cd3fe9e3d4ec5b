"""One node or router inside an activity.

It runs as a graph of its own with nothing else in it. So the tuned prompts, `interrupt`, kit tools, subgraphs and the
store all work as they do locally, with no imitation of any of them.
"""

import asyncio
import logging
import threading
import traceback
from contextvars import Context, ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.errors import NodeError, ParentCommand
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, Interrupt
from temporalio import activity
from temporalio.exceptions import ApplicationError

from kit.bridge.tuned import Tuned, tune
from kit.errors import KitError, halts_as_errors
from kit.private.langgraph.answers import repeatable, tell_pauses_apart
from kit.private.langgraph.remote import supply
from kit.redaction import redact
from kit.runtime.checkpoints import Unstorable
from kit.runtime.intents import RUN
from kit.runtime.loop import wait_for
from kit.temporal.activities import in_thread
from kit.temporal.graphs.limits import read_input
from kit.temporal.graphs.retries import Retries
from kit.temporal.graphs.saver import TemporalHistory
from kit.temporal.graphs.sealing import seal_news
from kit.temporal.graphs.step_store import StepStore
from kit.temporal.payloads import Raised

logger = logging.getLogger(__name__)


@dataclass
class Host:
    """What a worker adds to every step. None of it enters a history."""

    graph: CompiledStateGraph
    config: RunnableConfig | None
    context: Any
    step_store: StepStore | None
    variables: Context


@dataclass
class Order:
    """What a workflow tells a step, beside its input."""

    thread: str
    task: str
    attempt: int = 1
    ledger: str | None = None  # The id of the step store. Histories know it by this name.
    context: Any = None
    configurable: dict[str, Any] = field(default_factory=dict)
    state: Any = None
    failed: tuple[str, Raised] | None = None
    answers: dict[str, Any] = field(default_factory=dict)
    log: list[bytes] = field(default_factory=list)
    run: str | None = None  # Differs when a run that failed is started again under its id.


_running: ContextVar[tuple[Any, Order, TemporalHistory]] = ContextVar("kit_temporal_step")


class Step:
    def __init__(self, host: Host, node: str, title: str, runnable: Any, retries: Retries, **options: Any) -> None:
        self._host, self._title, self._runnable, self._retries = host, title, runnable, retries
        tell_pauses_apart()
        graph = host.graph
        keys = TypedDict("Keys", dict.fromkeys(graph.builder.channels, Any))  # type: ignore[misc]
        builder = StateGraph(keys, graph.context_schema)
        if node == START:
            builder.add_conditional_edges(START, self._route_from_start)
        else:
            builder.add_node(node, self._call, **options).add_edge(START, node)
        self._alone: Any = builder.compile(store=graph.store, name=graph.name)
        if isinstance(graph, Tuned):
            self._alone = tune(self._alone, graph.kit_binding, graph.kit_program)

    async def run(self, sealed: dict[str, Any]) -> dict[str, Any]:
        """The activity. It returns `{"result": ...}` or `{"paused": (requests, log)}`."""
        reading = asyncio.run_coroutine_threadsafe(read_input(sealed), asyncio.get_running_loop())
        attempt, lost = activity.info().attempt, threading.Event()

        def work() -> dict[str, Any] | ApplicationError:
            try:
                given, order = reading.result()  # Here, so that heartbeats go on meanwhile.
                with halts_as_errors():
                    return self._work(given, replace(order, attempt=attempt), lost)
            except ApplicationError as error:
                return error
            except Exception as error:
                if (failure := self._retries.failure(error, attempt)).non_retryable:
                    logger.warning("The last attempt at %s failed:\n%s", self._title, redact(traceback.format_exc()))
                return failure

        reply = await in_thread(work, self._host.variables, lost.set)
        if isinstance(reply, ApplicationError):
            raise reply
        return reply

    def _work(self, given: Any, order: Order, lost: threading.Event) -> dict[str, Any]:
        store = self._host.step_store
        saver = store.saver(order.ledger, order.thread, order.task, lost) if store else TemporalHistory(order.log)
        _running.set((given, order, saver))
        pauses = () if saver.results else wait_for(self._advance(order, saver))
        if saver.results:
            return {"result": seal_news(saver.results[0], f"The result of {self._title}")}
        if not pauses:
            raise KitError(f"A subgraph in {self._title} stopped at a breakpoint. On Temporal, use interrupt() there.")
        return {"paused": seal_news((list(pauses), [] if store else saver.log), f"The pause of {self._title}")}

    async def _advance(self, order: Order, saver: TemporalHistory) -> tuple[Interrupt, ...]:
        """Start, or go on from wherever an earlier attempt stopped. Returns the pauses that it ends on."""
        host, graph = self._host, self._alone.copy({"checkpointer": saver})
        own: RunnableConfig = {"configurable": {**order.configurable, "thread_id": order.thread, RUN: order.run}}
        config = merge_configs(host.graph.config, host.config, own)
        before = await graph.aget_state(config)
        answers = {pause.id: order.answers[pause.id] for pause in before.interrupts if pause.id in order.answers}
        if answers or not before.interrupts:
            payload: Any = Command(resume=repeatable(answers)) if answers else None if saver.log else {}
            context = host.context if order.context is None else order.context
            await graph.ainvoke(payload, config, context=context, durability="sync")
        return () if saver.results else (await graph.aget_state(config)).interrupts

    async def _call(self, state: Any, config: RunnableConfig) -> None:
        given, order, saver = _running.get()
        error = NodeError(order.failed[0], order.failed[1].revived()) if order.failed else None
        try:
            result = await self._runnable.ainvoke(given, supply(config, order.state, error, order.attempt))
        except ParentCommand as command:
            result = replace(command.args[0], graph=None)
        try:
            await asyncio.to_thread(saver.finish, result)
        except Unstorable as error:
            raise KitError(f"The result of {self._title} cannot be kept in a history. {error}") from None

    async def _route_from_start(self, state: Any, config: RunnableConfig) -> str:
        await self._call(state, config)
        return END
