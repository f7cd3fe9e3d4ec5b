"""The record of one effect: who may cause it, whether it happened, and what came back.

    (none) -> running -> done
      |        |  ^
      |        v  |
      |       ready <- unknown        running -> unknown after a crash, a timeout or a lost connection
      +-> done (rejected)             unknown -> done or ready, by a person's answer

Every move is a compare-and-swap, so of two runs that race only one acts.
"""

import os
import re
import socket
import time
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

import psutil
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from kit.errors import KitError
from kit.redaction import redact_value
from kit.runtime.answers import APPROVAL, UNKNOWN_EFFECT, check_answer, is_refusal
from kit.runtime.records import ANSWERED, records_of
from kit.runtime.tools.arguments import InvalidArguments
from kit.runtime.tools.attempt import FORMAT, Attempt, pack, readable
from kit.runtime.tools.failures import failure
from kit.runtime.tools.values import as_text, digest, jsonable

Record = dict[str, Any]
_PROCESS = uuid.uuid4().hex  # a restarted container has the same host name and process id
# A time of day, a Unix time or a UUID: what a node may compute afresh each time that it runs.
_FRESH_VALUE = re.compile(
    r"(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:\.\d+)?|\b[12]\d{9}(?:\.\d+|\d{3,9})?\b"
    r"|\b[\da-f]{8}(?:-?[\da-f]{4}){3}-?[\da-f]{12}\b"
)


class Effect:
    def __init__(
        self,
        attempt: Attempt,
        name: str,
        tool: str,
        given: dict[str, Any],
        validate: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> None:
        self._attempt, self._name, self._tool, self._given, self._validate = attempt, name, tool, given, validate
        self.key = ""
        self._claimed: Record = {}
        shape, fresh_values = _FRESH_VALUE.subn("?", as_text(given))
        self._shape = attempt.name_call(tool, "shape", shape) if fresh_values else None

    @property
    def _record_key(self) -> tuple[str, str]:
        return self._attempt.task.thread_id, f"effect:{self.key}"

    def begin(self, *, approve: bool, context: dict[str, Any], seconds: float) -> Record:
        """Return a record that is done, or one that is running and ours. Pause if a person must speak first."""
        self._attempt.write_journal()
        self.key = self._attempt.effect_key(self._name)
        if self._shape and self._may_be_a_repeat(self._shape):
            self._doubt(self._shape)
        while True:
            record = readable(self._attempt.records.get(*self._record_key))
            # A call that was rejected before the state was edited is asked about again.
            stale = record and record.get("rejected_in") not in (None, self._attempt.task.namespace)
            if record is None or record["state"] == "ready" or stale:
                decided = self._decide(None if stale else record, approve, context)
                if decided["state"] != "done":
                    decided |= {"state": "running", **_lease(seconds)}
                    self._note_shape()
                if self._move(record, decided):
                    self._claimed = decided
                    return decided
            elif record["state"] == "done":
                return record
            elif _under_way(record):
                time.sleep(0.02)
            else:
                request = _unknown_request(record)
                self._move(record, _settled(record, self._ask(request), self._attempt.task.saver))

    def finish(self, result: dict[str, Any]) -> None:
        """Record the result, even one that comes after the call was given up as unknown."""
        done = self._claimed | result | {"state": "done"}
        while (record := self._attempt.records.get(*self._record_key)) and record["run"] == done["run"]:
            if record["state"] == "done" or self._move(record, done):
                return

    def release(self) -> None:
        """Nothing happened, so a later attempt may run the call."""
        self._move(self._claimed, self._claimed | {"state": "ready"})

    def lose(self, reason: str) -> None:
        self._move(self._claimed, self._claimed | {"state": "unknown", "reason": reason})

    def _note_shape(self) -> None:
        if self._shape:
            records, where = self._attempt.records, (self._record_key[0], self._attempt.record_name(self._shape))
            if old := records.claim(*where, new := {"name": self._name, "key": self.key}):
                records.swap(*where, old, new)

    def _may_be_a_repeat(self, shape: str) -> bool:
        """Whether an earlier attempt acted on a call that differs from this one only in a time or a UUID."""
        records, thread = self._attempt.records, self._attempt.task.thread_id
        earlier = records.get(thread, self._attempt.record_name(shape))
        if not earlier or records.get(*self._record_key):
            return False
        acted = (record := records.get(thread, f"effect:{earlier['key']}")) and record["state"] != "ready"
        return bool(acted) and not self._attempt.makes_call(earlier["name"])

    def _doubt(self, shape: str) -> None:
        """Record the call as unknown, under a key that the next attempt finds whatever its arguments are."""
        self.key = self._attempt.effect_key(shape)
        reason = "An earlier attempt at this node made the same call, but for a time or a UUID in its arguments."
        call = {"key": self.key, "tool": self._tool, "args": jsonable(self._validate(self._given)), "edits": {}}
        self._move(None, call | {"format": FORMAT, "request": "", "run": "", "state": "unknown", "reason": reason})

    def _decide(self, record: Record | None, approve: bool, context: dict[str, Any]) -> Record:
        request = {"kind": APPROVAL, "tool": self._tool, "args": jsonable(self._validate(self._given))}
        if plain := {name: value for name, value in context.items() if isinstance(value, str | int | float)}:
            request["context"] = redact_value(plain)
        request["id"] = digest(self.key, request, plain)
        if record and (not approve or record["request"] == request["id"]):
            return dict(record)
        answer = self._ask(request) if approve else True
        edits = answer["args"] if isinstance(answer, dict) else {}
        try:
            args = jsonable(self._validate(self._given | edits))
        except InvalidArguments as problem:
            self._pause(request | {"problem": str(problem)})
        decided = {"format": FORMAT, "key": self.key, "tool": self._tool, "args": args, "request": request["id"]}
        decided |= {"edits": jsonable(edits), "state": "ready", "run": ""}
        if is_refusal(answer):
            task = self._attempt.task
            return _refused(decided, "rejected", answer, task.saver) | {"rejected_in": task.namespace}
        return decided

    def _ask(self, request: dict[str, Any]) -> Any:
        answers = self._attempt.task.answers
        if request["id"] not in answers:
            self._pause(request)
        check_answer(request["kind"], answers[request["id"]])
        self._attempt.records.claim(self._attempt.task.thread_id, ANSWERED + request["id"], True)
        return answers[request["id"]]

    def _pause(self, request: dict[str, Any]) -> NoReturn:
        self._attempt.pause()
        # Not `interrupt()`: that matches answers by their order, and this id matches them to the exact request.
        raise GraphInterrupt((Interrupt(request, id=request["id"]),))

    def _move(self, old: Record | None, new: Record) -> bool:
        records = self._attempt.records
        return (
            records.claim(*self._record_key, new) is None if old is None else records.swap(*self._record_key, old, new)
        )


def unknown_effects(saver: Any, thread_id: str) -> list[dict[str, Any]]:
    """The thread's effects that may or may not have happened, each as the request that a resume would pause with."""
    return [_unknown_request(record) for record in _unknown_records(saver, thread_id)]


def settle(saver: Any, thread_id: str, key: str, answer: Any) -> None:
    """Answer for an unknown effect without running the graph. `key` may be any unique prefix."""
    check_answer(UNKNOWN_EFFECT, answer)
    matches = [record for record in _unknown_records(saver, thread_id) if record["key"].startswith(key)]
    if len(matches) != 1:
        raise KitError(f"Thread {thread_id!r} has {len(matches)} unknown effects whose key starts with {key!r}.")
    record, records = matches[0], records_of(saver)
    if not (records and records.swap(thread_id, f"effect:{record['key']}", record, _settled(record, answer, saver))):
        raise KitError(f"The effect {record['key']} was settled meanwhile. Look at the thread again.")


def _unknown_records(saver: Any, thread_id: str) -> list[Record]:
    records = records_of(saver)
    stored = dict(records.items(thread_id)) if records else {}
    effects = [record for name, record in stored.items() if name.startswith("effect:") and readable(record)]
    return [record for record in effects if record["state"] in ("running", "unknown") and not _under_way(record)]


def _unknown_request(record: Record) -> dict[str, Any]:
    return {
        "kind": UNKNOWN_EFFECT,
        "id": digest(record["key"], record["run"]),
        "tool": record["tool"],
        "args": record["args"],
        "key": record["key"],
        "reason": record["reason"],
    }


def _settled(record: Record, answer: Any, saver: Any) -> Record:
    if is_refusal(answer):
        return _refused(record, "abandoned", answer, saver)
    if "result" in answer:
        return record | pack(saver, answer["result"], []) | {"state": "done"}
    return record | {"state": "ready"}


def _refused(record: Record, kind: str, answer: Any, saver: Any) -> Record:
    message = f"A person {kind} this call" + (f": {answer}" if answer else ".")
    return record | pack(saver, failure(kind, message), []) | {"state": "done"}


def _lease(seconds: float) -> Record:
    owner = {"host": socket.gethostname(), "pid": os.getpid(), "process": _PROCESS}
    reason = "The run stopped before the result was recorded."
    return {"run": uuid.uuid4().hex, "until": time.time() + seconds, "reason": reason, **owner}


def _under_way(record: Record) -> bool:
    """Whether some run may still be in the call. One on another host is trusted until its time is up."""
    if record["state"] != "running" or time.time() > record["until"]:
        return False
    if record["host"] != socket.gethostname():
        return True
    return record["process"] == _PROCESS if record["pid"] == os.getpid() else _alive(record["pid"])


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
