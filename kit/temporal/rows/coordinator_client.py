"""How a worker reaches the coordinator of the caller whose row it runs."""

import asyncio
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from itertools import count
from typing import Any

from cachetools import TTLCache
from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.service import RPCError

from kit.errors import Halt, KitError
from kit.models.budget import Budget, BudgetError, BudgetExceeded
from kit.models.prices import Price
from kit.models.usage import Call
from kit.runtime.checkpoints.decoding import decode
from kit.runtime.checkpoints.encoding import encode
from kit.temporal.rows.coordinator import PIECE
from kit.temporal.rows.workflows import Ticket

# So that the rows which a dead caller left in the queue do not each wait for it.
_silent: TTLCache[str, bool] = TTLCache(maxsize=1000, ttl=10)


class Abandoned(KitError):
    """The caller no longer waits for this row."""


class CoordinatorClient:
    """Made on the worker's event loop, and used from the row's threads."""

    def __init__(self, client: Client, ticket: Ticket) -> None:
        self.attempt = uuid.uuid4().hex
        self._coordinator, self._ticket = client.get_workflow_handle(ticket.coordinator), ticket
        self._loop = asyncio.get_running_loop()

    def ask(self, verb: str, *arguments: Any) -> Any:
        request = encode([self._ticket.account, verb, self.attempt, *arguments])
        wanted, reply = asyncio.run_coroutine_threadsafe(self._query(request), self._loop).result()
        if not wanted:
            raise Halt(Abandoned("It lost touch with the caller."))
        return reply

    def fetch_setup(self) -> bytes:
        data = b""
        while len(piece := self.ask("fetch", len(data))) == PIECE:
            data += piece
        return data + piece

    def deliver(self, data: bytes) -> None:
        for offset in range(0, len(data), PIECE):
            self.ask("deliver", offset, data[offset : offset + PIECE])

    async def _query(self, request: bytes) -> Any:
        deadline = time.monotonic() + self._ticket.lease_seconds
        while self._ticket.coordinator not in _silent:
            if (left := deadline - time.monotonic()) <= 0:
                _silent[self._ticket.coordinator] = True
                break
            try:
                return decode(await self._coordinator.query("ask", request, rpc_timeout=timedelta(seconds=left)))
            except RPCError, WorkflowQueryFailedError:
                await asyncio.sleep(0.2)
        return False, None


class CallersBudget(Budget):
    """Asks the caller's budgets before each request, so that all workers together keep the caps as one process does."""

    def __init__(self, coordinator: CoordinatorClient, caps: list[str]) -> None:
        super().__init__()
        self._coordinator, self._callers_caps = coordinator, caps
        self.ended: list[Call] = []
        self._reported, self._requests_made = 0, count()

    def record(self, call: Call) -> None:
        self.ended.append(replace(call, messages=(), reply="", tool_calls=()))

    def ask_elsewhere(self, model: str, find_price: Callable[[], Price | None]) -> BudgetError | None:
        if not self._callers_caps:
            return None
        price, first = find_price() if "dollars" in self._callers_caps else None, self._reported
        news = self.ended[first:]
        admitted = self._coordinator.ask("admit", next(self._requests_made), model, price, first, news)
        self._reported = max(self._reported, first + len(news))
        return None if admitted else BudgetExceeded("The caller's budget refused a call.")
