"""One trace for each evaluated row, with its scores."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kit.tracking import context
from kit.tracking.spans import INPUTS, OUTPUTS, Span


class RowTrace:
    def __init__(self, span: Span | None = None) -> None:
        self._span = span
        self.id = span.trace.info.trace_id if span and span.trace.keep else None

    def finish(
        self,
        outputs: Any,
        scores: Mapping[str, float],
        feedback: str | None = None,
        error: BaseException | str | None = None,
    ) -> None:
        """Record the row's result. Each score becomes an assessment, and the first carries `feedback`."""
        if not (span := self._span):
            return
        from mlflow.entities import Feedback

        if outputs is not None:
            span.set(OUTPUTS, outputs)
        if error:
            span.fail(error)
        for name, score in scores.items():
            if math.isfinite(score):
                # MLflow refuses a dot in an assessment's name.
                label = name.replace(".", "_")[:250]
                assessment = Feedback(name=label, value=float(score), rationale=feedback, trace_id=self.id)
                feedback = None
                span.trace.info.assessments.append(assessment)


@contextmanager
def row_trace(name: str, inputs: Any, tags: Mapping[str, Any] | None = None) -> Iterator[RowTrace]:
    """A trace of its own for the block, even inside another span, linked to the enclosing `run`."""
    session = context.session
    if not session or not (span := session.recorder.start(name, "CHAIN", parent=None)):
        yield RowTrace()
        return
    from kit.tracking.outcomes import record_exception
    from kit.tracking.recorder import current_span

    span.set(INPUTS, inputs)
    span.trace.is_row = True
    span.trace.info.tags.update({key: str(value) for key, value in (tags or {}).items()})
    token = current_span.set(span)
    try:
        yield RowTrace(span)
    except BaseException as error:
        record_exception(span, error)
        raise
    finally:
        current_span.reset(token)
        session.recorder.end(span)
