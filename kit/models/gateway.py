"""The one path that every model call takes: replay it if possible, else admit it, send it, count it and store it."""

import asyncio
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from kit import context
from kit.errors import Halt
from kit.models import cache, failures, waiting
from kit.models.limits import Limits
from kit.models.prices import Price
from kit.models.usage import Call
from kit.private.langgraph.node_path import current_node

logger = logging.getLogger(__name__)


listeners: dict[object, Callable[[Call], None]] = {}
# One lock for all budgets, so that nested ones admit a call together or not at all.
budget_lock = threading.RLock()

_in_flight: dict[str, Future[None]] = {}
_lock = threading.Lock()


@dataclass
class Attempt:
    """What the model calls have met in one try at a row, or at grading it."""

    backoff: Sequence[float]
    failures: list[tuple[str, BaseException]] = field(default_factory=list)
    answered: dict[str, int] = field(default_factory=dict)  # By model: how many failures came before its last reply.
    requests: Counter[str] = field(default_factory=Counter)


class Exchange[Result](ABC):
    """One request, in the terms of the library that makes it."""

    def __init__(self, model: str, server: object, call_id: str | None) -> None:
        here = context.current()
        self.model, self.id = model, call_id
        self.endpoint = model, server
        # Whether the kit makes the retries that the library would, to count and pace them.
        self.managed = bool(here.budgets or here.supervision)
        self.retries = 0
        self.request: dict[str, Any] | None = None  # None when the reply is not to be cached
        self.key: str | None = None
        self.limits: Limits | None = None  # The model object's own.
        self.settle: Callable[[int, int], None] | None = None  # Tells its cap the tokens that were used.
        self.model_seconds: float | None = None
        self._stored_seconds: float | None = None
        self._started = self.sent_at = time.perf_counter()

    @abstractmethod
    def price(self) -> Price | None: ...

    @abstractmethod
    def prompt(self) -> Any:
        """All that the model will read, in any form whose text is about as long."""

    @abstractmethod
    def recall(self) -> Result | None: ...

    @abstractmethod
    def remember(self, result: Result) -> None: ...

    @abstractmethod
    def calls(self, result: Result) -> list[Call]: ...

    def cache_as(self, request: dict[str, Any], sampled: bool) -> Any:
        """Key the reply. Where production would draw a new sample, this returns which sample the row is asking for."""
        here, sample = context.current(), None
        key = cache.key_of(request)
        if key and sampled and (scope := here.row or here.attempt):
            node = current_node()
            with _lock:
                scope.requests[f"{node} {key}"] += 1
                sample = [here.row and here.row.key, node, scope.requests[f"{node} {key}"]]
            key = cache.key_of(request := {**request, "sample": sample})
        self.request, self.key = request if key else None, key
        return sample

    def took(self, seconds: float | None) -> bool:
        """Take the time that was stored with a reply, and say whether that reply will do."""
        self._stored_seconds = seconds
        return seconds is not None or not context.current().needs_seconds

    def count(self, result: Result, *, replayed: bool = False) -> Result:
        seconds, here = time.perf_counter() - self._started, context.current()
        if replayed:
            self.model_seconds = self._stored_seconds
        else:
            failures.answered.add(self.model)
            self.model_seconds = self.model_seconds or time.perf_counter() - self.sent_at
        if here.attempt:
            here.attempt.answered[self.model] = len(here.attempt.failures)
        node = current_node() if here.node is None else here.node
        calls = self.calls(result)
        if self.settle and calls and all(call.input_tokens is not None for call in calls):
            self.settle(sum(call.input_tokens or 0 for call in calls), sum(call.output_tokens or 0 for call in calls))
        for call in calls:
            call = replace(call, seconds=seconds, model_seconds=self.model_seconds and self.model_seconds / len(calls))
            _announce(replace(call, node=node, replayed=replayed, id=self.id, key=self.key))
        return result

    @contextmanager
    def sending(self) -> Iterator[None]:
        try:
            with context.using(sending=self):
                yield
        except (Exception, Halt) as error:
            failures.blame(error, self.model)
            here = context.current()
            for meter in here.meters:
                meter.failures.append(error)
            if here.attempt:
                here.attempt.failures.append((self.model, error))
            raise


def being_sent() -> Exchange[Any] | None:
    """A model that wraps another is one call: the outer one is counted and the inner one passes straight through."""
    return context.current().sending


def work_reporter() -> Callable[[float], None]:
    """For a model that knows its time better than a clock around the request does. Any thread may call it."""
    exchange = being_sent()

    def report(seconds: float) -> None:
        if exchange:
            exchange.model_seconds = (exchange.model_seconds or 0) + seconds

    return report


def admit(budgets: Sequence[Any], model: str, find_price: Callable[[], Price | None]) -> None:
    """Take one call from each budget, or halt."""
    for budget in budgets:
        _halt_on(budget.ask_elsewhere(model, find_price), budget)
    price = find_price() if any(budget.dollars is not None for budget in budgets) else None
    with budget_lock:
        for budget in budgets:
            _halt_on(budget.refusal(model, price), budget)
        for budget in budgets:
            budget.take_call()


def _halt_on(refusal: Any, budget: Any) -> None:
    if refusal:
        refusal.budget = budget
        raise Halt(refusal)


def _announce(call: Call) -> None:
    here = context.current()
    for reader in (*here.budgets, *here.meters):
        reader.record(call)
    for listener in list(listeners.values()):
        try:
            listener(call)
        except Exception:  # a broken listener must not lose a reply that was paid for
            logger.exception("A listener to model calls failed.")


def run[Result](exchange: Exchange[Result], send: Callable[[], Result]) -> Result:
    if exchange.key is None:
        with exchange.sending():
            return exchange.count(send())
    with _turn(exchange.key) as twin:
        # Blocking an event loop could stall the very call that is waited for.
        if twin and not _on_event_loop():
            while not twin.done():
                since = time.monotonic()
                futures.wait([twin], waiting.STEP_SECONDS)
                waiting.credit(since)
        if (result := exchange.recall()) is not None:
            return exchange.count(result, replayed=True)
        with exchange.sending():
            result = exchange.count(send())
        exchange.remember(result)
        return result


async def arun[Result](exchange: Exchange[Result], send: Callable[[], Awaitable[Result]]) -> Result:
    if exchange.key is None:
        with exchange.sending():
            return exchange.count(await send())
    with _turn(exchange.key) as twin:
        if twin:
            finished = asyncio.wrap_future(twin)
            while not finished.done():
                since = time.monotonic()
                await asyncio.wait([finished], timeout=waiting.STEP_SECONDS)
                waiting.credit(since)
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
    with _lock:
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
