"""Mini durable execution, after Temporal.

A workflow is ordinary code that touches the world only through its `Workflow`. Each result is appended to a history.
After a crash the workflow runs again from its first line, and is handed the recorded results until they run out.
So a workflow must be deterministic, and an activity must bear being run twice: a crash can fall between an effect and
its record.
"""

import json
import os
import random
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VERSION = 1
Event = dict[str, Any]


class NonRetryableError(Exception):
    """Raised by an activity when trying again cannot help, as with a bad argument."""


class ActivityError(Exception):
    """An activity has failed for good. `kind` is the name of its last error."""

    def __init__(self, activity: str, kind: str, message: str, attempts: int) -> None:
        super().__init__(f"{activity} failed on attempt {attempts}: {kind}: {message}")
        self.kind, self.attempts = kind, attempts


class NondeterminismError(BaseException):
    """The code no longer does what its history says. Not an Exception, so that no fallback in a workflow hides it."""


@dataclass(frozen=True)
class RetryPolicy:
    maximum_attempts: int = 3
    initial_interval: float = 1
    backoff_coefficient: float = 2
    maximum_interval: float = 100
    non_retryable: tuple[type[Exception], ...] = ()


@dataclass
class VirtualClock:
    """Sleeping moves the time at once, so a test can wait a week. For real time, pass the `time` module instead."""

    seconds: float = 0

    def time(self) -> float:
        return self.seconds

    def sleep(self, seconds: float) -> None:
        self.seconds += seconds


class History:
    """A JSON event a line. A line counts once it has its newline; one that a crash cut short is dropped."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        data = self.path.read_bytes() if self.path.exists() else b""
        whole = data[: data.rfind(b"\n") + 1]
        opening = b'{"history": '
        if not (data.startswith(opening) or opening.startswith(data)):
            raise ValueError(f"{path} is not a workflow's history. Give each run a file of its own.")
        self.events: list[Event] = [json.loads(line) for line in whole.splitlines()]
        if self.events and (version := self.events[0]["history"]) > VERSION:
            raise ValueError(f"{path} is a history of version {version}, and this code reads up to {VERSION}.")
        if whole != data:
            os.truncate(path, len(whole))
        if not self.events:
            self.append({"history": VERSION, "run": uuid.uuid4().hex})

    def append(self, event: Event) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self.events.append(_as_stored(event))


_key: ContextVar[str] = ContextVar("mini_idempotency_key")


def idempotency_key() -> str:
    """Inside an activity: the same on every attempt and after a crash, so that a receiver can drop a repeat."""
    return _key.get()


class Workflow:
    def __init__(self, history: History, clock: Any) -> None:
        self._history, self._clock = history, clock
        self._position = 1

    def execute_activity(self, activity: Callable[..., Any], *args: Any, retry: RetryPolicy | None = None) -> Any:
        """Each attempt and each wait is an event, so a crash does not reset the count or the backoff."""
        retry, name = retry or RetryPolicy(), activity.__name__
        key = f"{self._history.events[0]['run']}-{self._position}"
        attempt, interval = 1, retry.initial_interval
        while True:
            outcome = self.step(["activity", name, args], lambda: _attempt(activity, args, key, retry))
            if "result" in outcome:
                return outcome["result"]
            if not outcome["retryable"] or attempt >= retry.maximum_attempts:
                raise ActivityError(name, outcome["kind"], outcome["message"], attempt)
            self.sleep(min(interval, retry.maximum_interval))
            attempt, interval = attempt + 1, interval * retry.backoff_coefficient

    def sleep(self, seconds: float) -> None:
        """The deadline is recorded first, so after a crash only what is left of the wait remains."""
        deadline = self.step(["timer", seconds], lambda: self._clock.time() + seconds)
        self.step(["timer fired"], lambda: self._clock.sleep(max(0, deadline - self._clock.time())))

    def now(self) -> float:
        return self.step(["now"], self._clock.time)

    def random(self) -> float:
        return self.step(["random"], random.random)

    def step(self, command: list[Any], perform: Callable[[], Any]) -> Any:
        """The whole idea: if the history has this step, return what it gave; if not, do it and write that down."""
        events = self._history.events
        command = _as_stored(command)
        if self._position == len(events):
            self._history.append({"command": command, "result": perform(), "at": self._clock.time()})
        event = events[self._position]
        if event["command"] != command:
            raise NondeterminismError(
                f"Line {self._position + 1} of {self._history.path} records {event['command']}, but the code now "
                f"asks for {command}. Finish this run with the code and the input that began it."
            )
        self._position += 1
        return _as_stored(event["result"])


def run(workflow: Callable[..., Any], *args: Any, history: str | Path, clock: Any = None) -> Any:
    """Start `workflow(Workflow, *args)`, or carry on from the file `history`. One process may run it at a time."""
    log = History(history)
    flow = Workflow(log, clock or VirtualClock(log.events[-1].get("at", 0)))
    flow.step(["started", workflow.__name__, args], lambda: None)
    result = workflow(flow, *args)
    return flow.step(["completed", result], lambda: result)


def _attempt(activity: Callable[..., Any], args: tuple[Any, ...], key: str, retry: RetryPolicy) -> Event:
    token = _key.set(key)
    try:
        result = activity(*_as_stored(args))
    except Exception as error:
        final = isinstance(error, (NonRetryableError, *retry.non_retryable))
        return {"kind": type(error).__name__, "message": str(error), "retryable": not final}
    finally:
        _key.reset(token)
    return {"result": result}


def _as_stored(value: Any) -> Any:
    """The first run must see what a replay will see: a fresh copy, and a list where there was a tuple."""
    return json.loads(json.dumps(value))
