"""What a row leaves on its trace."""

from collections.abc import Sequence
from typing import Any

import dspy

from kit import context, tracking
from kit.bridge.outcome import Outcome, Step
from kit.evaluation.formats.common import match_key
from kit.evaluation.row_text import graded_outputs, input_text, label_text, output_text
from kit.evaluation.rows import Row
from kit.evaluation.run_row import run_row
from kit.models.retries import describe
from kit.redaction import redact


def log_row(trace: tracking.RowTrace, row: Row, label: str, scored: bool = True) -> None:
    """`label` is the evaluation's name or, in a search, the candidate's."""
    row.trace_id = trace.id
    if not trace.id:
        return
    run = context.current().tracking_run
    scores: dict[str, Any] = {"score": row.score, "passed": row.passed, **row.parts} if scored else {}
    if label and run and run.name and redact(label) != run.name:
        scores.setdefault("candidate", label)
    trace.finish(row.outputs, scores, row.feedback, row.error, dict(row.example.labels().items()))
    trace.preview(input_text(row), output_text(row))
    if scored and not (row.passed or row.error) and row.outcome:
        _mark_failing_step(trace, row, row.outcome.steps)


def run_traced(program: dspy.Module, inputs: dict[str, Any], label: str, awaited: bool = False) -> Outcome:
    """`run_row` with a row's trace, for discovery and for the optimizers that grade a run themselves."""
    with tracking.row_trace(label, inputs, {"row": "-", "trial": "-", "phase": label}) as trace:
        outcome = run_row(program, inputs, awaited=awaited)
        if trace.id:
            row = Row(0, dspy.Example(inputs).with_inputs(*inputs), prediction=outcome.prediction)
            row.error = describe(outcome.error) if outcome.error else None
            log_row(trace, row, "", scored=False)
    outcome.trace_id = trace.id
    return outcome


def _mark_failing_step(trace: tracking.RowTrace, row: Row, steps: Sequence[Step]) -> None:
    if step := row.outcome and row.outcome.wrong_step:
        message = "This is the first step whose check failed."
    elif step := _last_writer(row, steps):
        message = "This step wrote the output that failed. To find a fault in an earlier step, give `checks`."
    else:
        return
    later = steps[next(at for at, each in enumerate(steps) if each is step) + 1 :]
    facts = {"The row's label": label_text(row), "Its output": output_text(row), "Feedback": row.feedback}
    message += "".join(f"\n{name}: {redact(text):.500}" for name, text in facts.items() if text)
    trace.mark_step(step.node, sum(each.node == step.node for each in later), message)


def _last_writer(row: Row, steps: Sequence[Step]) -> Step | None:
    graded = {match_key(name) for name in graded_outputs(row)}
    writers = (
        step
        for step in reversed(steps)
        if isinstance(step.update, dict) and graded & {match_key(str(name)) for name in step.update}
    )
    return next(writers, None)
