"""One trace for each evaluated row, with its scores."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from kit.redaction import redact, redact_value
from kit.tracking.failed_step import FAILED_STEP
from kit.tracking.session import current_session
from kit.tracking.text import to_json

if TYPE_CHECKING:
    from mlflow.entities import Assessment, LiveSpan

type Scores = Mapping[str, float | bool | str]

PREVIEW_CHARACTERS = 1000
MOST_LABELS = 10


class RowTrace:
    def __init__(self, span: LiveSpan | None = None) -> None:
        self._span = span
        self.id = span.trace_id if span else None

    def finish(
        self,
        outputs: Any,
        scores: Scores,
        feedback: str | None = None,
        error: BaseException | str | None = None,
        labels: Mapping[str, Any] | None = None,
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
        for assessment in assessments(scores, feedback, labels or {}):
            mlflow.log_assessment(span.trace_id, assessment)

    def preview(self, request: str, response: str) -> None:
        """What stands for the row in lists of traces."""
        if self._span:
            import mlflow

            from kit.tracking import private
            from kit.tracking.masking import PREVIEWED

            private.make_span_current(self._span)
            self._span.set_attribute(PREVIEWED, True)
            mlflow.update_current_trace(request_preview=_cut(request), response_preview=_cut(response))

    def mark_step(self, node: str, later_runs: int, message: str) -> None:
        """Show a run of a node as failed: the one after which that node ran `later_runs` more times."""
        if self._span:
            self._span.set_attribute(FAILED_STEP, {"node": node, "later_runs": later_runs, "message": message})


def assessments(scores: Scores, feedback: str | None, labels: Mapping[str, Any]) -> Iterator[Assessment]:
    """The scores as feedback, and the labels as expectations."""
    from mlflow.entities import AssessmentSource, Expectation, Feedback

    for name, score in scores.items():
        if isinstance(score, bool | str) or math.isfinite(score := float(score)):
            yield Feedback(_name(name), score, rationale=feedback)
            feedback = None
    for name, label in list(labels.items())[:MOST_LABELS]:
        text = to_json(label)
        if (value := json.loads(text, parse_constant=lambda _: None)) is not None:
            if len(text) > PREVIEW_CHARACTERS:
                value = _cut(value if isinstance(value, str) else to_json(redact_value(value)))
            [masked] = redact_value({name: value}).values()  # Its name may say that it is a secret.
            yield Expectation(_name(name), masked, AssessmentSource("CODE", "examples"))


def _name(name: str) -> str:
    return name.replace(".", "_")[:250] or "_"  # MLflow refuses a dot.


def _cut(text: str) -> str:
    """Masked first, since a cut could split a key."""
    text = redact(text)
    return text if len(text) <= PREVIEW_CHARACTERS else f"{text[: PREVIEW_CHARACTERS - 1]}…"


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
