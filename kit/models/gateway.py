"""The one path that every model call takes: replay it if possible, else admit it, send it, count it and store it."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

from kit import context
from kit.errors import Halt
from kit.models import budget, failures
from kit.models.meter import announce
from kit.models.prices import Price
from kit.models.usage import Call
from kit.private.langgraph.node_path import current_node

Result = TypeVar("Result")

_in_flight: dict[str, Future[None]] = {}
_in_flight_lock = threading.Lock()


class Exchange(ABC, Generic[Result]):
    """One request, in the terms of the library that makes it."""

    def __init__(self, model: str, key: str | None) -> None:
        self.model = model
        self.key = key  # None when the reply is not to be cached
        self.id: str | None = None
        self._started = time.perf_counter()

    @abstractmethod
    def price(self) -> Price | None: ...

    @abstractmethod
    def recall(self) -> Result | None: ...

    @abstractmethod
    def remember(self, result: Result) -> None: ...

    @abstractmethod
    def calls(self, result: Result) -> list[Call]: ...

    def admit(self) -> None:
        """Ask the budgets, just before a request is sent."""
        if budgets := context.current().budgets:
            budget.admit(budgets, self.model, self.price)

    def count(self, result: Result, *, replayed: bool = False) -> Result:
        seconds = time.perf_counter() - self._started
        if not replayed:
            failures.answered.add(self.model)
        for call in self.calls(result):
            announce(replace(call, node=current_node(), replayed=replayed, seconds=seconds, id=self.id))
        return result

    @contextmanager
    def sending(self) -> Iterator[None]:
        try:
            with context.using(sending=self):
                yield
        except (Exception, Halt) as error:
            failures.blame(error, self.model)
            for meter in context.current().meters:
                meter.failures.append(error)
            raise


def being_sent() -> Exchange[Any] | None:
    """A model that wraps another is one call: the outer one is counted and the inner one passes straight through."""
    return context.current().sending


def run(exchange: Exchange[Result], send: Callable[[], Result]) -> Result:
    if exchange.key is None:
        with exchange.sending():
            return exchange.count(send())
    with _turn(exchange.key) as twin:
        # Blocking an event loop could stall the very call that is waited for.
        if twin and not _on_event_loop():
            twin.result()
        if (result := exchange.recall()) is not None:
            return exchange.count(result, replayed=True)
        with exchange.sending():
            result = exchange.count(send())
        exchange.remember(result)
        return result


async def arun(exchange: Exchange[Result], send: Callable[[], Awaitable[Result]]) -> Result:
    if exchange.key is None:
        with exchange.sending():
            return exchange.count(await send())
    with _turn(exchange.key) as twin:
        if twin:
            await asyncio.wrap_future(twin)
        if (result := await asyncio.to_thread(exchange.recall)) is not None:
            return exchange.count(result, replayed=True)
        with exchange.sending():
            result = exchange.count(await send())
        await asyncio.to_thread(exchange.remember, result)
        return result


@contextmanager
def _turn(key: str) -> Iterator[Future[None] | None]:
    """Yield the identical request that is already in flight, or None when this one is the first."""
    mine: Future[None] = Future()
    mine.set_running_or_notify_cancel()  # a waiter that is cancelled must not cancel it for the others
    with _in_flight_lock:
        first = _in_flight.setdefault(key, mine)
    if first is not mine:
        yield first
        return
    try:
        yield None
    finally:
        del _in_flight[key]
        mine.set_result(None)


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
