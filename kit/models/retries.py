"""Keeping a model's outage or refusal apart from a wrong answer."""

import itertools
import logging
import random
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

from kit import context
from kit.context import Supervision
from kit.errors import Halt, KitError
from kit.models.failures import cause_of, classify, never_reached, retry_after
from kit.models.gateway import Attempt
from kit.models.hooks import install
from kit.models.sending import LONGEST_RETRY_AFTER
from kit.models.waiting import Stopped as Stopped
from kit.models.waiting import halt_if_stopped as halt_if_stopped
from kit.models.waiting import wait
from kit.redaction import redact

logger = logging.getLogger(__name__)


BACKOFF_SECONDS = (1.0, 3.0, 9.0)
# How many first rows must meet one refusal to stop a run, and the fewest if the run has no more. A refusal that names
# the row as its cause takes more, since rows that are alike often come together.
_FIRST_ROWS = {"invalid": (5, 1), "overflow": (20, 2), "content": (20, 2)}
_VARYING = re.compile(r"\S*\d\S*")


class ModelUnavailable(KitError):
    """An outage outlasted every retry."""


class ModelRefused(KitError):
    """No row can succeed: the key, the model's name or its settings are wrong."""


class _FirstRows:
    """Notices that a model has refused every row so far in the same words."""

    def __init__(self, rows: int | None) -> None:
        self._rows = rows
        self._tickets = itertools.count()
        self._running: set[int] = set()
        self._working: set[str] = set()
        self._refused: defaultdict[tuple[str, str], list[tuple[int, BaseException]]] = defaultdict(list)
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[int]:
        with self._lock:
            self._running.add(ticket := next(self._tickets))
        try:
            yield ticket
        finally:
            self._running.discard(ticket)

    def note(self, ticket: int, attempt: Attempt) -> None:
        refusals = {
            model: error
            for index, (model, error) in enumerate(attempt.failures)
            # A shorter prompt that then went through has mended an overflow.
            if (cause := cause_of(error)) == "invalid"
            or (cause in _FIRST_ROWS and attempt.answered.get(model, 0) <= index)
        }
        with self._lock:
            self._running.discard(ticket)
            self._working |= attempt.answered.keys() - refusals.keys()
            for model in refusals.keys() - self._working:
                cause = cause_of(error := refusals[model])
                self._refused[model, _VARYING.sub("", str(error)) if cause == "invalid" else cause].append(
                    (ticket, error)
                )
            for (model, _), rows in self._refused.items():
                if model not in self._working:
                    self._halt_if_enough(sorted(rows, key=lambda row: row[0]))

    def _halt_if_enough(self, rows: list[tuple[int, BaseException]]) -> None:
        error = rows[0][1]
        enough, fewest = _FIRST_ROWS[cause_of(error)]
        enough = max(fewest, min(enough, self._rows or enough))
        # Refusals are quicker than replies, so an earlier row that is still running may yet be answered.
        if len(rows) >= enough and all(ticket > rows[enough - 1][0] for ticket in set(self._running)):
            cause = f"The model refused every row so far ({len(rows)}): {describe(error)}"
            raise _halt(ModelRefused(f"{cause}\nCheck the model's settings, and what the graph sends to it."), error)


@lru_cache(maxsize=64)
def _first_rows_of(run: str) -> _FirstRows:
    return _FirstRows(None)


@dataclass(eq=False)
class _Run(Supervision):
    first_rows: _FirstRows = field(default_factory=lambda: _FirstRows(None))


@contextmanager
def supervised(keep_calls: bool = False, rows: int | None = None, part_of: str | None = None) -> Iterator[Supervision]:
    """`rows` is how many the run has. Inside another run, such as a compile, they are that run's rows.

    `part_of` names the run in another process that a worker's row belongs to.
    """
    install()
    outer = context.current().supervision
    shared = _first_rows_of(part_of) if part_of else outer.first_rows if isinstance(outer, _Run) else None
    current = _Run(keep_calls=keep_calls, first_rows=shared or _FirstRows(rows))
    try:
        with context.using(supervision=current):
            yield current
    finally:
        current.stop.set()


def with_retries[T](work: Callable[[], T]) -> T:
    """Run `work` again after an outage, even one that it swallowed. Replies that did arrive replay from the cache."""
    here = context.current()
    if (current := here.supervision) is None or here.row:  # A run within a row is retried with that row.
        return work()
    first_rows = current.first_rows if isinstance(current, _Run) else _FirstRows(None)
    pauses = iter(BACKOFF_SECONDS)
    with first_rows.running() as ticket:
        while True:
            halt_if_stopped()
            attempt = Attempt(BACKOFF_SECONDS)
            try:
                with context.using(attempt=attempt):
                    result = work()
            except Exception as error:
                if (outage := _outage_among(attempt, error)) is None:
                    first_rows.note(ticket, attempt)
                    raise
            else:
                if (outage := _outage_among(attempt)) is None:
                    first_rows.note(ticket, attempt)
                    return result
            pause = _pause_after(outage, next(pauses, None))
            if not current.warned:
                current.warned = True
                logger.warning("Retrying after %s", describe(outage))
            wait(pause)


def describe(error: BaseException) -> str:
    return redact(f"{type(error).__name__}: {error}".strip())


def _pause_after(outage: BaseException, backoff: float | None) -> float:
    if never_reached(outage):
        mend = "Check its address, and that its server is running."
        raise _halt(ModelUnavailable(f"The model cannot be reached: {describe(outage)}\n{mend}"), outage)
    asked = retry_after(outage) or 0
    if backoff is None or asked > LONGEST_RETRY_AFTER:
        when = f"in {asked / 60:,.0f} minutes, as it asks" if asked > LONGEST_RETRY_AFTER else "when it is back"
        mend = f"Run the same command again {when}; finished calls are not paid for twice."
        raise _halt(ModelUnavailable(f"The model stayed unavailable: {describe(outage)}\n{mend}"), outage)
    return max(asked, backoff * random.SystemRandom().uniform(0.75, 1.25))


def _outage_among(attempt: Attempt, *raised: BaseException) -> BaseException | None:
    errors = [*(error for _, error in attempt.failures), *raised]
    for error in errors:
        if isinstance(error, Halt):
            raise error
        if classify(error) == "fatal" and isinstance(error, KitError):
            raise Halt(error)
        if classify(error) == "fatal":
            mend = "Check the model's name, address, key and settings, and the account's credit."
            raise _halt(ModelRefused(f"The model cannot be used: {describe(error)}\n{mend}"), error)
    return next((error for error in errors if classify(error) == "outage"), None)


def _halt(error: KitError, cause: BaseException) -> Halt:
    error.__cause__ = cause
    return Halt(error)
