"""MLflow's callback for DSPy, with model calls shown as conversations and a pause as no error."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

import dspy
import mlflow
from dspy import lm15
from dspy.utils.callback import BaseCallback
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from mlflow.dspy.callback import MlflowCallback

from kit.private.dspy.calls import chat_messages
from kit.redaction import MASK, add_secret, is_secret_field
from kit.tracking.text import to_json


class DspySpans(MlflowCallback):
    # Adapters get no span: the model's holds what they made.
    on_adapter_format_start = BaseCallback.on_adapter_format_start
    on_adapter_format_end = BaseCallback.on_adapter_format_end
    on_adapter_parse_start = BaseCallback.on_adapter_parse_start
    on_adapter_parse_end = BaseCallback.on_adapter_parse_end

    def __init__(self, prepare: Callable[[], None]) -> None:
        super().__init__()
        self._prepare: Callable[[], None] | None = prepare
        self._open: set[str] = set()

    def __deepcopy__(self, memo: Any) -> DspySpans:
        return self

    def close(self) -> None:
        self._prepare = None
        with suppress(ValueError):
            dspy.settings.callbacks.remove(self)

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if self._begins(call_id):
            super().on_module_start(call_id, instance, inputs)

    def on_tool_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if self._begins(call_id):
            super().on_tool_start(call_id, instance, inputs)

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if not self._begins(call_id):
            return
        options = inputs.get("options") or inputs.get("kwargs") or {}
        settings = instance.kwargs | options
        for name, value in settings.items():
            if is_secret_field(name, value):  # A provider may echo a key in an error, where only its value tells.
                add_secret(value)
        super().on_lm_start(call_id, instance, _chat_request(inputs))
        if span := mlflow.get_current_active_span():
            hidden = {name: MASK for name in settings if "headers" in name}
            span.set_attributes(options | hidden | {"mlflow.message.format": "openai"})

    def on_module_end(self, call_id: str, outputs: Any, exception: Any = None) -> None:
        self._end(super().on_module_end, call_id, outputs, exception)

    def on_tool_end(self, call_id: str, outputs: Any, exception: Any = None) -> None:
        self._end(super().on_tool_end, call_id, outputs, exception)

    def on_lm_end(self, call_id: str, outputs: Any, exception: Any = None) -> None:
        if call_id in self._open:
            self._end(super().on_lm_end, call_id, _chat_reply(outputs), exception)

    def _begins(self, call_id: str) -> bool:
        """DSPy calls twice when this is both registered and in its settings."""
        if not self._prepare or call_id in self._open:
            return False
        self._open.add(call_id)
        self._prepare()
        return True

    def _end(self, end: Callable[..., None], call_id: str, outputs: Any, error: Any) -> None:
        if call_id not in self._open:
            return
        self._open.remove(call_id)
        # The kit's tools carry a pause past ReAct's `except Exception` inside a BaseException.
        signal = error if isinstance(error, Exception) else getattr(error, "error", error)
        end(call_id, request_of(signal) if isinstance(signal, GraphBubbleUp) else outputs, signal)


def request_of(signal: GraphBubbleUp) -> Any:
    """What a pause asks, or where a jump goes."""
    request = signal.args[0] if signal.args else None
    return {"__interrupt__": request} if isinstance(signal, GraphInterrupt) else request


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and not value)


def _chat_request(inputs: dict[str, Any]) -> dict[str, Any]:
    """The call as a chat completion request, which the UI shows as a conversation."""
    prompt = inputs.get("prompt")
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]}
    if not isinstance(prompt, lm15.Request):
        return {name: value for name, value in inputs.items() if name not in ("options", "kwargs")}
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
