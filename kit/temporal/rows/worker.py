"""Serving a task's rows, through the same runner as a local run."""

import threading
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from datetime import timedelta
from typing import Any

import dspy
from cachetools import LRUCache
from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

from kit import context
from kit.bridge.outcome import Outcome
from kit.errors import Halt, KitError
from kit.evaluation.evaluate import typed_examples
from kit.evaluation.program import as_program
from kit.evaluation.runner import Job, Runner
from kit.evaluation.task import SPLITS, Task
from kit.models.retries import describe, supervised
from kit.temporal import connection
from kit.temporal.activities import in_thread
from kit.temporal.payloads import LARGEST, Raised, holds_credential, pack, unpack
from kit.temporal.rows.coordinator_client import CallersBudget, CoordinatorClient
from kit.temporal.rows.manifest import lobby_queue, manifest, row_queue
from kit.temporal.rows.results import Receipt, Result
from kit.temporal.rows.setup import Findings, Setup
from kit.temporal.rows.traces import Follower, reaches
from kit.temporal.rows.workflows import HELLO_ACTIVITY, ROW_ACTIVITY, HelloWorkflow, Introduction, RowWorkflow, Ticket
from kit.values import digest

SETUPS_KEPT = 64


def examples_by_key(task: Task) -> dict[str, dspy.Example]:
    """Each row under its hash, and its inputs alone under theirs, which is all that a stock optimizer passes."""
    rows = [row for split in SPLITS for row in task.split(split) or ()]
    rows += typed_examples(as_program(task.graph, user=task.user), rows)
    return {digest(dict(each.items())): each for row in rows for each in (row.inputs(), row)}


class RowService:
    def __init__(
        self, script: str, task: Task, options: Mapping[str, Any], other_models: Sequence[dspy.BaseLM] = ()
    ) -> None:
        self._task, self._untuned = task, as_program(task.graph, **task.options)
        self._models = [lm for lm in (dspy.settings.lm, context.current().lm, *other_models) if lm]
        self._examples = examples_by_key(task)
        self._introduction = Introduction(connection.process_name(), manifest(script, task, self._untuned, options))
        self.lobby, self.queue = lobby_queue(script), row_queue(script, self._introduction.manifest)
        self._setups: LRUCache[str, Setup] = LRUCache(SETUPS_KEPT)
        self._lock = threading.Lock()
        self._traces = Follower()
        self._context = copy_context()

    def workers(self, client: Client, slots: int) -> list[Worker]:
        # With no cache a workflow is tied to no worker, so none waits for one that has died.
        shared: dict[str, Any] = {
            "identity": f"{self._introduction.name} {slots} {self.queue}",
            "workflows": [RowWorkflow, HelloWorkflow],
            "max_cached_workflows": 0,
            "max_heartbeat_throttle_interval": timedelta(seconds=2),
        }
        rows = Worker(
            client,
            task_queue=self.queue,
            activities=[self.run_row, self.introduce],
            max_concurrent_activities=slots,
            graceful_shutdown_timeout=connection.GRACE,
            **shared,
        )
        return [rows, Worker(client, task_queue=self.lobby, **shared)]

    @activity.defn(name=HELLO_ACTIVITY)
    async def introduce(self) -> Introduction:
        return self._introduction

    @activity.defn(name=ROW_ACTIVITY)
    async def run_row(self, ticket: Ticket) -> bytes:
        coordinator, stop = CoordinatorClient(activity.client(), ticket), threading.Event()
        return await in_thread(lambda: self._receipt(ticket, coordinator, stop), self._context, stop.set)

    def _receipt(self, ticket: Ticket, coordinator: CoordinatorClient, stop: threading.Event) -> bytes:
        budget = CallersBudget(coordinator, ticket.caps)
        receipt = Receipt(ticket.account, coordinator.attempt, self._introduction.name, budget.ended)
        try:
            with (
                context.using(budgets=(budget, *context.current().budgets)),
                supervised(ticket.keep_calls, part_of=ticket.coordinator) as watch,
            ):
                watch.stop = stop
                receipt.result = result = self._run(ticket, self._setup(ticket, coordinator))
            if len(packed := pack(receipt)) <= LARGEST and not holds_credential(result):
                return packed
            coordinator.deliver(pack(result))
        except Halt as halt:
            receipt.halt = Raised.of(halt.error)
        except Exception as error:
            receipt.halt = Raised.of(error if isinstance(error, KitError) else KitError(describe(error)))
        receipt.result = None
        return pack(receipt)

    def _setup(self, ticket: Ticket, coordinator: CoordinatorClient) -> Setup:
        with self._lock:
            setup = self._setups.get(ticket.setup)
        if setup is None:
            setup = Setup(unpack(coordinator.fetch_setup()), self._untuned, self._models)
            with self._lock:
                self._setups[ticket.setup] = setup
        return setup

    def _run(self, ticket: Ticket, setup: Setup) -> Result:
        program, task = setup.program(), self._task
        metric, checks = task.metric if ticket.scored else None, task.checks if ticket.checked else None
        runner = Runner(metric, 1, checks, ticket.keep_calls)
        example = self._examples[ticket.example]
        job = Job(program, example, ticket.index, ticket.trial, ticket.bootstrapping, ticket.label)
        with (
            self._traces.following(ticket.tracing),
            dspy.context(lm=setup.lm),
            context.using(lm=setup.lm_everywhere, **setup.flags),
            program.catalog.discovering(),
        ):
            row = runner.run_job(job)
        findings, traced = Findings.of(program.catalog), reaches(ticket.tracing)
        return Result.of(row, row.outcome or Outcome(), findings, traced=traced, scored=ticket.scored)
