"""The one way that a row is run and scored, for evaluating, bootstrapping, racing and workers alike."""

import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import dspy

from kit import context, progress, tracking
from kit.bridge.discovery import inputs_of
from kit.bridge.journal import snapshot
from kit.bridge.outcome import Outcome, Step
from kit.bridge.program import GraphProgram
from kit.context import RunningRow
from kit.errors import Halt
from kit.evaluation.metric import Grade, Metric, MetricError, UnsetField, grade
from kit.evaluation.pool import as_finished
from kit.evaluation.rows import Row
from kit.models.factory import suggested_workers
from kit.models.failures import classify
from kit.models.meter import meter
from kit.models.replay import replayable
from kit.models.retries import describe, supervised, with_retries
from kit.private.dspy.predictors import attached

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

    def run_job(self, runner: "Runner", job: Job) -> Row: ...

    def adopt(self, program: GraphProgram) -> GraphProgram:
        """A copy whose calls run there, for optimizers that call the program themselves."""


class _Steps(list[Any]):
    """DSPy's trace, with each step's inputs as they were at the time."""

    def append(self, step: Any) -> None:
        predictor, inputs, outputs = step
        super().append((predictor, snapshot(inputs), outputs))


@dataclass
class Runner:
    metric: Metric | None  # None leaves the grading to whoever asked for the row.
    workers: int | None = None
    checks: Checks | None = None
    keep_calls: bool = False
    allow_effects: bool = False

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

    def stream(self, jobs: Sequence[Job], label: str) -> Generator[Row | Halt, None, None]:
        """Each job's row as it finishes, or the `Halt` that kept it from finishing."""
        elsewhere = context.current().placement
        workers = self.workers or (elsewhere.capacity if elsewhere else suggested_workers(dspy.settings.lm))
        results = as_finished(self._run_or_halt, jobs, workers, supervised(self.keep_calls))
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
            row = with_retries(lambda: self._attempt(job, inputs))
            row.trace_id = trace.id
            if trace.id:
                scores = {} if self.metric is None else {"score": row.score, **row.parts}
                trace.finish(row.outputs, scores, row.feedback, row.error)
        return row

    def _attempt(self, job: Job, inputs: dict[str, Any]) -> Row:
        row = Row(job.index, job.example, job.trial)
        steps, running = _Steps(), RunningRow(repr(inputs), allow_effects=self.allow_effects)
        started = time.perf_counter()
        with meter(keep_calls=self.keep_calls) as spent, dspy.context(trace=steps), context.using(row=running):
            try:
                row.prediction = job.program(**inputs)
                outcome = attached(row.prediction)
            except Exception as error:
                if classify(error) != "row":
                    raise
                row.status, row.error, outcome = "error", describe(error), attached(error)
        row.seconds, row.usage = time.perf_counter() - started, spent.usage
        if row.status == "ok":
            result = self._grade(job, row.prediction, steps)
            row.score, row.parts, row.feedback = result.score, result.parts, result.feedback
        if outcome:
            row.failed_at = None if row.passed else first_wrong_step(self.checks or {}, job.example, outcome)
        if steps:
            names = {id(predictor): name for name, predictor in job.program.named_predictors()}
            row.trace = [(names[id(p)], given, dict(got.items())) for p, given, got in steps if id(p) in names]
        if self.keep_calls:
            discarded = {id(call) for call in outcome.discarded} if outcome else ()
            row.calls = [call for call in spent.calls if id(call) not in discarded]
        if row.prediction is not None and not isinstance(row.prediction, dspy.Example):
            row.prediction = dspy.Prediction(output=row.prediction)
        return row

    def _grade(self, job: Job, prediction: Any, steps: list[Any]) -> Grade:
        if self.metric is None:
            return Grade(0.0)
        try:
            with dspy.context(trace=[]):  # A judge's calls are no step of the program.
                return grade(self.metric, job.example, prediction, steps if job.bootstrapping else None)
        except MetricError as error:
            if isinstance(error, UnsetField) and _could_set(job.program, error.field):
                return Grade(0.0, feedback=f"The run did not set {error.field!r}.")
            if classify(error) == "outage":  # Of a judge.
                raise
            raise Halt(error) from error


def first_wrong_step(checks: Checks, example: dspy.Example, outcome: Outcome) -> str | None:
    for step in outcome.steps:
        try:
            if step.node in checks and not checks[step.node](example, step):
                return step.node
        except Exception as error:
            raise Halt(MetricError(f"The check of step {step.node!r} raised {describe(error)}")) from error
    return outcome.crashed_in


def _could_set(program: dspy.Module, field: str) -> bool:
    """Whether another branch might have set a field, which tells a wrong answer from a typo in the metric."""
    return isinstance(program, GraphProgram) and field in program.state_keys
