"""Staying inside Temporal's limits.

It retries a task whose payload is over 2 MiB for ever, and ends a run whose history passes 50 MiB or 51,200 events.
"""

import asyncio
import json
import random
import time
from typing import Any
from weakref import WeakValueDictionary

from temporalio import activity, workflow
from temporalio.client import WorkflowQueryFailedError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from kit.errors import KitError
from kit.runtime.checkpoints.decoding import decode
from kit.runtime.checkpoints.encoding import encode
from kit.temporal import connection
from kit.temporal.graphs.sealing import unseal
from kit.temporal.payloads import pack, unpack

LONGEST_INPUT = 32_000  # An activity fetches a longer one by query, which no history stores.
LARGEST_PAYLOAD = 2_000_000
INPUT_QUERY = "input_of"
FULL_HISTORY_BYTES = 20_000_000  # The rest is for the results of the activities under way.
FULL_HISTORY_EVENTS = 20_000
_PART = 1_000_000
# While a workflow is busy, the server holds one query for it and turns the others away. So they take turns, and retry.
_queues: WeakValueDictionary[Any, asyncio.Lock] = WeakValueDictionary()


def history_is_full() -> bool:
    info = workflow.info()
    size, events = info.get_current_history_size(), info.get_current_history_length()
    return (size > FULL_HISTORY_BYTES or events > FULL_HISTORY_EVENTS) and workflow.patched("continue-within-a-step")


def as_arguments(request: dict[str, Any], what: str) -> list[Any]:
    """A workflow's arguments. A large request goes as bytes, without the third that base64 adds."""
    if len(json.dumps(request)) <= LARGEST_PAYLOAD:
        return [request]
    if len(packed := pack(request)) > LARGEST_PAYLOAD:
        raise KitError(
            f"{what} and its context take {len(packed):,} bytes compressed, and a Temporal payload holds "
            f"{LARGEST_PAYLOAD:,}. Give the context to the worker, with DurableGraph(context=), or keep large values "
            "in a store."
        )
    return [{}, packed]


def held_input(given: Any, order: Any) -> list[bytes] | None:
    """The parts in which an activity will fetch its input. None if that is short enough for the history."""
    encoded = encode([given, order])
    if len(encoded) <= LONGEST_INPUT or not workflow.patched("inputs-by-query"):
        return None
    return [encoded[start : start + _PART] for start in range(0, len(encoded), _PART)]


async def read_input(message: dict[str, Any]) -> list[Any]:
    """In an activity: its input and its order."""
    if "held" not in message:
        return [unseal(message["input"]), unseal(message["order"])]
    async with _queues.setdefault((asyncio.get_running_loop(), activity.info().workflow_run_id), asyncio.Lock()):
        parts = [await _fetch(message["held"], part) for part in range(message["parts"])]
    return decode(b"".join(parts))


async def _fetch(task: str, part: int) -> bytes:
    info, deadline = activity.info(), time.monotonic() + connection.WORKER_WAIT_SECONDS
    handle = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
    while True:
        try:
            return unpack(await handle.query(INPUT_QUERY, args=[task, part]))
        except (RPCError, WorkflowQueryFailedError) as error:
            if isinstance(error, WorkflowQueryFailedError) or time.monotonic() > deadline:
                raise ApplicationError(f"The workflow did not hand over the step's input: {error}") from None
        await asyncio.sleep(random.uniform(0.05, 0.5))
