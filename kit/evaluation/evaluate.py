"""Scoring a graph or a program on examples."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from statistics import fmean
from typing import Any

import dspy

from kit import context, tracking
from kit.bridge import dspy_binder
from kit.bridge.inputs import typed_example
from kit.bridge.outcome import FinalState
from kit.bridge.program import RunOptions
from kit.errors import Halt, KitError, halts_as_errors
from kit.evaluation.conversations.transcript import TRANSCRIPT
from kit.evaluation.conversations.turns import ENDED_BY
from kit.evaluation.conversations.users import with_user_inputs
from kit.evaluation.discovery import escapes
from kit.evaluation.graders import check_labels
from kit.evaluation.graders.base import unknown_field
from kit.evaluation.graders.unlabelled import gradable
from kit.evaluation.groups import Names, group_columns
from kit.evaluation.log_evaluation import log_report, repeatable
from kit.evaluation.metric import Metric, MetricError
from kit.evaluation.program import GraphProgram, as_lm, as_program
from kit.evaluation.report import Report
from kit.evaluation.rows import Row, data_hash, inputs_of
from kit.evaluation.runner import Checks, Job, Runner
from kit.evaluation.timeouts import OutOfTime
from kit.models.budget import Budget, BudgetExceeded
from kit.models.meter import meter
from kit.models.retries import ModelUnavailable
from kit.runtime.loop import on_this_loop

OUTAGES_IN_A_ROW = 3


class Interrupted(KitError):
    def __init__(self) -> None:
        super().__init__("Interrupted. Run it again to finish; calls already made are not paid for twice.")


def evaluate(
    subject: Any,
    metric: Metric,
    examples: Iterable[dspy.Example],
    *,
    lm: Any = None,
    trials: int = 1,
    workers: int | None = None,
    budget: Budget | None = None,
    on_interrupt: Callable[[Any], Any] | None = None,
    checks: Checks | None = None,
    group_by: Names = None,
    keep_calls: bool = False,
    name: str = "evaluate",
    **options: Any,
) -> Report:
    """Run each example through a graph or any DSPy module, and score it.

    `lm` answers at every call site, and judges keep their own model. `checks` maps a node to a function of
    `(example, step)`, to find where failed rows first went wrong. `keep_calls` keeps every prompt and reply for
    `report.export_chats`. `group_by` names columns to break the score down by; by default, the labels that are a
    closed set. `options` are those of `GraphProgram`.
    """
    rows = checked_examples(examples, "examples")
    check_counts(trials=trials, workers=workers)
    is_module = isinstance(subject, dspy.Module) and not isinstance(subject, GraphProgram)
    is_module = is_module and options.get("user") is None
    program = subject if is_module else as_program(subject, on_interrupt=on_interrupt, **options)
    dspy_binder.install()  # A plain module with no model of its own gets `lm` from it.
    rows, left_out = gradable(metric, typed_examples(program, rows), "the examples")
    check_labels(metric, rows)
    check_fields(metric, program)
    _check_steps(program, checks)
    columns = None if group_by is None else group_columns(rows, group_by)
    with context.using(lm=as_lm(lm) or context.current().lm):
        runner = Runner(metric, workers, checks, keep_calls, RunOptions().updated(**options))
        params = repeatable(program, metric) | {"data_hash": data_hash(rows), "rows": len(rows), "trials": trials}
        with tracking.run(name, params) as run, halts_as_errors():
            with budget or nullcontext():
                report = _score(runner, program, rows, trials, name)
            report.run_id, report.group_by = run.id, columns
            report.notes += left_out
            log_report(run, report)
    return report


async def aevaluate(subject: Any, metric: Metric, examples: Iterable[dspy.Example], **options: Any) -> Report:
    """`evaluate` for async code. It leaves the running loop free, and runs async nodes and metrics on it."""
    return await on_this_loop(lambda: evaluate(subject, metric, examples, **options))


def checked_examples(examples: Iterable[dspy.Example], name: str) -> list[dspy.Example]:
    if isinstance(examples, str) or not isinstance(examples, Iterable):
        raise KitError(f"`{name}` must be a list of examples. Read a file with `kit.examples(path, inputs=...)`.")
    rows = list(examples)
    if not rows:
        raise KitError(f"`{name}` has no rows. Give at least one.")
    for example in rows:
        inputs_of(example)
    return rows


def typed_examples(program: dspy.Module, rows: list[dspy.Example], name: str = "the examples") -> list[dspy.Example]:
    """Text cells as the graph's types, so that a bad one stops the run before any call."""
    subject, typed = program.input_types() if isinstance(program, GraphProgram) else program, []
    user = program.options.user if isinstance(program, GraphProgram) else None
    if user is not None and isinstance(subject, dspy.Module):
        raise KitError("A DSPy module remembers no earlier turn, so it cannot take `user`. Put it in a graph's node.")
    users_columns = [user] if isinstance(user, str) and user in program.state_keys else []
    for number, example in enumerate(rows, 1):
        try:
            row = with_user_inputs(user, example)
            typed.append(row if users_columns else typed_example(subject, row))
        except KitError as error:
            raise KitError(f"Row {number} of {name}: {error}") from None
    return typed


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise KitError(f"`{name}` must be a whole number of at least 1, not {count!r}.")


def check_fields(metric: Metric, program: dspy.Module) -> None:
    """Refuse, before any model call, a grader that reads a key which the graph's state does not declare."""
    keys = program.state_keys if isinstance(program, GraphProgram) else None
    if keys and program.options.user is not None:
        keys = [*keys, TRANSCRIPT, ENDED_BY, f"kit_{TRANSCRIPT}", f"kit_{ENDED_BY}"]
    if keys and (field := unknown_field(metric, keys)):
        raise MetricError(
            f"The metric reads {field!r}, but the graph's state has: {', '.join(keys)}. Name one of those."
        )


def _check_steps(program: dspy.Module, checks: Checks | None) -> None:
    nodes = program.nodes if checks and isinstance(program, GraphProgram) else []
    for step in checks or ():
        if step.partition("/")[0] not in nodes and len(nodes) != 1:  # A functional graph shows only its entrypoint.
            raise KitError(
                f"`checks` names the step {step!r}, but the graph's nodes are: {', '.join(nodes) or 'none'}."
            )


def _score(runner: Runner, program: dspy.Module, examples: list[dspy.Example], trials: int, label: str) -> Report:
    jobs = [
        Job(program, row, index, trial, label=label) for index, row in enumerate(examples) for trial in range(trials)
    ]
    runs: defaultdict[int, list[Row]] = defaultdict(list)
    stopped, outages = None, 0
    with meter() as spent, closing(runner.stream(jobs, label)) as results:
        try:
            for result in results:
                if isinstance(result, Row):
                    runs[result.index].append(_slimmed(result))
                    outages = 0
                    continue
                stopped = _reason(result)
                # Past a budget the remaining rows cost nothing: each one replays from the cache or stops at once.
                outages += isinstance(result.error, ModelUnavailable)
                if outages == OUTAGES_IN_A_ROW or isinstance(result.error, OutOfTime):
                    break
        except KeyboardInterrupt:
            stopped = Interrupted()
    rows = [_merged(runs[index]) for index in sorted(runs) if len(runs[index]) == trials]
    notes = [*(escapes(program) if isinstance(program, GraphProgram) else ()), *_never_set(runner.metric, rows)]
    notes += _cut_off(rows)
    judges = sorted({judge for trials in runs.values() for row in trials for judge in row.judges})
    return Report(rows, len(examples), spent.usage, stopped, notes, judges=judges)


def _reason(halt: Halt) -> KitError:
    if not isinstance(halt.error, BudgetExceeded | ModelUnavailable):
        raise halt
    return halt.error


def _slimmed(row: Row) -> Row:
    """Only a failed row keeps its steps, so that memory follows what someone will look at."""
    if row.passed:
        row.trace, row.outcome = (), None
        if isinstance(row.prediction, FinalState):
            row.prediction = row.prediction.without_outcome()
    else:
        row.calls = ()
    return row


def _merged(trials: list[Row]) -> Row:
    if len(trials) == 1:
        return trials[0]
    trials.sort(key=lambda row: row.trial)
    names = dict.fromkeys(name for row in trials for name in row.parts)
    return dataclasses.replace(
        min(trials, key=lambda row: row.score),
        score=fmean(row.score for row in trials),
        parts={name: fmean(row.parts.get(name, 0.0) for row in trials) for name in names},
        trials=trials,
    )


def _cut_off(rows: list[Row]) -> list[str]:
    count = sum((run.prediction or {}).get(ENDED_BY) == "max_turns" for row in rows for run in row.runs)
    return [f"{count} of the conversations reached `max_turns`, and were graded as they stood."] if count else []


def _never_set(metric: Metric | None, rows: list[Row]) -> list[str]:
    keys = dict.fromkeys(key for row in rows if row.prediction is not None for key in row.prediction)
    if metric and keys and (field := unknown_field(metric, keys)):
        return [f"No run set {field!r}, which the metric reads. They set: {', '.join(keys)}."]
    return []
