"""A graph on Temporal: serving it, starting it and putting it on a schedule."""

import asyncio
from contextvars import copy_context
from datetime import timedelta
from typing import Any

from langchain_core.runnables import RunnableConfig
from temporalio import activity
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleHandle,
    ScheduleIntervalSpec,
    SchedulePolicy,
    ScheduleSpec,
    ScheduleUpdate,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import Worker

from kit.errors import KitError, halts_as_errors
from kit.evaluation.graph_run import check_inputs
from kit.runtime.checkpoints import Checkpointer
from kit.temporal import connection
from kit.temporal.graphs.adapting import adapt, check, shape
from kit.temporal.graphs.handle import GraphRun
from kit.temporal.graphs.limits import as_arguments
from kit.temporal.graphs.sealing import seal_news
from kit.temporal.graphs.step import Host
from kit.temporal.graphs.step_store import StepStore
from kit.temporal.graphs.workflow import CLOSE_ACTIVITY, OPEN_ACTIVITY, GraphWorkflow
from kit.temporal.payloads import travels


class DurableGraph:
    """A compiled or tuned graph as a workflow. The graph itself is not changed.

    `config` and `context` are this worker's, for every run, and enter no history. The task queue is named after
    `name` and the graph's shape, so a run is only ever replayed by a graph with the nodes and edges that it began on.
    """

    def __init__(self, graph: Any, name: str, *, config: RunnableConfig | None = None, context: Any = None) -> None:
        check(graph)
        self.graph, self.name, self._config, self._context = graph, name, config, context
        self._step_store = StepStore(graph.checkpointer) if isinstance(graph.checkpointer, Checkpointer) else None
        self.queue = f"kit-graph-{name}-{shape(graph, self._step_store is not None)}"

    def worker(self, client: Client, *, slots: int = 8, **options: Any) -> Worker:
        """Its nodes run under the model, budgets and other context of this call. `options` go to `Worker`."""
        host = Host(self.graph, self._config, self._context, self._step_store, copy_context())
        GraphWorkflow.served[self.queue], plugin = adapt(host, self.name)
        return Worker(
            client,
            task_queue=self.queue,
            workflows=[GraphWorkflow],
            activities=[self._open_step_store, self._close_step_store],
            plugins=[plugin],
            max_concurrent_activities=slots,
            max_heartbeat_throttle_interval=timedelta(seconds=2),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=connection.LEASE_SECONDS / 3),
            graceful_shutdown_timeout=connection.GRACE,
            **options,
        )

    async def start(
        self, client: Client, input: Any, *, id: str, context: Any = None, configurable: dict[str, Any] | None = None
    ) -> GraphRun:
        """Begin the run `id`. An id is used once, unless its run failed, so that a repeated request acts once."""
        try:
            await client.start_workflow(
                GraphWorkflow.run,
                args=self._request(input, context, configurable),
                id=id,
                task_queue=self.queue,
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
            )
        except WorkflowAlreadyStartedError:
            raise KitError(f"There is a run named {id!r} already. Join it with .run(client, id).") from None
        return self.run(client, id)

    def run(self, client: Client, id: str) -> GraphRun:
        return GraphRun(client.get_workflow_handle(id))

    async def schedule(self, client: Client, input: Any, *, id: str, every: timedelta) -> ScheduleHandle:
        """Start a run at each interval, unless the last is still open. Calling it again changes the schedule."""
        if every < timedelta(seconds=1):
            raise KitError(f"A schedule's interval is a second or more, not {every}.")
        action = ScheduleActionStartWorkflow(GraphWorkflow.run, args=self._request(input), id=id, task_queue=self.queue)
        # After an outage of the server, make up one waking and not every one that was missed.
        policy = SchedulePolicy(catchup_window=max(every, timedelta(seconds=10)))
        schedule = Schedule(action, ScheduleSpec(intervals=[ScheduleIntervalSpec(every)]), policy)
        try:
            return await client.create_schedule(id, schedule, trigger_immediately=True)
        except ScheduleAlreadyRunningError:
            handle = client.get_schedule_handle(id)
            await handle.update(
                lambda old: ScheduleUpdate(Schedule(action, schedule.spec, policy, old.description.schedule.state))
            )
            return handle

    def _request(self, input: Any, context: Any = None, configurable: Any = None) -> list[Any]:
        if isinstance(input, dict):
            with halts_as_errors():
                check_inputs(self.graph, input)
        if not travels(context):
            raise KitError(
                "The run's context cannot be stored. Give live objects to the worker: DurableGraph(context=)."
            )
        parts = {"input": input, "context": context, "configurable": configurable}
        request = {name: seal_news(value, f"The run's {name}") for name, value in parts.items()}
        return as_arguments(request, "The run's input")

    @activity.defn(name=OPEN_ACTIVITY)
    async def _open_step_store(self) -> str:
        return await asyncio.to_thread(lambda: self._step_store.id if self._step_store else "")

    @activity.defn(name=CLOSE_ACTIVITY)
    async def _close_step_store(self, thread: str) -> None:
        if self._step_store:
            await asyncio.to_thread(self._step_store.forget, thread)
