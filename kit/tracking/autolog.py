"""MLflow's autologging of DSPy and LangChain, and what the kit adds to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any
from uuid import UUID

import dspy
import mlflow
from dspy.utils import callback as dspy_callbacks
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.base import BaseTracer
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp
from mlflow.dspy.callback import MlflowCallback
from mlflow.entities import LiveSpan
from mlflow.langchain.langchain_tracer import MlflowLangchainTracer
from opentelemetry.trace import INVALID_SPAN

from kit import context
from kit.models.meter import observe
from kit.models.usage import Call
from kit.private.predictors import wrap_batches
from kit.tracking import private
from kit.tracking.dspy_spans import DspySpans, request_of
from kit.tracking.exporter import Exporter
from kit.tracking.masking import REPLAYED, USAGE

# Else `ainvoke` splits a run into several traces, and a compile turns tracing off in every thread.
SETTINGS = {"langchain": {"run_tracer_inline": True}, "dspy": {"log_traces_from_compile": True}}
_PROGRAM_TAGS = {"kit_program": "kit.program", "kit_program_source": "kit.program_source"}
_MODEL_SPANS = ("CHAT_MODEL", "LLM")


class Additions(BaseCallbackHandler):
    """Hears of each LangChain run just after MLflow's tracer, and of each call that the kit's meter counts."""

    run_inline = True

    def __init__(self, exporter: Exporter) -> None:
        self._exporter = exporter
        self._spans: dict[UUID, LiveSpan] = {}
        self.dspy = DspySpans(self.prepare)

    def prepare(self) -> None:
        """Called before a span may start."""
        if _leave_finished_spans() is None:
            self._exporter.attach()
        callbacks = dspy.settings.callbacks
        if isinstance(callbacks, list) and [each for each in callbacks if isinstance(each, MlflowCallback)] != [
            self.dspy
        ]:
            callbacks[:] = [*(each for each in callbacks if not isinstance(each, MlflowCallback)), self.dspy]

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **run: Any) -> None:
        span, before = self._exporter.just_started()
        if not span or span.name != run.get("name"):
            return
        self._spans[run_id] = span
        metadata = run.get("metadata") or {}
        if "kit_program" in metadata and metadata.get("langgraph_node") != span.name:
            mark_trace({tag: str(metadata[key]) for key, tag in _PROGRAM_TAGS.items() if key in metadata})
        # A graph's span would stay active in its caller, between a stream's chunks and after `ainvoke`.
        if "ls_integration" in metadata and not run.get("parent_run_id"):
            private.make_current(before)

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **run: Any) -> None:
        span, _ = self._exporter.just_started()
        if span and span.span_type == "CHAT_MODEL":
            self._spans[run_id] = span
            span.set_attribute(USAGE, {})
            if any("headers" in name for name in run.get("invocation_params") or ()):
                shown = {name: value for name, value in run["invocation_params"].items() if "headers" not in name}
                span.set_attribute("invocation_params", shown)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **run: Any) -> None:
        if (span := self._spans.pop(run_id, None)) and span.end_time_ns is None:
            span.end()  # MLflow gives up on a span whose input holds itself.

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        if (span := self._spans.pop(run_id, None)) and isinstance(error, GraphBubbleUp):
            self._exporter.amend_outputs(span, request_of(error))

    on_llm_end, on_llm_error = on_chain_end, on_chain_error  # type: ignore[assignment]

    def on_call(self, call: Call) -> None:
        span = (self._spans.get(UUID(call.id)) if call.id else None) or mlflow.get_current_active_span()
        if span and span.span_type not in _MODEL_SPANS:  # A stream, whose reader made other calls between its chunks.
            inside = [each for each in list(self._spans.values()) if each.span_type == "CHAT_MODEL"]
            span = next((each for each in inside[::-1] if each.parent_id == span.span_id), span)
        if span and span.span_type in _MODEL_SPANS and span.end_time_ns is None:
            _add_usage(span, call)
        elif span:
            with mlflow.start_span(call.model, "CHAT_MODEL") as own:
                _add_usage(own, call)


def _add_usage(span: LiveSpan, call: Call) -> None:
    figures: dict[str, float] = {}
    if call.input_tokens is not None and call.output_tokens is not None:
        figures = {"input_tokens": call.input_tokens, "output_tokens": call.output_tokens}
        figures["total_tokens"] = call.input_tokens + call.output_tokens
    if call.dollars is not None:
        figures["total_cost"] = call.dollars
        if call.input_dollars is not None:
            figures |= {"input_cost": call.input_dollars, "output_cost": call.dollars - call.input_dollars}
    key = REPLAYED if call.replayed else USAGE
    earlier = span.get_attribute(key) or {}  # A request for several samples is counted as a call for each.
    span.set_attribute(key, {name: amount + earlier.get(name, 0) for name, amount in figures.items()})


def _leave_finished_spans() -> LiveSpan | None:
    """MLflow leaves a run's span active after an `await`, and a model's between its chunks. Neither is a parent."""
    span = active = mlflow.get_current_active_span()
    while span and (span.end_time_ns or (span.span_type == "CHAT_MODEL" and not context.current().sending)):
        span = private.open_traces().get_span_from_id(span.trace_id, span.parent_id or "")
    if span and span is not active:
        private.make_span_current(span)
    elif not span and (active or getattr(private.get_current_otel_span(), "end_time", None)):
        private.make_current(INVALID_SPAN)
    return span


def mark_trace(tags: dict[str, str]) -> None:
    if mlflow.get_current_active_span():
        mlflow.update_current_trace(tags=tags)


class _Hook:
    """Stands where LangChain expects a context variable, so that it is asked in every thread, before every run."""

    additions: Additions | None = None

    def get(self) -> Additions | None:
        if additions := self.additions:
            additions.prepare()
        return additions


@cache
def _hook() -> _Hook:
    hook: Any = _Hook()
    register_configure_hook(hook, inheritable=True)
    BaseTracer.register(MlflowLangchainTracer)  # LangGraph applies a node's `TracePolicy` only to tracers.
    wrap_batches(_in_callers_span)
    return hook


def _in_callers_span(function: Any, items: Any) -> Any:
    """DSPy's worker threads start with an empty context, so their spans would each begin a trace."""
    carried = private.tracing_variables()

    def run(item: Any) -> Any:
        with ExitStack() as stack:
            for variable, value in carried.items():
                stack.callback(variable.reset, variable.set(value))
            return function(item)

    return run


class _SettingsKeeper:
    """Hears of each later call of `autolog`, whose defaults would undo the settings."""

    def __init__(self, listener: Any) -> None:
        self._listener = listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listener, name)

    def log_autolog_called(self, integration: str, args: Any, settings: dict[str, Any]) -> None:
        settings.update(SETTINGS.get(integration, {}))
        self._listener.log_autolog_called(integration, args, settings)


@contextmanager
def autologging(exporter: Exporter) -> Iterator[Additions]:
    additions, events = Additions(exporter), private.AutologgingEventLogger
    with ExitStack() as stack:
        mlflow.langchain.autolog(**SETTINGS["langchain"])
        stack.callback(mlflow.langchain.autolog, disable=True)
        # With no list to add its callback to, this stops before `dspy.configure`, which only one thread may ever call.
        with dspy.context(callbacks=None), suppress(TypeError):
            mlflow.dspy.autolog(**SETTINGS["dspy"])
        stack.callback(events.set_logger, listener := events.get_logger())
        events.set_logger(_SettingsKeeper(listener))
        if hasattr(dspy_callbacks, "register_callback"):  # From DSPy 3.5. It outlives a new list of callbacks.
            dspy_callbacks.register_callback(additions.dspy)
            stack.callback(dspy_callbacks.unregister_callback, additions.dspy)
        stack.callback(additions.dspy.close)
        stack.callback(observe(additions.on_call))
        context.trace_markers.append(mark_trace)
        stack.callback(context.trace_markers.remove, mark_trace)
        _hook().additions = additions
        stack.callback(setattr, _hook(), "additions", None)
        additions.prepare()
        yield additions
