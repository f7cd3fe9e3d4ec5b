"""Every name of MLflow's that the kit uses and MLflow's API reference leaves out. Nothing here is patched.

The documented API can neither mask a trace's errors and tags nor store a trace that has already ended.
Only MLflow's two callback classes are imported where they are used, since they load DSPy and LangChain.
"""

import os
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

from mlflow.entities import NoOpSpan, Span, Trace, TraceData, TraceInfo
from mlflow.tracing import fluent
from mlflow.tracing.attachments import Attachment
from mlflow.tracing.client import TracingClient
from mlflow.tracing.config import get_config
from mlflow.tracing.processor.base_mlflow import BaseMlflowSpanProcessor
from mlflow.tracing.provider import get_current_otel_span, set_span_in_context
from mlflow.tracing.trace_manager import InMemoryTraceManager
from mlflow.tracking.context.registry import resolve_tags
from mlflow.utils.autologging_utils import AutologgingEventLogger
from opentelemetry.sdk.trace.export import SpanExporter

__all__ = ["AutologgingEventLogger", "TracingClient", "get_current_otel_span", "resolve_tags"]

open_traces = InMemoryTraceManager.get_instance


def take_trace(number: int) -> tuple[Trace | None, bool]:
    """The trace with this OpenTelemetry id, and whether it is whole. MLflow then forgets one that is."""
    manager = open_traces()
    with manager.get_trace(manager.get_mlflow_trace_id_from_otel_id(number) or "") as held:
        if held is None:
            return None, True
        if manager.has_open_spans(number) or held.is_remote_trace:
            return held.to_mlflow_trace(), not manager.has_open_spans(number)
        taken = manager.pop_trace(number)
        return taken and taken.trace, True


def note_evaluated(request_id: str, trace_id: str) -> None:
    fluent._EVAL_REQUEST_ID_TO_TRACE_ID[request_id] = trace_id


def make_current(otel_span: Any) -> None:
    set_span_in_context(NoOpSpan(otel_span=otel_span))


def make_span_current(span: Span) -> None:
    set_span_in_context(span)


def tracing_variables() -> dict[ContextVar[Any], Any]:
    """The active span, and what `mlflow.tracing.context` has set."""
    names = ("current_context", "mlflow_user_trace_context")
    return {variable: value for variable, value in copy_context().items() if variable.name in names}


def span_processors() -> list[Any]:
    return get_config().span_processors


def attachments(trace: Trace) -> dict[str, bytes]:
    return {name: file.content_bytes for span in trace.data.spans for name, file in span._attachments.items()}


def upload(client: TracingClient, info: TraceInfo, spans: list[Span], files: dict[str, bytes]) -> None:
    """Store a trace's spans, or its attachments, among its artifacts."""
    if spans:
        client._upload_trace_data(info, TraceData(spans))
    if files:
        client._upload_attachments(
            info, {name: Attachment(content_type="", content_bytes=content) for name, content in files.items()}
        )


class Ended(Span):
    """Takes a live span's place in MLflow's record of its trace, since a span's events cannot be changed."""

    def to_immutable_span(self) -> Span:
        return self


class OnFlush(BaseMlflowSpanProcessor):
    """While this object lives, `mlflow.flush_trace_async_logging()` calls `flush`. It is given no spans."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        super().__init__(SpanExporter(), export_metrics=False, use_batch_processor=True)

    def force_flush(self, timeout_millis: float = 0) -> bool:
        self._flush()
        return True


def web_app(uri: str, artifact_root: str) -> Any:
    """MLflow's web application on a store, without its job runners."""
    # Both are read on import. With a store named, the application also checks the Host and Origin of requests.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = uri
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = artifact_root
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = os.environ["MLFLOW_ENABLE_AI_GATEWAY"] = "false"
    from mlflow.server import app

    return app
