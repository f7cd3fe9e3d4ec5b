"""The workflow that runs a graph. LangGraph's loop runs here, and is replayed; nodes and routers run in activities."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

import jsonschema
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, GraphRecursionError
from langgraph.graph.state import CompiledStateGraph
from langgraph.runtime import RunControl
from langgraph.types import Interrupt
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError

from kit import tracking
from kit.errors import KitError
from kit.private.langgraph.remote import handled_error, state_beside
from kit.runtime.answers import check_answer, is_request
from kit.temporal.graphs.messages import with_ids
from kit.temporal.graphs.saver import TemporalHistory
from kit.temporal.graphs.sealing import seal, unseal
from kit.temporal.graphs.step import Order
from kit.temporal.payloads import Raised
from kit.values import plain

OPEN_ACTIVITY, CLOSE_ACTIVITY = "kit.open_ledger", "kit.close_ledger"
# One workflow task sends all of a step's activities in one message, which Temporal caps at 4 MiB and 2,000 of them.
BYTES_IN_FLIGHT = 3_000_000
LEAST_WEIGHT = 10_000
_CHORE: dict[str, Any] = {
    "start_to_close_timeout": timedelta(seconds=30),
    "retry_policy": RetryPolicy(maximum_attempts=5),
}

Activity = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


@dataclass
class Adapted:
    """A copy of a graph whose nodes call activities."""

    graph: CompiledStateGraph
    message_keys: set[str]
    delta_keys: set[str]
    max_steps: int
    has_ledger: bool


@workflow.defn(name="kit.graph", sandboxed=False)
class GraphWorkflow:
    served: ClassVar[dict[str, Adapted]] = {}  # By task queue.
    # A worker that stops abandons its open runs. Collected, they would unwind in the thread of some other workflow.
    _unfinished: ClassVar[set[Any]] = set()

    def __init__(self) -> None:
        self._adapted = self.served[workflow.info().task_queue]
        self._thread = f"temporal:{workflow.info().workflow_id}"
        self._pauses: dict[str, Interrupt] = {}
        self._answers: dict[str, Any] = {}
        self._control = RunControl()
        self._in_flight, self._turn = 0, asyncio.Lock()

    @workflow.run
    async def run(self, request: dict[str, Any]) -> Any:
        """`request` has the graph's `input`, and may have a `context` and `configurable` values."""
        self._unfinished.add(task := asyncio.current_task())
        try:
            with tracking.untraced():  # Each activity leaves a trace. This code is replayed, and would leave many.
                return await self._run(request)
        except Exception as error:  # Left alone, Temporal would take it for a bug and try again for ever.
            raised = Raised.of(error)
        finally:
            self._unfinished.discard(task)
        raise ApplicationError(raised.message, raised, type=raised.name, non_retryable=True)

    @workflow.query
    def pending(self) -> Any:
        """As JSON, for Temporal's UI and command."""
        return [{"id": pause.id, "value": plain(pause.value)} for pause in self._pauses.values()]

    @workflow.query
    def pending_exactly(self) -> Any:
        return seal([{"id": pause.id, "value": pause.value} for pause in self._pauses.values()], "The pauses")

    @workflow.update
    def answer(self, pause_id: str, answer: Any) -> None:
        self._accept(pause_id, answer)

    @answer.validator
    def _check(self, pause_id: str, answer: Any) -> None:
        if (pause := self._pauses.get(pause_id)) is None:
            raise KitError(f"The run is not waiting on {pause_id!r}. It waits on: {', '.join(self._pauses) or 'none'}.")
        if is_request(pause):
            check_answer(pause.value["kind"], unseal(answer))
        elif pause.response_schema and isinstance(answer := unseal(answer), dict | list | str | int | float):
            try:
                jsonschema.validate(answer, pause.response_schema)
            except jsonschema.ValidationError as error:
                raise KitError(f"The answer does not fit the request: {error.message}.") from None

    @workflow.signal(name="answer")
    def answer_by_signal(self, pause_id: str, answer: Any) -> None:
        try:
            self._check(pause_id, answer)
        except KitError as error:  # A signal has nobody to tell.
            workflow.logger.warning("An answer was ignored: %s", error)
        else:
            self._accept(pause_id, answer)

    def _accept(self, pause_id: str, answer: Any) -> None:
        del self._pauses[pause_id]
        self._answers[pause_id] = unseal(answer)

    async def call(self, activity: Activity, title: str, given: Any, config: RunnableConfig) -> Any:
        """Run a node or a router to its end, through any pauses."""
        failed = handled_error(config)
        order = Order(self._thread, workflow.uuid4().hex, **self._shared, state=state_beside(given, config))
        order.failed = (failed.node, Raised.of(failed.error)) if failed else None
        sealed = seal(given, f"The input of {title}")
        while "paused" in (reply := await self._send(activity, sealed, seal(order, f"The progress of {title}"))):
            pauses, order.log = unseal(reply["paused"])
            order.answers = await self._wait_for_answers(pauses)
        if workflow.info().is_continue_as_new_suggested():
            self._control.request_drain()
        return unseal(reply["result"])

    def identified(self, update: Any) -> Any:
        return with_ids(update, self._adapted.message_keys, lambda: str(workflow.uuid4()))

    async def _run(self, request: dict[str, Any]) -> Any:
        if not isinstance(request, dict) or not request.keys() & {"input", "log"}:
            raise KitError('The input of this workflow reads {"input": {...}}, with the graph\'s input inside.')
        ledger = request.get("ledger")
        if self._adapted.has_ledger and not ledger:
            ledger = await workflow.execute_local_activity(OPEN_ACTIVITY, **_CHORE)
        self._shared = {"ledger": ledger, "context": unseal(request.get("context"))}
        self._shared["configurable"] = unseal(request.get("configurable")) or {}
        saver = TemporalHistory(unseal(request.get("log", [])))
        config: RunnableConfig = {"configurable": {"thread_id": self._thread}}
        try:
            state = await self._loop(saver, None if saver.log else self.identified(unseal(request["input"])), config)
        except GraphDrained:
            log = seal(saver.shortest_log(config, self._adapted.delta_keys), "The graph's state")
            workflow.continue_as_new({**request, "input": None, "ledger": ledger, "log": log})
        result = seal(state, "The graph's final state")
        if ledger:
            with suppress(ActivityError):  # The result matters more than the tidying.
                await workflow.execute_local_activity(CLOSE_ACTIVITY, self._thread, **_CHORE)
        return result

    async def _loop(self, saver: TemporalHistory, payload: Any, config: RunnableConfig) -> Any:
        graph = self._adapted.graph.copy({"checkpointer": saver})
        while True:
            saved = saver.get_tuple(config)
            # LangGraph starts its count again at each resume, which here nobody asked for.
            if (steps_left := self._adapted.max_steps - (saved.metadata["step"] if saved else 0)) < 1:
                raise GraphRecursionError(f"The run passed its recursion_limit of {self._adapted.max_steps} steps.")
            limited: RunnableConfig = {**config, "recursion_limit": steps_left}
            state = await graph.ainvoke(payload, limited, durability="exit", control=self._control)
            has_breakpoints = graph.interrupt_before_nodes or graph.interrupt_after_nodes
            if not (has_breakpoints and (following := (await graph.aget_state(config)).next)):
                return state
            await self._wait_for_answers([Interrupt({"kind": "breakpoint", "next": following}, workflow.uuid4().hex)])
            payload = None

    async def _send(self, activity: Activity, given: Any, order: Any) -> dict[str, Any]:
        weight = max(LEAST_WEIGHT, len(json.dumps([given, order])))
        async with self._turn:  # Only the first in line watches, or each completion would wake them all.
            await workflow.wait_condition(lambda: not self._in_flight or self._in_flight + weight <= BYTES_IN_FLIGHT)
            self._in_flight += weight
        try:
            return await activity({"input": given, "order": order})
        except ActivityError as error:
            raise _cause_of(error) from None
        finally:
            self._in_flight -= weight

    async def _wait_for_answers(self, pauses: list[Interrupt]) -> dict[str, Any]:
        """Returns once any is answered; the node then asks the others again."""
        self._pauses |= {pause.id: pause for pause in pauses if pause.id not in self._answers}
        await workflow.wait_condition(lambda: any(pause.id in self._answers for pause in pauses))
        for pause in pauses:
            self._pauses.pop(pause.id, None)
        return {pause.id: self._answers.pop(pause.id) for pause in pauses if pause.id in self._answers}


def _cause_of(error: ActivityError) -> BaseException:
    """What the node raised, so that an error handler sees the class that it would see locally."""
    cause = error.cause
    if isinstance(cause, CancelledError):
        return asyncio.CancelledError()
    if isinstance(cause, ApplicationError):
        return Raised(*cause.details[0]).revived() if cause.details else KitError(cause.message)
    return TimeoutError(f"{error.activity_type} did not finish: {cause}")
