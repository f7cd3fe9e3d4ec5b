"""Spans for DSPy's modules, model calls and tools. Adapters get none: the model's span holds what they made."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import fields
from typing import Any

import dspy
from dspy import lm15
from dspy.utils.callback import BaseCallback, register_callback, unregister_callback

from kit.models.meter import observe
from kit.models.usage import Call
from kit.private.dspy.batches import Work, wrap_batches
from kit.private.dspy.callbacks import spare_adapters
from kit.private.dspy.calls import chat_messages
from kit.redaction import add_secret, is_secret_field
from kit.tracking import context, private
from kit.tracking.outcomes import record_exception, record_usage
from kit.tracking.recorder import Recorder, current_span
from kit.tracking.spans import INPUTS, MESSAGE_FORMAT, MODEL, OUTPUTS, PROVIDER, Span, to_json


class DspySpans(BaseCallback):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open: dict[str, tuple[Span, Span | None]] = {}

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if _is_rows_program(instance):
            return
        span = self._start(call_id, type(instance).__name__, _kind(instance), _arguments(inputs))
        if span and isinstance(instance, dspy.Predict):
            span.set("signature", instance.signature.signature)

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        settings = instance.kwargs | inputs.get("options", {})
        _learn_keys(settings)
        if span := self._start(call_id, instance.model, "CHAT_MODEL", _chat_request(inputs)):
            span.set(MODEL, instance.model)
            span.set(MESSAGE_FORMAT, "openai")
            span.set("settings", {name: value for name, value in settings.items() if _is_shown(name, value)})
            if "/" in instance.model:
                span.set(PROVIDER, instance.model.partition("/")[0])

    def on_tool_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self._start(call_id, instance.name, "TOOL", _arguments(inputs))

    def on_embedding_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self._start(call_id, type(instance).__name__, "EMBEDDING", _arguments(inputs))

    def on_module_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if not (opened := self._open.pop(call_id, None)):
            return
        span, outer = opened
        current_span.set(outer)
        if exception:
            record_exception(span, exception)
        elif span.kind == "CHAT_MODEL":
            span.set(OUTPUTS, _chat_reply(outputs))
        elif span.kind != "EMBEDDING":
            span.set(OUTPUTS, outputs)
        self._recorder.end(span)

    on_lm_end = on_tool_end = on_embedding_end = on_module_end

    def on_call(self, call: Call) -> None:
        if call.id and (opened := self._open.get(call.id)):
            record_usage(opened[0], call)

    def _start(self, call_id: str, name: str, kind: str, inputs: dict[str, Any]) -> Span | None:
        if span := self._recorder.start(name, kind, self._recorder.innermost()):
            self._open[call_id] = (span, current_span.get())
            current_span.set(span)
            span.set(INPUTS, inputs)
        return span


def _is_rows_program(module: Any) -> bool:
    """A `GraphProgram`'s span would only repeat the row's above it and the graph's below it."""
    outer = current_span.get()
    return getattr(module, "runs_a_graph", False) and outer is not None and outer.trace.is_row and not outer.parent


def _kind(module: Any) -> str:
    if isinstance(module, dspy.Predict):
        return "LLM"
    return "AGENT" if isinstance(module, dspy.ReAct) else "CHAIN"


def _arguments(inputs: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in inputs.items() if name != "kwargs" and not _is_unset(value)}
    return given | inputs.get("kwargs", {})


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and not value)


def _learn_keys(settings: dict[str, Any]) -> None:
    """A provider may echo a key in an error, where nothing but its value tells what it is."""
    for name, value in settings.items():
        if is_secret_field(name, value):
            add_secret(value)


def _is_shown(name: str, value: Any) -> bool:
    return value is not None and "headers" not in name


def _chat_request(inputs: dict[str, Any]) -> dict[str, Any]:
    """The call as a chat completion request, which the UI shows as a conversation."""
    prompt = inputs.get("prompt")
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]}
    if not isinstance(prompt, lm15.Request):
        return _arguments(inputs)
    request = {field.name: getattr(prompt.config, field.name) for field in fields(prompt.config)}
    request["tools"] = tuple(_chat_tool(tool) for tool in prompt.tools)
    return {"messages": chat_messages(prompt)} | {
        name: value for name, value in request.items() if not _is_unset(value)
    }


def _chat_tool(tool: Any) -> Any:
    if not isinstance(tool, lm15.FunctionTool):
        return tool
    return {"type": "function", "function": {key: getattr(tool, key) for key in ("name", "description", "parameters")}}


def _chat_reply(reply: Any) -> Any:
    if isinstance(reply, list) and all(isinstance(text, str) for text in reply):
        return {"choices": [{"message": {"role": "assistant", "content": text}} for text in reply]}
    if not isinstance(reply, lm15.Response):
        return reply
    message: dict[str, Any] = {"role": "assistant", "content": ""}
    for part in reply.message.parts:
        if isinstance(part, lm15.TextPart):
            message["content"] += part.text
        elif isinstance(part, lm15.ToolCallPart):
            function = {"name": part.name, "arguments": to_json(part.input)}
            message.setdefault("tool_calls", []).append({"id": part.id, "type": "function", "function": function})
        else:
            message.setdefault("other_parts", []).append(part)
    return {"choices": [{"message": message, "finish_reason": reply.finish_reason}]}


def _in_callers_span(function: Work, items: Any) -> Work:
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
    wrap_batches(_in_callers_span)
    spare_adapters(DspySpans)
    callback = DspySpans(recorder)
    register_callback(callback)
    unsubscribe = observe(callback.on_call)
    try:
        yield
    finally:
        unsubscribe()
        unregister_callback(callback)
