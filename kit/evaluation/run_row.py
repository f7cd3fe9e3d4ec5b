"""The one way that a row runs, for evaluations, searches, discovery, replays and workers alike."""

import asyncio
import functools
import sqlite3
import time
from typing import Any

import dspy

from kit import context
from kit.bridge.inputs import typed_inputs
from kit.bridge.outcome import Outcome, PredictorCall
from kit.bridge.program import Program, RunOptions
from kit.context import RunningRow
from kit.errors import Halt, KitError
from kit.evaluation.copies import own_copy, snapshot
from kit.evaluation.graph_run import GraphRun, NeedsEventLoop, as_served
from kit.evaluation.isolation import Sandbox
from kit.evaluation.timeouts import within_time
from kit.models.failures import classify
from kit.models.meter import meter
from kit.models.retries import describe, with_retries
from kit.runtime.tools import guard
from kit.values import digest

ROW_TIMEOUT = 600.0


class Exited(Exception):
    """The row's code tried to end the process, or cancelled itself."""


def run_row(
    program: dspy.Module, inputs: dict[str, Any], options: RunOptions | None = None, *, awaited: bool = False
) -> Outcome:
    """The outcome, with the error if the row failed. What is not the row's own fault is raised as a `Halt`.

    `options` are for a plain DSPy module; a graph's program has its own.
    """
    here = context.current()
    options = program.options if isinstance(program, Program) else options or RunOptions()

    def attempt() -> Outcome:
        if here.placement and not here.row:
            return here.placement.run_unscored(program, inputs)
        try:
            return _attempt(program, inputs, options, awaited)
        except NeedsEventLoop:
            return _attempt(program, inputs, options, awaited=True)

    run = functools.partial(with_retries, attempt)
    return here.row_gate(run) if here.row_gate and not here.row else run()


def _attempt(program: dspy.Module, given: dict[str, Any], options: RunOptions, awaited: bool) -> Outcome:
    guard.install()
    guard.check_declarations(options.real_tools, options.stand_ins)
    supervision, is_graph = context.current().supervision, isinstance(program, Program)
    inputs, answers = as_served(program.source, given) if is_graph else (given, [])
    # A conversation first takes out the inputs that are its user's.
    inputs = inputs if options.user else _typed(program.input_types() if is_graph else program, inputs)
    row = RunningRow(digest(given), options.real_tools, options.stand_ins, options.allow_effects)
    run = GraphRun(program, inputs, row, awaited, answers) if is_graph else _ModuleRun(program, inputs, row)
    outcome = Outcome(program=program, sandbox=Sandbox(program.source if is_graph else None))
    started = time.perf_counter()
    with meter(bool(supervision and supervision.keep_calls)) as spent, context.using(row=row, sandbox=outcome.sandbox):
        try:
            within_time(run.run, options.row_timeout or (ROW_TIMEOUT if supervision else None))
        except (SystemExit, asyncio.CancelledError) as error:
            outcome.error = Exited(f"The run called for its own end, with {error!r}.")
            outcome.error.__cause__ = error
        except Exception as error:
            outcome.error = error
    if row.halt:
        raise row.halt
    if outcome.error:
        _raise_unless_the_rows_own(outcome.error)
    outcome.seconds, outcome.usage = time.perf_counter() - started - row.waited, spent.usage
    outcome.model_calls = list(spent.calls)
    run.describe(outcome)
    return outcome


def _typed(subject: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    try:
        return typed_inputs(subject, inputs)
    except KitError as error:
        raise Halt(error) from error


def _raise_unless_the_rows_own(error: Exception) -> None:
    if isinstance(error, NeedsEventLoop) or classify(error) != "row":
        raise error
    if isinstance(error, sqlite3.ProgrammingError) and "same thread" in str(error):
        mend = "Open it with `sqlite3.connect(..., check_same_thread=False)`, or open one inside the node."
    elif isinstance(error, ValueError) and "main thread" in str(error):
        mend = "Move that code out of the node."
    else:
        return
    cause = f"Rows run on threads of their own, as in a server, and the graph is bound to one: {describe(error)}"
    raise Halt(KitError(f"{cause}\n{mend}")) from error


class _ModuleRun:
    def __init__(self, module: dspy.Module, inputs: dict[str, Any], row: RunningRow) -> None:
        self._module, self._inputs, self._row = module, inputs, row
        self._trace = _Steps()
        self._result: Any = None

    def run(self) -> None:
        with dspy.context(trace=self._trace):
            self._result = self._module(**own_copy(self._inputs))

    def describe(self, outcome: Outcome) -> None:
        names = {id(predictor): name for name, predictor in self._module.named_predictors()} if self._trace else {}
        outcome.calls = [PredictorCall(names.get(id(p), ""), "", given, got) for p, given, got in self._trace]
        outcome.tool_calls, outcome.prediction = self._row.tool_calls, self._result


class _Steps(list[Any]):
    """DSPy's trace, with each step's inputs as they were at the time."""

    def append(self, step: Any) -> None:
        predictor, inputs, outputs = step
        super().append((predictor, snapshot(inputs), outputs))
