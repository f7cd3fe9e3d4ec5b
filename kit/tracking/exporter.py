"""Takes each finished trace from MLflow's tracer, as an OpenTelemetry span processor, and gives it to the writer.

MLflow's own exporter drops what it cannot keep up with, stops in a forked process, and sends errors and tags unmasked.
"""

import json
import os
import threading
from typing import Any

import mlflow
from mlflow import environment_variables as variables
from mlflow.entities import LiveSpan
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider

from kit import context
from kit.tracking import private
from kit.tracking.masking import finish_in_place
from kit.tracking.stores import Stores
from kit.tracking.writer import Finished, Writer


class Exporter(SpanProcessor):
    def __init__(self, stores: Stores, writer: Writer) -> None:
        self._stores, self._writer = stores, writer
        self._provider: TracerProvider | None = None
        self._replaces_mlflows = False
        self._processor = lambda span: self._before_end(span)  # MLflow refuses a method.
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._open_roots: dict[int, Span] = {}
        self._unfinished: dict[int, Any] = {}  # The stores of traces that have a span which outlived its root.
        self._outputs: dict[str, dict[str, Any]] = {}
        self._latest = threading.local()

    def attach(self) -> None:
        """Called before each run, since MLflow starts afresh when its store or experiment is changed."""
        if self._processor not in (others := private.span_processors()):
            mlflow.tracing.configure(span_processors=[*others, self._processor])
        provider = mlflow.tracing.get_bridged_tracer_provider()
        with self._lock:
            if provider is not self._provider and isinstance(provider, TracerProvider):
                self._provider, self._replaces_mlflows = provider, False
                provider.add_span_processor(self)

    def close(self) -> None:
        self.end_abandoned_runs()
        mlflow.tracing.configure(
            span_processors=[each for each in private.span_processors() if each != self._processor]
        )

    def end_abandoned_runs(self) -> None:
        """Such as a stream that was never read to its end."""
        for root in list(self._open_roots.values()):
            if span := _live(root):
                span.end()

    def just_started(self) -> tuple[LiveSpan | None, Any]:
        """The span that this thread has just started, if any, and what was the active one until then."""
        span, before = vars(self._latest).pop("started", (None, None))
        return span and _live(span), before

    def amend_outputs(self, span: LiveSpan, outputs: Any) -> None:
        """For a span that has ended, in a trace that has not."""
        if self._replaces_mlflows and span.parent_id:
            self._outputs.setdefault(span.trace_id, {})[span.span_id] = outputs

    def on_start(self, span: Span, parent_context: Any = None) -> None:
        self._latest.started = span, private.get_current_otel_span()
        if span.parent is None:
            self._open_roots[span.context.trace_id] = span
            self._replace_mlflows(_trace_id(span))
            if (run := context.current().tracking_run) and run.id:
                private.open_traces().set_trace_metadata(_trace_id(span), "mlflow.sourceRun", run.id)

    def _before_end(self, span: LiveSpan) -> None:
        """One of MLflow's span processors. It masks the spans that go where only MLflow's exporters can send them."""
        if not self._replaces_mlflows or span.parent_id is None:
            self.attach()
            self._replace_mlflows(span.trace_id)
        if not self._replaces_mlflows:
            finish_in_place(span)

    def _replace_mlflows(self, trace_id: str) -> None:
        with self._lock:
            if not self._replaces_mlflows and self._provider and _goes_to_an_experiment(trace_id):
                self._replaces_mlflows = True
                self._provider.shutdown()  # Of its export queue. It still starts and ends spans.

    def on_end(self, span: ReadableSpan) -> None:
        number, is_root = span.context.trace_id, span.parent is None or span.parent.is_remote
        with self._lock:
            if is_root:
                self._open_roots.pop(number, None)
            if not (self._replaces_mlflows and (is_root or number in self._unfinished)):
                return
            trace, whole = private.take_trace(number)
            run = context.current().tracking_run
            store = self._unfinished.pop(number, None) or (run and run.store) or self._stores.current()
            if not whole:
                self._unfinished[number] = store
            if not (trace and (whole or is_root)):
                return
            outputs = self._outputs.pop(trace.info.trace_id, {}) if whole else {}
        self._writer.submit(Finished(trace, outputs, store, follows_run=bool(run and run.store)))
        if request_id := trace.info.tags.get("mlflow.eval.requestId"):  # `mlflow.genai.evaluate` reads it back at once.
            private.note_evaluated(request_id, trace.info.trace_id)
            self._writer.flush()


def _trace_id(span: Span) -> str:
    return json.loads(str((span.attributes or {}).get("mlflow.traceRequestId", '""')))


def _live(span: Span) -> LiveSpan | None:
    return private.open_traces().get_span_from_id(_trace_id(span), f"{span.context.span_id:016x}")


def _goes_to_an_experiment(trace_id: str) -> bool:
    """And not to a collector, a Unity Catalog table or a provider that is shared with the application."""
    collector = any(os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}ENDPOINT") for kind in ("", "TRACES_"))
    return (
        trace_id.startswith("tr-")
        and not (collector and variables.MLFLOW_ENABLE_OTLP_EXPORTER.get())
        and variables.MLFLOW_USE_DEFAULT_TRACER_PROVIDER.get()
        and variables.MLFLOW_USE_BATCH_SPAN_PROCESSOR.get()
        and variables.MLFLOW_ENABLE_ASYNC_TRACE_LOGGING.get()
    )
