"""Finding the workers that agree with this caller, and naming those that do not."""

import asyncio
import logging
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError

from kit import progress
from kit.errors import KitError
from kit.temporal import connection
from kit.temporal.rows.manifest import Manifest, differences, lobby_queue, row_queue
from kit.temporal.rows.workflows import HelloWorkflow, Introduction

logger = logging.getLogger(__name__)

GLANCE_SECONDS = 3.0


class WorkerMismatch(KitError):
    """The only workers have other code, data, model or options than the caller."""


class Listing(NamedTuple):
    """The server lists a worker for some minutes after its last poll, so it may be dead."""

    name: str
    slots: int
    queue: str


class Roster:
    def __init__(self, client: Client, script: str, manifest: Manifest) -> None:
        self._client, self._script, self._manifest = client, script, manifest
        self.queue = row_queue(script, manifest)

    async def gather(self) -> int:
        """Wait for a worker that agrees with the caller. Returns the slots of all that are listed."""
        ours = asyncio.ensure_future(self._hello(self.queue, connection.WORKER_WAIT_SECONDS))
        refusals: dict[str, str] = {}
        said = False
        try:
            while not (await asyncio.wait([ours], timeout=GLANCE_SECONDS))[0]:
                listed = await self._listed()
                refusals |= await self._refusals(listed)
                if refusals and not any(each.queue == self.queue for each in listed):
                    break
                if not said:
                    progress.say(f"Waiting for a worker: {self._command}")
                    said = True
            if not (ours.done() and ours.result()):
                raise self._mismatch(refusals) if refusals else self.nobody()
        finally:
            ours.cancel()
        listed = await self._listed()
        self._warning = asyncio.ensure_future(self._warn_of(listed))
        return sum(each.slots for each in listed if each.queue == self.queue)

    async def anyone_within(self, seconds: float) -> bool:
        return await self._hello(self.queue, seconds) is not None

    def nobody(self) -> connection.Unreachable:
        return connection.Unreachable(
            f"No worker has answered for {connection.WORKER_WAIT_SECONDS:.0f} seconds. Check the server, and start one "
            f"with: {self._command}\nThe same command then carries on, and pays for no finished row."
        )

    @property
    def _command(self) -> str:
        return f"kit worker {self._script} --temporal {self._client.service_client.config.target_host}"

    def _mismatch(self, refusals: dict[str, str]) -> WorkerMismatch:
        mend = f"Give it the caller's files and options, and start it again: {self._command}"
        return WorkerMismatch(" ".join([*refusals.values(), mend]))

    async def _warn_of(self, listed: list[Listing]) -> None:
        for refusal in (await self._refusals(listed)).values():
            logger.warning("%s The others take its share.", refusal)

    async def _refusals(self, listed: list[Listing]) -> dict[str, str]:
        queues = sorted({each.queue for each in listed} - {self.queue})
        replies = await asyncio.gather(*(self._hello(queue, GLANCE_SECONDS) for queue in queues))
        return {
            queue: f"The worker {reply.name} is refused: it differs in {differences(self._manifest, reply.manifest)}."
            for queue, reply in zip(queues, replies, strict=True)
            if reply
        }

    async def _hello(self, queue: str, seconds: float) -> Introduction | None:
        with suppress(TimeoutError, WorkflowFailureError, RPCError):
            async with asyncio.timeout(seconds):
                return await self._client.execute_workflow(
                    HelloWorkflow.run,
                    id=f"kit-hello-{uuid.uuid4().hex}",
                    task_queue=queue,
                    execution_timeout=timedelta(seconds=seconds),
                    task_timeout=timedelta(seconds=GLANCE_SECONDS),
                )
        return None

    async def _listed(self) -> list[Listing]:
        request = DescribeTaskQueueRequest(
            namespace=self._client.namespace,
            task_queue=TaskQueue(name=lobby_queue(self._script)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        described = await self._client.workflow_service.describe_task_queue(request, retry=True)
        parts = (poller.identity.split(" ", 2) for poller in described.pollers)
        return [Listing(each[0], int(each[1]), each[2]) for each in parts if len(each) == 3 and each[1].isdecimal()]
