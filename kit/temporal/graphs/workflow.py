"""The workflow that runs a graph. LangGraph's loop runs here, and is replayed; nodes and routers run in activities."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, GraphInterrupt, GraphRecursionError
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
from kit.runtime.schemas import problems
from kit.temporal.graphs import limits
from kit.temporal.graphs.messages import with_ids
from kit.temporal.graphs.saver import TemporalHistory
from kit.temporal.graphs.sealing import seal, unseal
from kit.temporal.graphs.step import Order
from kit.temporal.payloads import Raised, pack, unpack
from kit.values import plain

OPEN_ACTIVITY, CLOSE_ACTIVITY = "kit.open_ledger", "kit.close_ledger"
# One workflow task sends all of a step's activities in one message, which Temporal caps at 4 MiB and 2,000 of them.
BYTES_IN_FLIGHT = 3_000_000
LEAST_WEIGHT = 10_000
HELD_WEIGHT = 50_000  # For an input that goes by query, which a busy workflow is slow to answer.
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
    has_step_store: bool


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
        self._held: dict[str, list[bytes]] = {}
        self._put_off = False

    @workflow.run
    async def run(self, request: dict[str, Any], packed: bytes = b"") -> Any:
        """`request` has the graph's `input`, and may have a `context` and `configurable` values."""
        self._unfinished.add(task := asyncio.current_task())
        try:
            with tracking.untraced():  # Each activity leaves a trace. This code is replayed, and would leave many.
                return await self._run(unpack(packed) if packed else request)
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

    @workflow.query(name=limits.INPUT_QUERY)
    def input_of(self, task: str, part: int) -> bytes:
        return pack(self._held[task][part])

    @workflow.update
    def answer(self, pause_id: str, answer: Any) -> None:
        self._accept(pause_id, answer)

    @answer.validator
    def _check(self, pause_id: str, answer: Any) -> None:
        if (pause := self._pauses.get(pause_id)) is None:
            raise KitError(f"The run is not waiting on {pause_id!r}. It waits on: {', '.join(self._pauses) or 'none'}.")
        schema = getattr(pause, "response_schema", None)  # Not in the first releases of LangGraph 1.2.
        answer = unseal(answer)
        if is_request(pause):
            check_answer(pause.value["kind"], answer)
        is_json = isinstance(answer, dict | list | str | int | float)
        if schema and is_json and (wrong := problems(schema, answer)):
            raise KitError(f"The answer does not fit the request: {wrong[0]}.")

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

    async def call(self, activity: Activity, given: Any, config: RunnableConfig, *, is_node: bool) -> Any:
        """Run a node or a router to its end, through any pauses."""
        failed = handled_error(config)
        order = Order(self._thread, workflow.uuid4().hex, **self._shared, state=state_beside(given, config))
        order.failed = (failed.node, Raised.of(failed.error)) if failed else None
        can_wait = is_node and not failed  # To put off a router or an error handler would run its node again.
        while "paused" in (reply := await self._send(activity, given, order, can_wait=can_wait)):
            can_wait = False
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
        store = request.get("ledger")
        if self._adapted.has_step_store and not store:
            store = await workflow.execute_local_activity(OPEN_ACTIVITY, **_CHORE)
        self._shared = {"ledger": store, "context": unseal(request.get("context"))}
        self._shared["run"] = workflow.info().first_execution_run_id
        self._shared["configurable"] = unseal(request.get("configurable")) or {}
        saver = TemporalHistory(unseal(request.get("log", [])))
        config: RunnableConfig = {"configurable": {"thread_id": self._thread}}
        try:
            state = await self._loop(saver, None if saver.log else self.identified(unseal(request["input"])), config)
        except GraphDrained:
            log = seal(saver.shortest_log(config, self._adapted.delta_keys), "The graph's state")
            following = {**request, "input": None, "ledger": store, "log": log}
            workflow.continue_as_new(args=limits.as_arguments(following, "The graph's state"))
        result = seal(state, "The graph's final state")
        if store:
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
            if self._put_off:
                raise GraphDrained
            has_breakpoints = graph.interrupt_before_nodes or graph.interrupt_after_nodes
            if not (has_breakpoints and (following := (await graph.aget_state(config)).next)):
                return state
            await self._wait_for_answers([Interrupt({"kind": "breakpoint", "next": following}, workflow.uuid4().hex)])
            payload = None

    async def _send(self, activity: Activity, given: Any, order: Order, *, can_wait: bool) -> dict[str, Any]:
        if parts := limits.held_input(given, order):
            self._held[order.task], message = parts, {"held": order.task, "parts": len(parts)}
        else:
            message = {"input": seal(given, "A step's input"), "order": seal(order, "A step's progress")}
        weight = HELD_WEIGHT if parts else max(LEAST_WEIGHT, len(json.dumps(list(message.values()))))
        async with self._turn:  # Only the first in line watches, or each completion would wake them all.
            await workflow.wait_condition(lambda: not self._in_flight or self._in_flight + weight <= BYTES_IN_FLIGHT)
            self._in_flight += weight
        try:
            if can_wait and limits.history_is_full():
                self._put_off = True
                raise GraphInterrupt  # LangGraph keeps what the step's other nodes wrote, and the next run goes on.
            return await activity(message)
        except ActivityError as error:
            raise _cause_of(error) from None
        finally:
            self._in_flight -= weight
            self._held.pop(order.task, None)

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
