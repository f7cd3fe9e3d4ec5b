"""A worker process: a task's rows, and its graph as a workflow."""

import asyncio
import inspect
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import dspy
from temporalio.worker import Worker

from kit import progress
from kit.bridge.graph_builder import built
from kit.evaluation.task import Task
from kit.sources import split_target
from kit.temporal.connection import connect, process_name
from kit.temporal.graphs.durable import DurableGraph
from kit.temporal.graphs.errors import NotAdaptable
from kit.temporal.rows.worker import RowService


async def serve(
    address: str,
    script: str,
    task: Task,
    *,
    slots: int,
    graph: Any = None,
    options: Mapping[str, Any] | None = None,
    other_models: Sequence[dspy.BaseLM] = (),
) -> None:
    """Serve until Ctrl-C or SIGTERM, then finish the work in hand. `graph` is the task's graph, perhaps tuned."""
    client = await connect(address)
    rows = RowService(script, task, options or {}, other_models)
    workers = rows.workers(client, slots)
    lines = [f"Worker {process_name()} has {slots} slots.", f"Rows: {rows.queue}"]
    try:
        durable = _durable(graph or built(task.graph), Path(split_target(script)[0]).stem, task)
        workers.append(durable.worker(client, slots=slots))
        lines.append(f"Workflow kit.graph: {durable.queue}")
    except NotAdaptable as error:
        lines.append(f"No workflow: {error}")
    await _until_told(workers, "\n".join(lines))


def _durable(graph: Any, name: str, task: Task) -> DurableGraph:
    # A function makes a context for each row of an evaluation. A run brings its own.
    context = None if inspect.isroutine(task.context) else task.context
    return DurableGraph(graph, name, config=task.config, context=context)


async def _until_told(workers: list[Worker], greeting: str) -> None:
    told = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, told.set)
    running = [asyncio.ensure_future(each) for each in (told.wait(), *(worker.run() for worker in workers))]
    progress.say(greeting)
    ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    progress.say("Finishing the work in hand. Interrupt again to leave it to the other workers.")
    await asyncio.gather(*(worker.shutdown() for worker in workers))
    sys.unraisablehook = lambda _: None  # The runs that stay open complain as Python tears their coroutines down.
    for each in ended:
        each.result()
