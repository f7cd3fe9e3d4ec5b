"""Running and scoring many rows, for evaluating, bootstrapping, racing and workers alike."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import dspy

from kit import context, progress, tracking
from kit.bridge.outcome import Outcome, Step
from kit.bridge.program import Program, RunOptions
from kit.errors import Halt
from kit.evaluation.graders.base import fields_read
from kit.evaluation.log_rows import log_row
from kit.evaluation.metric import Grade, Metric, MetricError, UnsetField, default_judge, grade, judged_by
from kit.evaluation.pool import as_finished
from kit.evaluation.rows import Row, inputs_of
from kit.evaluation.run_row import run_row
from kit.models.factory import suggested_workers
from kit.models.failures import classify
from kit.models.meter import meter
from kit.models.replay import replayable
from kit.models.retries import describe, supervised, with_retries

Checks = Mapping[str, Callable[[dspy.Example, Step], Any]]


class Job(NamedTuple):
    program: dspy.Module
    example: dspy.Example
    index: int  # type: ignore[assignment]
    trial: int = 0
    bootstrapping: bool = False
    label: str = ""


class Placement(Protocol):
    """Somewhere else for rows to run. There, they go through `Runner.run_job` too."""

    capacity: int

    def run_job(self, runner: Runner, job: Job) -> Row: ...

    def run_unscored(self, program: dspy.Module, inputs: dict[str, Any]) -> Outcome:
        """For optimizers that call the program themselves."""


@dataclass
class Runner:
    metric: Metric | None  # None leaves the grading to whoever asked for the row.
    workers: int | None = None
    checks: Checks | None = None
    keep_calls: bool = False
    options: RunOptions | None = None  # For a plain DSPy module; a graph's program has its own.
    judge: Any = field(default_factory=default_judge)

    def run(
        self, program: dspy.Module, examples: Iterable[dspy.Example], *, bootstrapping: bool = False, label: str = ""
    ) -> list[Row]:
        return self.run_each([(program, example) for example in examples], bootstrapping=bootstrapping, label=label)

    def run_each(
        self, pairs: Sequence[tuple[dspy.Module, dspy.Example]], *, bootstrapping: bool = False, label: str = ""
    ) -> list[Row]:
        """The rows, in order. Raises `Halt` if one cannot be finished, so that every score returned is real."""
        jobs = [Job(*pair, index, 0, bootstrapping, label) for index, pair in enumerate(pairs)]
        rows = []
        with closing(self.stream(jobs, label)) as results:
            for result in results:
                if isinstance(result, Halt):
                    raise result
                rows.append(result)
        return sorted(rows, key=lambda row: row.index)

    def stream(self, jobs: Sequence[Job], label: str) -> Generator[Row | Halt]:
        """Each job's row as it finishes, or the `Halt` that kept it from finishing."""
        elsewhere: Placement | None = context.current().placement
        workers = self.workers or (elsewhere.capacity if elsewhere else suggested_workers(task_lm()))
        results = as_finished(self._run_or_halt, jobs, workers, supervised(self.keep_calls, rows=len(jobs)))
        with progress.bar(label, len(jobs)) as bar, closing(results):
            for result in results:
                bar.update()
                yield result

    def _run_or_halt(self, job: Job) -> Row | Halt:
        try:
            return elsewhere.run_job(self, job) if (elsewhere := context.current().placement) else self.run_job(job)
        except Halt as halt:
            return halt

    def run_job(self, job: Job) -> Row:
        inputs = inputs_of(job.example)
        tags = {"row": str(job.index), "trial": str(job.trial), "phase": job.label}
        with tracking.row_trace(job.label or "row", inputs, tags) as trace, replayable(job.trial):
            row = self._scored(job, run_row(job.program, inputs, self.options))
            log_row(trace, row, job.label, scored=self.metric is not None)
        return row

    def _scored(self, job: Job, outcome: Outcome) -> Row:
        row = Row(job.index, job.example, job.trial, usage=outcome.usage, seconds=outcome.seconds, outcome=outcome)
        row.trace = [(call.name, call.inputs, dict(call.outputs.items())) for call in outcome.whole_calls()]
        row.calls, row.shortcuts = outcome.model_calls, [call.name for call in outcome.calls if call.by_shortcut]
        row.graded_fields = fields_read(self.metric) if self.metric else ()
        if outcome.error:
            row.status, row.error = "error", describe(outcome.error)
        else:
            is_fields = outcome.prediction is None or isinstance(outcome.prediction, dspy.Example)
            row.prediction = outcome.prediction if is_fields else dspy.Prediction(output=outcome.prediction)
            with meter() as spent:
                result = self._grade(job, outcome)
            row.score, row.parts, row.feedback = result.score, result.parts, result.feedback
            row.weakest, row.judges = result.weakest, list(spent.usage.by_model)
        row.failed_at = None if row.passed else first_wrong_step(self.checks or {}, job.example, outcome)
        outcome.sandbox = None
        return row

    def _grade(self, job: Job, outcome: Outcome) -> Grade:
        if (metric := self.metric) is None:
            return Grade(0.0)
        trace = outcome.trace() if job.bootstrapping else None

        def attempt() -> Grade:
            try:
                return grade(metric, job.example, outcome.prediction, trace)
            except MetricError as error:
                if isinstance(error, UnsetField) and _could_set(job.program, error.field):
                    return Grade(0.0, feedback=f"The run did not set {error.field!r}.")
                if classify(error) == "outage":  # Of a judge.
                    raise
                raise Halt(error) from error

        return grading(attempt, outcome, self.judge)


def grading(work: Callable[[], Grade], outcome: Outcome, judge: Any) -> Grade:
    """A metric sees the stores as its row left them, and a judge's calls are no step of the program."""
    with dspy.context(trace=[]), judged_by(judge), context.using(sandbox=outcome.sandbox):
        return with_retries(work)


def task_lm() -> Any:
    return context.current().lm or dspy.settings.lm


def first_wrong_step(checks: Checks, example: dspy.Example, outcome: Outcome) -> str | None:
    for step in outcome.steps:
        try:
            if step.node in checks and not checks[step.node](example, step):
                outcome.wrong_step = step
                return step.node
        except Exception as error:
            raise Halt(MetricError(f"The check of step {step.node!r} raised {describe(error)}")) from error
    return outcome.crashed_in


def _could_set(program: dspy.Module, field: str) -> bool:
    """Whether another branch might have set a field, which tells a wrong answer from a typo in the metric."""
    return isinstance(program, Program) and field in program.state_keys
