"""Sending the rows of evaluations and compiles to workers."""

import logging
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import dspy

from kit import context
from kit.bridge.catalog import FrozenCatalog
from kit.bridge.outcome import Outcome
from kit.errors import Halt, KitError
from kit.evaluation.program import GraphProgram, as_program
from kit.evaluation.rows import Row, inputs_of
from kit.evaluation.run_row import run_row
from kit.evaluation.runner import Job, Runner, task_lm
from kit.evaluation.task import Task
from kit.models.budget import Budget, BudgetError
from kit.models.replay import replayable
from kit.models.retries import halt_if_stopped
from kit.redaction import redact
from kit.runtime.loop import wait_for
from kit.temporal import connection
from kit.temporal.payloads import unpack
from kit.temporal.rows.coordinator import Account
from kit.temporal.rows.coordinator_client import Abandoned
from kit.temporal.rows.manifest import manifest, row_queue
from kit.temporal.rows.results import Receipt, Result
from kit.temporal.rows.roster import Roster
from kit.temporal.rows.session import Session
from kit.temporal.rows.setup import key_of, setup_of
from kit.temporal.rows.traces import current_tracing, summarize
from kit.temporal.rows.worker import examples_by_key
from kit.temporal.rows.workflows import Ticket
from kit.values import digest

logger = logging.getLogger(__name__)

FEWEST_IN_FLIGHT = 64  # Room for workers that join later.
MOST_ORDERS = 6


class Fleet:
    """In its `with` block, `kit.evaluate` and `kit.compile` run their rows on the workers of `script`.

    `task` is the one that the script defines. `options` are whatever else both sides must agree on. If a block is cut
    short, the next one with the same `name` takes over its finished rows.
    """

    def __init__(
        self, address: str, script: str, task: Task, *, name: str = "", options: Mapping[str, Any] | None = None
    ) -> None:
        self._address, self._script, self._task, self._name = address, script, task, name
        self._untuned = as_program(task.graph, **task.options)
        self._manifest = manifest(script, task, self._untuned, options or {})
        self._examples = examples_by_key(task)
        self._occurrences: Counter[str] = Counter()
        self._strangers: set[str] = set()
        self._lock, self._discovering = threading.Lock(), threading.Lock()
        self._cut_short = False
        self.queue, self.capacity = row_queue(script, self._manifest), FEWEST_IN_FLIGHT

    def __enter__(self) -> Self:
        wait_for(self._open())
        context.enter(placement=self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        context.leave()
        wait_for(self._session.close(finished=not (error or self._cut_short or self._session.coordinator.accounts)))

    async def _open(self) -> None:
        client = await connection.connect(self._address)
        roster = Roster(client, self._script, self._manifest)
        self.slots = max(1, await roster.gather())
        self.capacity = max(FEWEST_IN_FLIGHT, 2 * self.slots)  # A row is then waiting whenever a slot comes free.
        self._session = Session(client, roster)
        await self._session.open(self._name)

    def workers_under(self, budget: Budget | None) -> int:
        """`workers` for a compile. To keep time back for the test, it must know how many rows really run at once."""
        return self.slots if budget and budget.seconds is not None else self.capacity

    def run_job(self, runner: Runner, job: Job) -> Row:
        self._check(job.program)
        if runner.metric is not self._task.metric or runner.checks not in (None, self._task.checks):
            return runner.run_job(job)
        rows: list[Row] = []

        def attempt() -> Outcome:
            receipt, result, replayed = self._fulfil(job, runner)
            rows.append(row := result.as_row(job, replayed=replayed))
            if replayed or not result.traced:
                summarize(job, row, receipt.worker)
            return row.outcome or Outcome()

        try:
            (context.current().row_gate or (lambda run: run()))(attempt)
        except Halt:
            self._cut_short = True
            raise
        return rows[-1]

    def run_unscored(self, program: GraphProgram, inputs: dict[str, Any]) -> Outcome:
        self._check(program)
        job = Job(program, dspy.Example(inputs).with_inputs(*inputs), 0, context.current().trial or 0)
        return self._fulfil(job, None)[1].as_outcome(program)

    def leave_unfinished(self) -> None:
        """Keep the finished rows for the next block of this name, even if this one ends without an error."""
        self._cut_short = True

    def _check(self, program: dspy.Module) -> None:
        ours = self._untuned
        if not isinstance(program, GraphProgram) or _code_of(program) != _code_of(ours):
            raise Halt(KitError(f"The workers run the graph of {self._script}. Pass `task.graph`, or its program."))
        for name in ("on_interrupt", "config", "context", "stand_ins", "user"):
            theirs, own = (getattr(each.options, name) for each in (program, ours))
            if theirs is not own and not (name == "stand_ins" and theirs.keys() == own.keys()):
                mend = "Set it in the kit.Task, and pass `**task.options`."
                raise Halt(KitError(f"`{name}` is not the one in {self._script}, which the workers use. {mend}"))

    def _fulfil(self, job: Job, runner: Runner | None) -> tuple[Receipt, Result, bool]:
        """The row's receipt and result, and whether an earlier order paid for them."""
        account = Account(setup := setup_of(job.program))
        self._session.coordinator.accounts[account.id] = account
        try:
            receipt = self._order(self._ticket(job, runner, account, key_of(setup)), account)
        except BaseException as error:
            self._cut_short = True
            raise Halt(error) if isinstance(error, KitError) else error from None
        finally:
            del self._session.coordinator.accounts[account.id]
        result = receipt.result or unpack(account.delivered(receipt.attempt))
        self._learn(job, result)
        if current_tracing() and not result.traced and receipt.account == account.id:
            self._warn_of_store(receipt.worker)
        return receipt, result, receipt.account != account.id

    def _ticket(self, job: Job, runner: Runner | None, account: Account, setup: str) -> Ticket:
        if (example := digest(dict(job.example.items()))) not in self._examples:
            mend = "Workers read their own copy of the data, so add it to the task's train, val or test."
            raise KitError(f"{self._script} has no row {redact(str(inputs_of(job.example)))[:120]}. {mend}")
        return Ticket(
            self._session.coordinator.id,
            account.id,
            setup,
            example,
            job.index,
            job.trial,
            redact(job.label),
            job.bootstrapping,
            scored=runner is not None,
            checked=bool(runner and runner.checks),
            keep_calls=bool(runner and runner.keep_calls),
            caps=account.caps,
            tracing=current_tracing(),
            lease_seconds=connection.LEASE_SECONDS,
        )

    def _order(self, ticket: Ticket, account: Account) -> Receipt:
        key, watch = self._key(ticket), context.current().supervision
        afresh, cut_off = False, 0
        while cut_off < MOST_ORDERS:
            halt_if_stopped()
            stopped = watch.stop.is_set if watch else bool
            packed = wait_for(self._session.receipt(key, ticket, stopped, afresh=afresh))
            if packed is None:
                cut_off += 1
                continue
            receipt: Receipt = unpack(packed)
            if receipt.account == account.id:
                account.record(receipt.attempt, 0, receipt.calls)
                if receipt.halt is None:
                    return receipt
                if not isinstance(error := _error_of(receipt), Abandoned):
                    raise account.refusal if account.refusal and isinstance(error, BudgetError) else error
                cut_off += 1
            elif receipt.result:
                account.record(receipt.attempt, 0, [replace(call, replayed=True) for call in receipt.calls])
                return receipt
            afresh = True
        raise connection.Unreachable(
            f"Row {ticket.index} was cut off {MOST_ORDERS} times: its workflow was terminated, or workers could not "
            "reach this caller through the server. Run the same command again."
        )

    def _key(self, ticket: Ticket) -> str:
        """Equal rows share a workflow, as they would share replies, unless the model's cache is off."""
        modes = (ticket.bootstrapping, ticket.scored, ticket.checked, ticket.keep_calls)
        key = digest([ticket.setup, ticket.example, ticket.trial, modes])
        if getattr(task_lm(), "cache", False):
            return key
        with self._lock:
            self._occurrences[key] += 1
            return f"{key}-{self._occurrences[key]}"

    def _learn(self, job: Job, result: Result) -> None:
        """A call site can be tuned only once it has been seen here, so the first row to reach a new one runs again."""
        program, inputs = job.program, inputs_of(job.example)
        catalog = program.catalog
        if result.findings.teach(catalog, inputs) and catalog.sites and not isinstance(catalog, FrozenCatalog):
            with self._discovering, replayable(job.trial), suppress(Exception):
                if result.findings.teach(catalog, inputs):
                    with context.using(placement=None, row_gate=None):
                        run_row(program, inputs)

    def _warn_of_store(self, worker: str) -> None:
        with self._lock:
            is_news = worker not in self._strangers
            self._strangers.add(worker)
        if is_news:
            logger.warning(
                "The worker %s logs to another MLflow store or experiment, so this run gets only its rows' results. "
                "For their steps, give both the same MLFLOW_TRACKING_URI.",
                worker,
            )


def _error_of(receipt: Receipt) -> Exception:
    assert receipt.halt
    error = receipt.halt._replace(message=f"On the worker {receipt.worker}: {receipt.halt.message}").revived()
    return error if isinstance(error, KitError) else KitError(str(error))


def _code_of(program: GraphProgram) -> Any:
    return program.builder.function if program.builder else program.catalog.functions
