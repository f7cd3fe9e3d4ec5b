"""Every use of a private name of MLflow or of its OpenTelemetry SDK. Only `sqlite.py` knows more: five tables."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import mlflow
from mlflow import environment_variables as settings
from mlflow.entities import LiveSpan, TraceData, TraceInfo, TraceLocation, TraceState
from mlflow.entities import Span as MlflowSpan
from mlflow.telemetry import set_telemetry_client
from mlflow.tracing import fluent, provider
from mlflow.tracing.client import TracingClient
from mlflow.tracing.config import get_config
from mlflow.tracing.context import _USER_TRACE_CONTEXT
from mlflow.tracing.export.utils import try_link_prompts_to_trace
from mlflow.tracing.processor import base_mlflow
from mlflow.tracing.processor.mlflow_v3 import MlflowV3SpanProcessor
from mlflow.tracing.trace_manager import InMemoryTraceManager
from mlflow.tracing.utils import build_otel_context, get_experiment_id_for_trace
from mlflow.tracing.utils.processor import apply_span_processors
from mlflow.tracing.utils.truncation import _get_truncated_preview
from mlflow.tracking import fluent as run_fluent
from mlflow.tracking._tracking_service import utils as tracking_utils
from mlflow.utils.autologging_utils import AUTOLOGGING_INTEGRATIONS
from opentelemetry import trace as otel
from opentelemetry.sdk.trace import _Span
from opentelemetry.sdk.trace.export import SpanExporter

from kit.tracking.patching import patched
from kit.tracking.spans import Span, Trace, indexed_id

if TYPE_CHECKING:
    from kit.tracking.recorder import Recorder

user_context = _USER_TRACE_CONTEXT
preview = _get_truncated_preview
_raw_context = provider.mlflow_runtime_context._current_context.get
_EVALUATION_TAG = "mlflow.eval.requestId"


class _Processor(MlflowV3SpanProcessor):
    """Keeps MLflow's bookkeeping for the spans made with its API, and sends them to the recorder for export."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__(SpanExporter(), export_metrics=False)
        self._recorder = recorder

    def on_start(self, span: Any, parent_context: Any = None) -> None:
        super().on_start(span, parent_context)
        manager = InMemoryTraceManager.get_instance()
        trace_id = manager.get_mlflow_trace_id_from_otel_id(span.context.trace_id)
        if live := manager.get_span_from_id(trace_id or "", f"{span.context.span_id:016x}"):
            self._recorder.user_span_started(live)

    def on_end(self, span: Any) -> None:
        self._recorder.user_span_ended(span.context.trace_id, span.context.span_id)


_processor: _Processor


@contextmanager
def connected(recorder: "Recorder", flush: Callable[[], None]) -> Iterator[None]:
    """Make MLflow's API see the recorder's spans, send its own spans there, and drain the writer on its flush."""
    global _processor
    _processor = _Processor(recorder)
    flush_processors = base_mlflow.flush_all_batch_processors

    def flush_all(*args: Any, **kwargs: Any) -> None:
        flush()
        flush_processors(*args, **kwargs)

    def current_context() -> Any:
        if not (span := recorder.innermost()):
            return _raw_context()
        inner: Any = recorder.share(span)._span
        return otel.set_span_in_context(inner, _raw_context())

    with ExitStack() as stack:
        stack.callback(provider.provider.reset)
        stack.enter_context(patched(provider, "_get_mlflow_span_processor", lambda tracking_uri: _processor))
        stack.enter_context(patched(provider.mlflow_runtime_context, "get_current", current_context))
        stack.enter_context(patched(base_mlflow, "flush_all_batch_processors", flush_all))
        if not disabled():
            provider.provider.reset()
        _mute_stock_autologging()
        yield


def _mute_stock_autologging() -> None:
    """It would record every span a second time, and its DSPy half stops tracing in all threads during a compile."""
    for flavor in ("dspy", "langchain"):
        if config := AUTOLOGGING_INTEGRATIONS.get(flavor):
            config.update(log_traces=False, log_traces_from_compile=True)


@contextmanager
def activated(uri: str, experiment_id: str) -> Iterator[None]:
    """Make this MLflow's tracking URI and active experiment, and put the former ones back afterwards."""
    with (
        patched(tracking_utils, "_tracking_uri", uri),
        patched(run_fluent, "_active_experiment_id", experiment_id),
    ):
        yield


def active_experiment_id() -> str:
    return run_fluent._get_experiment_id() or "0"


def stop_telemetry_if_disabled() -> None:
    set_telemetry_client()


def silenced() -> bool:
    context = _USER_TRACE_CONTEXT.get()
    return context is not None and context.enabled is False


def disabled() -> bool:
    return isinstance(provider.provider.get(), otel.NoOpTracerProvider)


def has_span_processors() -> bool:
    return bool(get_config().span_processors)


def current_numbers() -> tuple[int, int]:
    """The trace and span that MLflow's own context holds."""
    context = otel.get_current_span(_raw_context()).get_span_context()
    return (context.trace_id, context.span_id) if context else (0, 0)


def numbers(live: LiveSpan) -> tuple[int, int, int | None]:
    span = live._span
    return span.context.trace_id, span.context.span_id, span.parent.span_id if span.parent else None


def new_trace(name: str) -> tuple[Trace, int | None]:
    """A trace with the metadata and tags that MLflow would give it, and its parent span if another process has one."""
    _mute_stock_autologging()
    outer = otel.get_current_span(_raw_context()).get_span_context()
    remote = bool(outer and outer.is_remote)
    number = outer.trace_id if remote else indexed_id()
    root: Any = SimpleNamespace(name=name, attributes={})
    info = TraceInfo(
        trace_id=f"tr-{number:032x}",
        trace_location=TraceLocation.from_experiment_id(get_experiment_id_for_trace(root)),
        request_time=0,
        state=TraceState.IN_PROGRESS,
        trace_metadata=_processor._get_basic_trace_metadata(),
        tags=_processor._get_basic_trace_tags(root),
    )
    trace = Trace(number, info, mlflow.get_tracking_uri())
    trace.continues_another_process = remote
    if outer and outer.is_valid and not outer.trace_flags.sampled:
        trace.keep = False
    elif not remote:
        trace.keep = number % 2**64 / 2**64 <= settings.MLFLOW_TRACE_SAMPLING_RATIO.get()
    return trace, outer.span_id if remote else None


def adopt_trace(live: LiveSpan) -> Trace:
    """The record of a trace whose first span was made with MLflow's API."""
    _mute_stock_autologging()
    with InMemoryTraceManager.get_instance().get_trace(live.trace_id) as held:
        pass
    if held is None or held.is_remote_trace:
        return new_trace(live.name)[0]
    return Trace(live._span.context.trace_id, held.info, mlflow.get_tracking_uri())


def forget_trace(trace: Trace) -> Sequence[Any]:
    """Drop a finished trace from MLflow's memory. Returns the registry prompts that were loaded in it."""
    if trace.continues_another_process:
        return ()
    held = InMemoryTraceManager.get_instance().pop_trace(trace.number)
    return held.prompts if held else ()


def announce(trace: Trace) -> None:
    fluent._set_last_active_trace_id(trace.info.trace_id)
    if request_id := trace.info.tags.get(_EVALUATION_TAG):
        fluent._EVAL_REQUEST_ID_TO_TRACE_ID[request_id] = trace.info.trace_id


def is_awaited(trace: Trace) -> bool:
    """`mlflow.genai.evaluate` reads each trace back as soon as it ends."""
    return _EVALUATION_TAG in trace.info.tags


def open_twin(span: Span) -> LiveSpan:
    """An MLflow span with the same ids, which is never exported: `close_twin` takes what users did to it."""
    trace = span.trace
    context = otel.SpanContext(trace.number, span.id, False, otel.TraceFlags(otel.TraceFlags.SAMPLED))
    parent = build_otel_context(trace.number, span.parent_id) if span.parent_id else None
    inner = _Span(span.name, context, parent, attributes=span.attributes)
    inner.start(span.start)
    live = LiveSpan(inner, trace.info.trace_id, span.kind)
    manager = InMemoryTraceManager.get_instance()
    with manager.get_trace(trace.info.trace_id) as held:
        if held is None:
            manager.register_trace(trace.number, trace.info)
        manager.register_span(live)
    return live


def close_twin(span: Span, live: LiveSpan) -> None:
    inner: Any = live._span
    inner.set_attributes({key: value for key, value in span.attributes.items() if key not in inner.attributes})
    apply_span_processors(live)
    inner.end()
    _copy(span, live)


def copy_user_span(span: Span) -> None:
    assert span.live
    _copy(span, span.live)
    span.start, span.end = span.live.start_time_ns, span.live.end_time_ns


def _copy(span: Span, live: LiveSpan) -> None:
    content = live.to_dict()
    span.name, span.kind, span.attributes = live.name, live.span_type or "UNKNOWN", content["attributes"]
    span.events += content["events"]
    if content["status"]["code"] == "STATUS_CODE_ERROR":
        span.error = content["status"]["message"] or ""


def send(uri: str, info: TraceInfo | None, experiment_id: str, contents: list[dict[str, Any]]) -> None:
    """Store one trace through MLflow's own client, in the order that its exporter uses."""
    client = TracingClient(uri)
    spans = [MlflowSpan.from_dict(content) for content in contents]
    try:
        client.log_spans(experiment_id, spans)
    except NotImplementedError:
        logging.getLogger(__name__).debug("This server keeps spans as artifacts.")
    if info:
        stored = client.start_trace(info)
        if stored.tags.get("mlflow.trace.spansLocation") != "TRACKING_STORE":
            client._upload_trace_data(stored, TraceData(spans))


def send_extras(uri: str, trace_id: str, spans: Sequence[Span], prompts: Sequence[Any]) -> None:
    """The images and prompt links that users gave to a trace through MLflow's API."""
    attachments = {key: value for span in spans if span.live for key, value in span.live._attachments.items()}
    if attachments or prompts:
        client = TracingClient(uri)
        client._upload_attachments(client.get_trace_info(trace_id), attachments)
        try_link_prompts_to_trace(client, trace_id, prompts)


def create_tables(engine: Any) -> None:
    from mlflow.store.db import utils

    logger = logging.getLogger(utils.__name__)
    with patched(logger, "disabled", True):
        utils._initialize_tables(engine)


def open_store(uri: str, artifact_root: str) -> None:
    """Have MLflow open and cache the store, with new experiments' artifacts beside it and not under ./mlruns."""
    name = tracking_utils._SERVER_ARTIFACT_ROOT_ENV_VAR
    os.environ[name] = artifact_root
    try:
        tracking_utils._get_store(uri)
    finally:
        del os.environ[name]


def allows_bulk_writes() -> bool:
    """Workspaces and rollups need bookkeeping that only MLflow's own store does."""
    return not (settings.MLFLOW_ENABLE_WORKSPACES.get() or settings.MLFLOW_SQL_TRACE_ROLLUPS_ENABLED.get())


def assessment_row(assessment: Any) -> dict[str, Any]:
    from mlflow.store.tracking.dbmodels.models import SqlAssessments

    row = SqlAssessments.from_mlflow_entity(assessment)
    return {column.name: getattr(row, column.key) for column in SqlAssessments.__table__.columns}


def web_app(uri: str, artifact_root: str) -> tuple[Any, str]:
    """MLflow's web application on a store, without its job runners, and the newest experiment."""
    # Both are read on import. With a store named, the application also checks the Host and Origin of requests.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = uri
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = artifact_root
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = os.environ["MLFLOW_ENABLE_AI_GATEWAY"] = "false"
    from mlflow.server import app, handlers

    store = handlers._get_tracking_store()
    return app, store.search_experiments(max_results=1, order_by=["creation_time DESC"])[0].experiment_id
