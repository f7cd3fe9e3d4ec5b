"""One trace for each evaluated row, with its scores."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from kit.tracking.session import current_session

if TYPE_CHECKING:
    from mlflow.entities import LiveSpan


class RowTrace:
    def __init__(self, span: LiveSpan | None = None) -> None:
        self._span = span
        self.id = span.trace_id if span else None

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
        import mlflow

        from kit.tracking import private

        if outputs is not None:
            span.set_outputs(dict(outputs.items()) if hasattr(outputs, "toDict") else outputs)
        if error:
            span.record_exception(error if isinstance(error, Exception) else str(error))
        private.make_span_current(span)  # Scores then travel with the trace.
        for name, score in scores.items():
            if math.isfinite(score):
                label = name.replace(".", "_")[:250]  # MLflow refuses a dot.
                mlflow.log_feedback(trace_id=span.trace_id, name=label, value=float(score), rationale=feedback)
                feedback = None


@contextmanager
def row_trace(name: str, inputs: Any, tags: Mapping[str, Any] | None = None) -> Iterator[RowTrace]:
    """A trace of its own for the block, even inside another span, linked to the enclosing `run`."""
    if not (session := current_session()):
        yield RowTrace()
        return
    import mlflow
    from mlflow.entities import LiveSpan
    from opentelemetry.trace import INVALID_SPAN

    from kit.tracking import private
    from kit.tracking.masking import ROW

    outer = private.get_current_otel_span()
    private.make_current(INVALID_SPAN)
    try:
        session.prepare()
        with mlflow.start_span(name, "CHAIN", {ROW: True}) as span:
            if not isinstance(span, LiveSpan):  # Tracing is off here, or the sampler has left this row out.
                yield RowTrace()
                return
            span.set_inputs(inputs)
            mlflow.update_current_trace(tags={key: str(value) for key, value in (tags or {}).items()})
            try:
                yield RowTrace(span)
            except BaseException as error:
                if not isinstance(error, Exception):  # MLflow records the others.
                    span.record_exception(repr(error))
                raise
    finally:
        private.make_current(outer)
