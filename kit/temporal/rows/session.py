"""A caller's dealings with the server, from finding workers to the last row."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from typing import Any

from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import ActivityError, WorkflowAlreadyStartedError
from temporalio.service import RPCError
from temporalio.worker import Worker

from kit.errors import KitError
from kit.models.retries import Stopped
from kit.temporal import connection
from kit.temporal.rows.coordinator import Coordinator
from kit.temporal.rows.roster import Roster
from kit.temporal.rows.workflows import LONGEST_ROW, MOST_WORKERS_A_ROW, CoordinatorWorkflow, RowWorkflow, Ticket
from kit.values import digest

RESUMABLE_FOR = timedelta(days=7)
LOOK_SECONDS = 0.25
FAREWELL = timedelta(seconds=3)


class Session:
    def __init__(self, client: Client, roster: Roster) -> None:
        self._client, self._roster = client, roster
        self.coordinator = Coordinator()
        self._closing = AsyncExitStack()
        self._waiting = 0
        self._heard_at = time.monotonic()
        self._deserted = False

    async def open(self, name: str) -> None:
        """Join the unfinished run of this name, or begin one. Rows are reused only within a run.

        The run is a workflow that nobody executes: it only stays open, and its id is part of every row's.
        """
        self._run = await self._client.start_workflow(
            "kit.unfinished_run",
            id=f"{self._roster.queue}-run-{digest(name)}",
            task_queue="kit-unfinished-runs",
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            execution_timeout=RESUMABLE_FOR,
        )
        CoordinatorWorkflow.clerks[self.coordinator.id] = self.coordinator.answer
        self._closing.callback(CoordinatorWorkflow.clerks.pop, self.coordinator.id)
        worker = Worker(self._client, task_queue=self.coordinator.id, workflows=[CoordinatorWorkflow])
        self._serving = asyncio.ensure_future(worker.run())
        self._closing.push_async_callback(_shut_down, worker)
        coordinator = await self._client.start_workflow(
            CoordinatorWorkflow.run,
            id=self.coordinator.id,
            task_queue=self.coordinator.id,
            execution_timeout=RESUMABLE_FOR,
        )
        self._closing.push_async_callback(_end, coordinator, "The caller has left.")
        self._closing.callback(asyncio.ensure_future(self._watch()).cancel)

    async def close(self, *, finished: bool) -> None:
        if finished:
            await _end(self._client.get_workflow_handle(self._run.id, run_id=self._run.result_run_id), "Finished.")
        await self._closing.aclose()

    async def receipt(self, key: str, ticket: Ticket, stopped: Callable[[], bool], *, afresh: bool) -> bytes | None:
        """The receipt of the row under `key`: an earlier one unless `afresh`. None if its workflow was cut off."""
        handle = self._client.get_workflow_handle(f"kit-row-{self._run.result_run_id}-{key}")
        result = asyncio.ensure_future(self._execute(handle, ticket, afresh))
        if not self._waiting:
            self._heard_at = time.monotonic()
        self._waiting += 1
        try:
            while not (await asyncio.wait([result], timeout=LOOK_SECONDS))[0]:
                if self._deserted or stopped():
                    result.cancel()
                    await _end(handle, "The caller has stopped.")
                    raise self._roster.nobody() if self._deserted else Stopped("The run was stopped.")
            self._heard_at = time.monotonic()
            return result.result()
        finally:
            self._waiting -= 1
            result.cancel()

    async def _execute(self, handle: WorkflowHandle[Any, Any], ticket: Ticket, afresh: bool) -> bytes | None:
        reuse = WorkflowIDReusePolicy.ALLOW_DUPLICATE if afresh else WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY
        while True:
            try:
                with suppress(WorkflowAlreadyStartedError):
                    await self._client.start_workflow(
                        RowWorkflow.run,
                        ticket,
                        id=handle.id,
                        task_queue=self._roster.queue,
                        id_reuse_policy=reuse,
                        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                        execution_timeout=LONGEST_ROW,
                        task_timeout=timedelta(seconds=ticket.lease_seconds),
                    )
                reuse = WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY
                return await handle.result()
            except WorkflowFailureError as error:
                if not isinstance(error.cause, ActivityError):
                    return None
                raise KitError(
                    f"Row {ticket.index} lost {MOST_WORKERS_A_ROW} workers in turn ({error.cause.cause}). "
                    "Look in their logs for a crash or a lack of memory."
                ) from None
            except RPCError:  # The server may come back. If it does not, the watch ends the wait.
                await asyncio.sleep(1)

    async def _watch(self) -> None:
        """Tell slow rows from a fleet that has gone: when nothing has come back for a while, see if anyone answers."""
        limit = connection.WORKER_WAIT_SECONDS
        while not self._deserted:
            await asyncio.sleep(LOOK_SECONDS)
            if self._waiting and time.monotonic() - self._heard_at > limit / 4:
                if await self._roster.anyone_within(limit / 4):
                    self._heard_at = time.monotonic()
                self._deserted = time.monotonic() - self._heard_at >= limit


async def _end(handle: WorkflowHandle[Any, Any], reason: str) -> None:
    with suppress(RPCError, TimeoutError):  # It has ended already, or the server has.
        await asyncio.wait_for(handle.terminate(reason=reason), FAREWELL.total_seconds())


async def _shut_down(worker: Worker) -> None:
    await asyncio.wait([asyncio.ensure_future(worker.shutdown())], timeout=FAREWELL.total_seconds())
