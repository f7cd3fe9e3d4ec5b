"""Keeping a model's outage or refusal apart from a wrong answer."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from kit import context
from kit.context import Supervision
from kit.errors import Halt, KitError
from kit.models.failures import classify, never_reached
from kit.models.meter import meter
from kit.redaction import redact

logger = logging.getLogger(__name__)

T = TypeVar("T")

BACKOFF_SECONDS = (1.0, 3.0, 9.0)


class ModelUnavailable(KitError):
    """An outage outlasted every retry."""


class ModelRefused(KitError):
    """No row can succeed: the key, the model's name or its settings are wrong."""


class Stopped(KitError):
    """The evaluation that this row belongs to has ended."""


@contextmanager
def supervised(keep_calls: bool = False) -> Iterator[Supervision]:
    current = Supervision(keep_calls=keep_calls)
    try:
        with context.using(supervision=current):
            yield current
    finally:
        current.stop.set()


def halt_if_stopped() -> None:
    here = context.current()
    stopped = (here.supervision and here.supervision.stop.is_set()) or (here.cancelled and here.cancelled.is_set())
    if stopped or (here.row and here.row.abandoned):
        raise Halt(Stopped("The run was stopped."))


def with_retries(work: Callable[[], T]) -> T:
    """Run `work` again after an outage, even one that it swallowed. Replies that did arrive replay from the cache."""
    here = context.current()
    if (current := here.supervision) is None or here.row:  # A run within a row is retried with that row.
        return work()
    pauses = iter(BACKOFF_SECONDS)
    while True:
        halt_if_stopped()
        with meter() as calls:
            try:
                result = work()
                if (outage := _outage_among(calls.failures)) is None:
                    return result
            except Exception as error:
                if (outage := _outage_among([*calls.failures, error])) is None:
                    raise
        if never_reached(outage):
            mend = "Check its address, and that its server is running."
            raise _halt(ModelUnavailable(f"The model cannot be reached: {describe(outage)}\n{mend}"), outage)
        if (pause := next(pauses, None)) is None:
            mend = "Run the same command again when it is back; finished calls are not paid for twice."
            raise _halt(ModelUnavailable(f"The model stayed unavailable: {describe(outage)}\n{mend}"), outage)
        if not current.warned:
            current.warned = True
            logger.warning("Retrying after %s", describe(outage))
        current.stop.wait(pause * random.SystemRandom().uniform(0.75, 1.25))


def describe(error: BaseException) -> str:
    return redact(f"{type(error).__name__}: {error}".strip())


def _outage_among(errors: list[BaseException]) -> BaseException | None:
    for error in errors:
        if isinstance(error, Halt):
            raise error
        if classify(error) == "fatal" and isinstance(error, KitError):
            raise Halt(error)
        if classify(error) == "fatal":
            mend = "Check the model's name, address and key."
            raise _halt(ModelRefused(f"The model cannot be used: {describe(error)}\n{mend}"), error)
    return next((error for error in errors if classify(error) == "outage"), None)


def _halt(error: KitError, cause: BaseException) -> Halt:
    error.__cause__ = cause
    return Halt(error)
