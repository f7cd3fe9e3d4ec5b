"""Spans for DSPy's modules, model calls and tools. Adapters get none: the model's span holds what they made."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback, register_callback, unregister_callback

from kit.models.meter import observe
from kit.models.usage import Call
from kit.private.dspy_tracking import wrap_parallel_work
from kit.redaction import add_secret
from kit.tracking import context, private
from kit.tracking.outcomes import record_exception, record_usage
from kit.tracking.recorder import Recorder, current_span
from kit.tracking.spans import INPUTS, MESSAGE_FORMAT, MODEL, OUTPUTS, PROVIDER, Span


class DspySpans(BaseCallback):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open: dict[str, tuple[Span, Span | None]] = {}

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if _is_rows_program(instance):
            return
        span = self._start(call_id, type(instance).__name__, _kind(instance), inputs)
        if span and isinstance(instance, dspy.Predict):
            span.set("signature", instance.signature.signature)

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        # A provider may echo the key in an error, where nothing but its value tells what it is.
        for settings in (instance.kwargs, inputs.get("kwargs") or {}):
            if isinstance(key := settings.get("api_key"), str):
                add_secret(key)
        if span := self._start(call_id, instance.model, "CHAT_MODEL", inputs):
            span.set(MODEL, instance.model)
            span.set(MESSAGE_FORMAT, "dspy")
            span.set("settings", instance.kwargs)
            if "/" in instance.model:
                span.set(PROVIDER, instance.model.partition("/")[0])

    def on_tool_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self._start(call_id, instance.name, "TOOL", inputs)

    def on_embedding_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self._start(call_id, type(instance).__name__, "EMBEDDING", inputs)

    def on_module_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if not (opened := self._open.pop(call_id, None)):
            return
        span, outer = opened
        current_span.set(outer)
        if exception:
            record_exception(span, exception)
        elif span.kind != "EMBEDDING":
            span.set(OUTPUTS, outputs)
        self._recorder.end(span)

    on_lm_end = on_tool_end = on_embedding_end = on_module_end

    def on_call(self, call: Call) -> None:
        if opened := self._open.get(call.id):
            record_usage(opened[0], call)

    def _start(self, call_id: str, name: str, kind: str, inputs: dict[str, Any]) -> Span | None:
        if span := self._recorder.start(name, kind, self._recorder.innermost()):
            self._open[call_id] = (span, current_span.get())
            current_span.set(span)
            span.set(INPUTS, _arguments(inputs))
        return span


def _is_rows_program(module: Any) -> bool:
    """A `GraphProgram`'s span would only repeat the row's above it and the graph's below it."""
    outer = current_span.get()
    return type(module).__name__ == "GraphProgram" and outer is not None and outer.trace.is_row and not outer.parent


def _kind(module: Any) -> str:
    if isinstance(module, dspy.Predict):
        return "LLM"
    return "AGENT" if isinstance(module, dspy.ReAct) else "CHAIN"


def _arguments(inputs: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in inputs.items() if name != "kwargs" and not _is_unset(value)}
    return given | inputs.get("kwargs", {})


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and not value)


def _in_callers_span(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """DSPy's worker threads start with an empty context, so their spans would each begin a trace."""
    if not (session := context.session):
        return function
    carried: dict[ContextVar[Any], Any] = {
        current_span: session.recorder.innermost(),
        context.current_run: context.current_run.get(),
        private.user_context: private.user_context.get(),
    }

    def run(item: Any) -> Any:
        with ExitStack() as stack:
            for variable, value in carried.items():
                stack.callback(variable.reset, variable.set(value))
            return function(item)

    return run


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    wrap_parallel_work(_in_callers_span)
    callback = DspySpans(recorder)
    register_callback(callback)
    unsubscribe = observe(callback.on_call)
    try:
        yield
    finally:
        unsubscribe()
        unregister_callback(callback)
