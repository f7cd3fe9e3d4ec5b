"""The workflows behind a run. Each has a dozen events, so no history grows with the number of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

from temporalio import workflow
from temporalio.common import RetryPolicy

MOST_WORKERS_A_ROW = 5
LONGEST_ROW = timedelta(days=1)
ROW_ACTIVITY = "kit.run_row"
HELLO_ACTIVITY = "kit.introduce"


@dataclass
class Tracing:
    experiment: str
    store: str
    run_id: str | None
    run_name: str | None = None


@dataclass
class Ticket:
    """An order for one row. It holds hashes: the worker has the data, and gets the prompts from the coordinator."""

    coordinator: str
    account: str
    setup: str
    example: str
    index: int
    trial: int
    label: str
    bootstrapping: bool
    scored: bool
    checked: bool
    keep_calls: bool
    caps: list[str]
    tracing: Tracing | None
    lease_seconds: float


@dataclass
class Introduction:
    name: str
    manifest: dict[str, str]


@workflow.defn(name="kit.row", sandboxed=False)
class RowWorkflow:
    @workflow.run
    async def run(self, ticket: Ticket) -> bytes:
        # The runner retries outages itself, and returns every error. An attempt fails only when its worker is lost.
        return await workflow.execute_activity(
            ROW_ACTIVITY,
            ticket,
            result_type=bytes,
            start_to_close_timeout=LONGEST_ROW,
            heartbeat_timeout=timedelta(seconds=ticket.lease_seconds),
            retry_policy=RetryPolicy(maximum_attempts=MOST_WORKERS_A_ROW, backoff_coefficient=1),
        )


@workflow.defn(name="kit.hello", sandboxed=False)
class HelloWorkflow:
    @workflow.run
    async def run(self) -> Introduction:
        # A local activity needs no slot, so a worker that is full of slow rows still answers.
        return await workflow.execute_local_activity(
            HELLO_ACTIVITY, result_type=Introduction, start_to_close_timeout=timedelta(seconds=30)
        )


@workflow.defn(name="kit.coordinator", sandboxed=False)
class CoordinatorWorkflow:
    """Runs in the caller, for workers to query. A query is the one message that Temporal delivers and never stores."""

    clerks: ClassVar[dict[str, Callable[[bytes], bytes]]] = {}

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)

    @workflow.query
    def ask(self, request: bytes) -> bytes:
        return self.clerks[workflow.info().workflow_id](request)
