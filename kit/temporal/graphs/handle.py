"""Following a run of a graph, and answering its pauses."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from langgraph.types import Interrupt
from temporalio.client import WorkflowFailureError, WorkflowHandle, WorkflowQueryFailedError, WorkflowUpdateFailedError
from temporalio.service import RPCError, RPCStatusCode

from kit.errors import KitError
from kit.temporal import connection
from kit.temporal.graphs.sealing import seal_news, unseal
from kit.temporal.graphs.workflow import GraphWorkflow

LONGEST_LOOK_SECONDS = 2.0


class RunFailed(KitError):
    """A run ended in an error that nothing handled, or was cancelled."""


class GraphRun:
    """`handle` is the SDK's own, for cancelling the run or reading its history."""

    def __init__(self, handle: WorkflowHandle[Any, Any]) -> None:
        self.handle = handle

    async def wait(self) -> list[Interrupt]:
        """The run's pauses, once it has any; or none, once it has ended."""
        return await self._follow(past_pauses=False)

    async def result(self) -> Any:
        """The final state. It waits through pauses, which someone else may answer."""
        await self._follow(past_pauses=True)
        try:
            return unseal(await self.handle.result())
        except WorkflowFailureError as error:
            raise RunFailed(f"The run {self.handle.id!r} failed: {error.cause}") from None

    async def answer(self, pause_id: str, answer: Any) -> None:
        """Returns when the answer is in the history. One that does not fit is refused, and the run goes on waiting."""
        update = self.handle.execute_update(GraphWorkflow.answer, args=[pause_id, seal_news(answer, "The answer")])
        try:
            await asyncio.wait_for(update, connection.WORKER_WAIT_SECONDS)
        except WorkflowUpdateFailedError as error:
            raise KitError(getattr(error.cause, "message", str(error))) from None
        except RPCError as error:
            raise KitError(f"The run {self.handle.id!r} takes no answer: {error.message}") from None
        except TimeoutError:
            raise self._nobody() from None

    async def _follow(self, *, past_pauses: bool) -> list[Interrupt]:
        ended = asyncio.ensure_future(self._end())
        pause, heard_at = 0.05, time.monotonic()
        try:
            while not (await asyncio.wait([ended], timeout=pause))[0]:
                asking = asyncio.ensure_future(self._pending())
                await asyncio.wait([ended, asking], return_when=asyncio.FIRST_COMPLETED)
                if asking.cancel():
                    break
                if (pauses := asking.result()) is not None:
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > connection.WORKER_WAIT_SECONDS:
                    raise self._nobody()
                if pauses and not past_pauses:
                    return pauses
                pause = min(2 * pause, LONGEST_LOOK_SECONDS)
            ended.result()
            return []
        finally:
            ended.cancel()

    async def _end(self) -> None:
        while True:
            try:
                with suppress(WorkflowFailureError):
                    await self.handle.result()
                return
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    raise KitError(f"There is no run named {self.handle.id!r}. Check the id and namespace.") from None
                await asyncio.sleep(1)

    async def _pending(self) -> list[Interrupt] | None:
        """None if no worker answers."""
        timeout = timedelta(seconds=connection.WORKER_WAIT_SECONDS / 4)
        with suppress(RPCError, WorkflowQueryFailedError):
            pauses = unseal(await self.handle.query(GraphWorkflow.pending_exactly, rpc_timeout=timeout))
            return [Interrupt(pause["value"], pause["id"]) for pause in pauses]
        return None

    def _nobody(self) -> connection.Unreachable:
        return connection.Unreachable(
            f"No worker has answered for the run {self.handle.id!r} in {connection.WORKER_WAIT_SECONDS:.0f} seconds. "
            "It goes on when one is back: check the server, and start `kit worker` with the graph that it began on."
        )
