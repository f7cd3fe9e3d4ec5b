"""Sending one request: its turn under a rate limit, its admission by the budgets, and the retries of its library."""

import functools
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from kit import context
from kit.models import failures, waiting
from kit.models.gateway import Exchange, admit
from kit.models.limits import Reservation, limiter_of, limits_for
from kit.models.pacing import pace_of

LONGEST_RETRY_AFTER = 600.0
_BACKOFF = (1.0, 3.0, 9.0)
# Limits are mostly counted by the minute, so a limit gets this many times an outage's backoff to let something through.
_RATE_LIMIT_PATIENCE = 10
# An image or a file costs far fewer tokens than its encoding has characters.
_ENCODED = re.compile(r"([A-Za-z0-9+/]{4000})[A-Za-z0-9+/]+")


class Tries:
    def __init__(self, exchange: Exchange[Any]) -> None:
        here = context.current()
        self._exchange, self._budgets = exchange, here.budgets
        self._backoff = here.attempt.backoff if here.attempt else _BACKOFF
        self._pace = pace_of(exchange.endpoint) if here.supervision else None
        self._limiter = limiter_of(exchange.endpoint, limits_for(exchange.model, exchange.limits))
        self._characters = len(_ENCODED.sub(r"\1", str(exchange.prompt()))) if self._limiter else 0
        self._replies_seen = self._failures = self._refusals = 0

    def until_turn(self) -> float:
        now = time.monotonic()
        if (pause := self._pace.take_turn(now) if self._pace else 0.0) or not self._limiter:
            return pause
        if not isinstance(reservation := self._limiter.reserve(now, self._characters), Reservation):
            return reservation
        self._exchange.settle = functools.partial(self._limiter.settle, reservation)
        return 0.0

    def admit(self) -> None:
        if self._budgets:
            admit(self._budgets, self._exchange.model, self._exchange.price)
        self._exchange.sent_at = time.perf_counter()

    def succeeded(self) -> None:
        if self._pace:
            self._pace.note_reply(time.monotonic())

    def pause_after(self, error: Exception) -> float | None:
        """The seconds to wait before sending again, or None to give up."""
        failures.blame(error, self._exchange.model)
        if self._exchange.settle and failures.cause_of(error) == "throttled":
            self._exchange.settle(0, 0)
        if not self._exchange.managed or (cause := failures.cause_of(error)) not in ("throttled", "outage"):
            return None
        asked = failures.retry_after(error)
        if (asked or 0) > LONGEST_RETRY_AFTER:
            return None
        if cause == "throttled" and self._pace:
            return self._pause_under_limit(asked)
        self._failures += 1
        if self._failures > self._exchange.retries:
            return None
        return self._backed_off(self._failures) if asked is None else asked

    def _pause_under_limit(self, asked: float | None) -> float | None:
        pace, now = self._pace, time.monotonic()
        assert pace
        pace.note_refusal(now, asked)
        if now - (pace.refused_since or now) > _RATE_LIMIT_PATIENCE * sum(self._backoff):
            return None
        self._refusals = 1 if pace.replies > self._replies_seen else self._refusals + 1
        self._replies_seen = pace.replies
        return asked or self._backed_off(self._refusals - 4)

    def _backed_off(self, count: int) -> float:
        doubled = self._backoff[0] * 2 ** (min(count, 10) - 2)
        return min(doubled, self._backoff[-1]) * random.SystemRandom().uniform(0.75, 1.25)


def send[T](exchange: Exchange[Any], request: Callable[[], T], may_resend: Callable[[], bool] = lambda: True) -> T:
    tries = Tries(exchange)
    while True:
        while pause := tries.until_turn():
            waiting.wait(pause)
        tries.admit()
        try:
            reply = request()
        except Exception as error:
            if (again := tries.pause_after(error)) is None or not may_resend():
                raise
            waiting.wait(again)
        else:
            tries.succeeded()
            return reply


async def asend[T](
    exchange: Exchange[Any], request: Callable[[], Awaitable[T]], may_resend: Callable[[], bool] = lambda: True
) -> T:
    tries = Tries(exchange)
    while True:
        while pause := tries.until_turn():
            await waiting.await_for(pause)
        tries.admit()
        try:
            reply = await request()
        except Exception as error:
            if (again := tries.pause_after(error)) is None or not may_resend():
                raise
            await waiting.await_for(again)
        else:
            tries.succeeded()
            return reply
